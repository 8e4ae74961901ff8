// multi_head_attention, one block of scores at a time.
// Each lane holds a query, so a head of any width needs no padding and softmax no shuffles.
#include <cfloat>

#include "attention_few_queries.h"
#include "channel_block.h"
#include "cpu/kernels.h"
#include "parallel.h"
#include "parts.h"
#include "prefetch.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

constexpr Index kQueries = 64;                 // In a tile, which reads all the keys once.
constexpr Index kColumns = kQueries / kLanes;  // Vectors of queries in a tile.
constexpr Index kKeys = 48;

// Up to kQueries queries of one head.
struct Tile {
  Index image, head, first, count;

  Index columns() const { return ceil_div(count, kLanes); }

  // (tokens, width) of this head.
  Matrix<float> rows_of(const View& tensor) const {
    return {tensor.at(image, 0, head), tensor.stride[1], 1};
  }
};

// A tile's rows, transposed: (width, vectors of queries).
class Transposed {
 public:
  explicit Transposed(Index width) : width_(width), values_(scratch<Vec>(width * kColumns)) {}

  Matrix<Vec> matrix() const { return {values_.get(), 1, width_}; }
  Vec* column(Index j) const { return &values_[j * width_]; }

  void read(const View& tensor, const Tile& tile) {
    for (Index j = 0; j < tile.columns(); ++j)
      block(tile, j).read_row(tensor, tile.head, column(j));
  }
  void write(const View& tensor, const Tile& tile) const {
    for (Index j = 0; j < tile.columns(); ++j)
      block(tile, j).write_row(tensor, tile.head, column(j));
  }
  void clear() { std::fill_n(values_.get(), width_ * kColumns, Vec{}); }
  void scale(Index j, Vec factor) {
    for (Index i = 0; i < width_; ++i) column(j)[i] *= factor;
  }

 private:
  Index width_;
  std::unique_ptr<Vec[]> values_;

  static ChannelBlock block(const Tile& tile, Index j) {
    return {tile.image, tile.first + j * kLanes};
  }
};

// Copies rows as they lie, padded to whole vectors: (rows, vectors of width).
void read_padded(Matrix<float> rows, Index count, Index width, Matrix<Vec> to) {
  for (Index i = 0; i < count; ++i) {
    for_each_vector(width,
                    [&](Index c, int lanes) { to(i, c / kLanes) = load(&rows(i, c), lanes); });
  }
}

// Up to kKeys rows of one head's keys or values.
class KeyBlock {
 public:
  explicit KeyBlock(const View& tensor)
      : tensor_(tensor),
        vectors_(ceil_div(tensor.size[3], kLanes)),
        copy_(scratch<Vec>(kKeys * vectors_)) {}

  // Rows that lie whole kilobytes apart would evict each other from the cache, so those are copied.
  Matrix<float> read(const Tile& tile, Index first, Index count) {
    const Matrix<float> rows = tile.rows_of(tensor_).from(first, 0);
    if (tile.first == 0) {  // Later tiles find them in the cache.
      const Index next = std::min(kKeys, tensor_.size[1] - first - count);
      prefetch_rows(&rows(count, 0), rows.row_stride, next, tensor_.size[3]);
    }
    if (tensor_.stride[1] % 256 != 0) return rows;
    read_padded(rows, count, tensor_.size[3], {copy_.get(), vectors_, 1});
    return {reinterpret_cast<float*>(copy_.get()), vectors_ * kLanes, 1};
  }

 private:
  const View& tensor_;
  Index vectors_;
  std::unique_ptr<Vec[]> copy_;
};

// Splits each head's queries into `parts` runs of whole vectors, when there are too few heads to
// keep the threads busy.
struct Tasks {
  Index heads, queries, parts, count;

  Tasks(const View& query, int threads, Index max_parts)
      : heads(query.size[2]), queries(query.size[1]) {
    const Index all_heads = query.size[0] * heads;
    parts = std::min({parts_for(all_heads, threads), max_parts, ceil_div(queries, kLanes)});
    count = all_heads * parts;
  }

  template <typename Visit>
  void for_each_tile(Index task, const Visit& visit) const {
    const auto edge = [&](Index part) {
      return std::min(queries, ceil_div(queries, kLanes) * part / parts * kLanes);
    };
    const Index end = edge(task % parts + 1);
    for (Index first = edge(task % parts); first < end; first += kQueries) {
      visit(
          Tile{task / parts / heads, task / parts % heads, first, std::min(kQueries, end - first)});
    }
  }
};

// Turns one column of scores into weights against the running maximum, and returns the factor
// by which earlier sums shrink.
inline Vec weigh(Vec* scores, Index keys, Vec& largest, Vec& total) {
  Vec top[2] = {largest, largest};
  for (Index k = 0; k < keys; k += 2) {
    const Vec a = scores[k * kColumns], b = scores[std::min(k + 1, keys - 1) * kColumns];
    top[0] = a > top[0] ? a : top[0];
    top[1] = b > top[1] ? b : top[1];
  }
  const Vec peak = top[0] > top[1] ? top[0] : top[1], shrink = exp2(largest - peak);
  Vec added{};
  for (Index k = 0; k < keys; ++k)
    added += scores[k * kColumns] = exp2(scores[k * kColumns] - peak);
  largest = peak;
  total = total * shrink + added;
  return shrink;
}

// sums (keys, vectors) += block (keys, queries) times rows (queries, vectors)
__attribute__((flatten, noinline)) void add_by_key(Vec* block, Matrix<Vec> rows, Matrix<Vec> sums,
                                                   Index keys, Index queries, Index vectors) {
  float* scalars = reinterpret_cast<float*>(block);
  if (vectors > 1)
    return multiply<true>({scalars, kQueries, 1}, rows, sums, keys, queries, vectors);
  // Narrow heads have a load for each FMA, and run twice as fast if its stride is a constant.
  for_each_run<12, true>(0, keys, [&](auto run, Index first) {
    constexpr int kRun = decltype(run)::value;
    Vec totals[kRun] = {};
    for (Index query = 0; query < queries; ++query) {
      const float* column = opaque(scalars + first * kQueries + query);
#pragma GCC unroll 12
      for (int i = 0; i < kRun; ++i) totals[i] += column[i * kQueries] * rows(query, 0);
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRun; ++i) sums(first + i, 0) += totals[i];
  });
}

// Adds up the parts of one head's (keys, vectors of width) sums, which follow each other. It does
// so for one part's share of the keys.
void write_sums(Matrix<Vec> sums, const Tasks& tasks, Index task, float scale, const View& to) {
  const Index keys = to.size[1], parts = tasks.parts, share = task % parts;
  const Index image = task / parts / tasks.heads, head = task / parts % tasks.heads;
  for (Index key = keys * share / parts; key < keys * (share + 1) / parts; ++key) {
    for_each_vector(to.size[3], [&](Index c, int count) {
      Vec total{};
      for (Index part = 0; part < parts; ++part) total += sums(part * keys + key, c / kLanes);
      store(to.at(image, key, head, c), total * scale, count);
    });
  }
}

// For each key, a vector of a tile takes a step for each unit of width, however few queries it
// holds. FewQueries takes half as long a step for each vector of each query, and four for its
// softmax. It also reads many keys faster.
bool has_few_queries(const View& query, const View& value) {
  const Index queries = query.size[1], width = query.size[3] + value.size[3];
  if (queries > (value.size[1] >= 256 ? 24 : 8)) return false;
  return queries * (ceil_div(width, kLanes) + 4) <= 2 * width * ceil_div(queries, kLanes);
}

template <typename Visit>
void for_few_queries(const View& query, const View& key, int threads, const Visit& visit) {
  const Index heads = query.size[2], parts = std::min(heads, parts_for(query.size[0], threads));
  parallel_for(query.size[0] * parts, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index start = heads * (task % parts) / parts, end = heads * (task % parts + 1) / parts;
      visit(FewQueries(task / parts, start, end - start, query.size[1], key.size[1]));
    }
  });
}

}  // namespace

void attention_forward(View query, View key, View value, float scale, View out, View softmax,
                       int threads) {
  if (has_few_queries(query, value)) {
    return for_few_queries(query, key, threads, [&](const FewQueries& heads) {
      heads.forward(query, key, value, scale, out, softmax);
    });
  }
  const Tasks tasks(query, threads, threads);
  const Index keys = key.size[1], key_width = key.size[3], value_width = value.size[3];
  parallel_for(tasks.count, threads, [&](Index first, Index last) {
    KeyBlock key_rows(key), value_rows(value);
    Transposed queries(key_width), sums(value_width), statistics(2);
    Vec block[kKeys * kColumns];
    const Matrix<Vec> scores{block, kColumns, 1};
    const auto attend = [&](const Tile& tile) {
      const Index columns = tile.columns();
      queries.read(query, tile);
      sums.clear();
      for (Index j = 0; j < columns; ++j) {
        queries.scale(j, splat(scale * kLog2E));
        statistics.column(j)[0] = splat(-FLT_MAX);
        statistics.column(j)[1] = Vec{};
      }
      for (Index start = 0; start < keys; start += kKeys) {
        const Index count = std::min(kKeys, keys - start);
        multiply<false>(key_rows.read(tile, start, count), queries.matrix(), scores, count,
                        key_width, columns);
        for (Index j = 0; j < columns; ++j) {
          sums.scale(j, weigh(block + j, count, statistics.column(j)[0], statistics.column(j)[1]));
        }
        multiply<true>(value_rows.read(tile, start, count).transposed(), scores, sums.matrix(),
                       value_width, count, columns);
      }
      for (Index j = 0; j < columns; ++j) {
        Vec& total = statistics.column(j)[1];
        sums.scale(j, total = 1 / total);
      }
      sums.write(out, tile);
      statistics.write(softmax, tile);
    };
    for (Index task = first; task < last; ++task) tasks.for_each_tile(task, attend);
  });
}

void attention_backward(View grad, View query, View key, View value, View out, View softmax,
                        float scale, View grad_query, View grad_key, View grad_value, int threads) {
  if (has_few_queries(query, value)) {
    return for_few_queries(query, key, threads, [&](const FewQueries& heads) {
      heads.backward(grad, query, key, value, scale, grad_query, grad_key, grad_value);
    });
  }
  constexpr Index kMaxParts = 8;  // Each keeps its own gradients of the keys and values.
  const Tasks tasks(query, threads, kMaxParts);
  const Index keys = key.size[1], key_width = key.size[3], value_width = value.size[3];
  const Index key_vectors = ceil_div(key_width, kLanes),
              value_vectors = ceil_div(value_width, kLanes);
  // Each task's gradients of the keys and values, side by side.
  const Index pitch = key_vectors + value_vectors;
  const auto partial = scratch<Vec>(tasks.count * keys * pitch);
  const Matrix<Vec> key_sums{partial.get(), pitch, 1}, value_sums = key_sums.from(0, key_vectors);
  const auto write_share = [&](Index task, Index first_row) {
    write_sums(key_sums.from(first_row, 0), tasks, task, scale, grad_key);
    write_sums(value_sums.from(first_row, 0), tasks, task, 1, grad_value);
  };

  parallel_for(tasks.count, threads, [&](Index first, Index last) {
    KeyBlock key_rows(key), value_rows(value);
    Transposed queries(key_width), upstream(value_width), outputs(value_width);
    Transposed query_sums(key_width), statistics(2);
    const auto padded = scratch<Vec>(kQueries * pitch);
    const Matrix<Vec> query_rows{padded.get(), pitch, 1},
        upstream_rows = query_rows.from(0, key_vectors);
    Vec weight_block[kKeys * kColumns], grad_block[kKeys * kColumns];
    const Matrix<Vec> weights{weight_block, kColumns, 1}, score_grads{grad_block, kColumns, 1};

    for (Index task = first; task < last; ++task) {
      // A whole head is written out at once, and the next one reuses its rows, which are cached.
      const Index first_row = (tasks.parts == 1 ? first : task) * keys;
      std::fill_n(&key_sums(first_row, 0), keys * pitch, Vec{});
      tasks.for_each_tile(task, [&](const Tile& tile) {
        const Index columns = tile.columns();
        queries.read(query, tile);
        upstream.read(grad, tile);
        outputs.read(out, tile);
        statistics.read(softmax, tile);
        read_padded(tile.rows_of(query).from(tile.first, 0), tile.count, key_width, query_rows);
        read_padded(tile.rows_of(grad).from(tile.first, 0), tile.count, value_width, upstream_rows);
        query_sums.clear();
        Vec mean_grad[kColumns] = {};  // Of the weights, under those same weights.
        for (Index j = 0; j < columns; ++j) {
          queries.scale(j, splat(scale * kLog2E));
          mean_grad[j] = dot(upstream.column(j), outputs.column(j), value_width);
        }

        for (Index start = 0; start < keys; start += kKeys) {
          const Index count = std::min(kKeys, keys - start), row = first_row + start;
          const Matrix<float> key_block = key_rows.read(tile, start, count);
          multiply<false>(key_block, queries.matrix(), weights, count, key_width, columns);
          multiply<false>(value_rows.read(tile, start, count), upstream.matrix(), score_grads,
                          count, value_width, columns);
          for (Index j = 0; j < columns; ++j) {
            const Vec largest = statistics.column(j)[0], inverse_total = statistics.column(j)[1];
            for (Index k = 0; k < count; ++k) {
              weights(k, j) = exp2(weights(k, j) - largest) * inverse_total;
              score_grads(k, j) = weights(k, j) * (score_grads(k, j) - mean_grad[j]);
            }
          }
          multiply<true>(key_block.transposed(), score_grads, query_sums.matrix(), key_width, count,
                         columns);
          add_by_key(grad_block, query_rows, key_sums.from(row, 0), count, tile.count, key_vectors);
          add_by_key(weight_block, upstream_rows, value_sums.from(row, 0), count, tile.count,
                     value_vectors);
        }
        for (Index j = 0; j < columns; ++j) query_sums.scale(j, splat(scale));
        query_sums.write(grad_query, tile);
      });
      if (tasks.parts == 1) write_share(task, first_row);
    }
  });
  if (tasks.parts == 1) return;
  parallel_for(tasks.count, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task)
      write_share(task, (task - task % tasks.parts) * keys);
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
