// multi_head_attention, one block of scores at a time.
// Each lane holds a query, so a head of any width needs no padding and softmax no shuffles.
#include <cfloat>
#include <numeric>

#include "channel_block.h"
#include "cpu/kernels.h"
#include "parallel.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

constexpr Index kColumns = kProductColumns;  // Vectors of queries in a tile.
constexpr Index kQueries = kColumns * kLanes;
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

// Splits each head's queries into `parts` runs of whole vectors, when there are too few heads to
// keep the threads busy.
struct Tasks {
  Index heads, queries, parts, count;

  Tasks(const View& query, int threads, Index max_parts)
      : heads(query.size[2]), queries(query.size[1]) {
    const Index all_heads = query.size[0] * heads;
    parts = all_heads >= 4 * threads ? 1 : threads / std::gcd<Index>(threads, all_heads);
    parts = std::min({parts, max_parts, ceil_div(queries, kLanes)});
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

// A tile's rows as they lie, padded to whole vectors: (queries, vectors of width).
void read_padded(const View& tensor, const Tile& tile, Matrix<Vec> to) {
  const Matrix<float> rows = tile.rows_of(tensor).from(tile.first, 0);
  for (Index i = 0; i < tile.count; ++i) {
    for (Index c = 0; c < tensor.size[3]; c += kLanes) {
      to(i, c / kLanes) = load(&rows(i, c), lanes_from(c, tensor.size[3]));
    }
  }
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

// Adds up the parts of each head's (keys, vectors of width) sums.
void write_sums(const Tasks& tasks, Matrix<Vec> sums, float scale, const View& to, int threads) {
  const Index keys = to.size[1], width = to.size[3];
  parallel_for(to.size[0] * keys, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      const Index image = row / keys, key = row % keys;
      for (Index head = 0; head < tasks.heads; ++head) {
        const Index task = (image * tasks.heads + head) * tasks.parts;
        for (Index c = 0; c < width; c += kLanes) {
          Vec total{};
          for (Index part = 0; part < tasks.parts; ++part)
            total += sums((task + part) * keys + key, c / kLanes);
          store(to.at(image, key, head, c), total * scale, lanes_from(c, width));
        }
      }
    }
  });
}

}  // namespace

void attention_forward(View query, View key, View value, float scale, View out, View softmax,
                       int threads) {
  const Tasks tasks(query, threads, threads);
  const Index keys = key.size[1], key_width = key.size[3], value_width = value.size[3];
  parallel_for(tasks.count, threads, [&](Index first, Index last) {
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
        multiply<false>(tile.rows_of(key).from(start, 0), queries.matrix(), scores, count,
                        key_width, columns);
        for (Index j = 0; j < columns; ++j) {
          sums.scale(j, weigh(block + j, count, statistics.column(j)[0], statistics.column(j)[1]));
        }
        multiply<true>(tile.rows_of(value).from(start, 0).transposed(), scores, sums.matrix(),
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
  constexpr Index kMaxParts = 8;  // Each keeps its own gradients of the keys and values.
  const Tasks tasks(query, threads, kMaxParts);
  const Index keys = key.size[1], key_width = key.size[3], value_width = value.size[3];
  const Index key_vectors = ceil_div(key_width, kLanes),
              value_vectors = ceil_div(value_width, kLanes);
  // Each task's gradients of the keys and values, side by side.
  const Index pitch = key_vectors + value_vectors;
  const auto partial = scratch<Vec>(tasks.count * keys * pitch);
  const Matrix<Vec> key_sums{partial.get(), pitch, 1}, value_sums = key_sums.from(0, key_vectors);

  parallel_for(tasks.count, threads, [&](Index first, Index last) {
    Transposed queries(key_width), upstream(value_width), outputs(value_width);
    Transposed query_sums(key_width), statistics(2);
    const auto padded = scratch<Vec>(kQueries * pitch);
    const Matrix<Vec> query_rows{padded.get(), pitch, 1},
        upstream_rows = query_rows.from(0, key_vectors);
    Vec weight_block[kKeys * kColumns], grad_block[kKeys * kColumns];
    const Matrix<Vec> weights{weight_block, kColumns, 1}, score_grads{grad_block, kColumns, 1};

    for (Index task = first; task < last; ++task) {
      std::fill_n(&key_sums(task * keys, 0), keys * pitch, Vec{});
      tasks.for_each_tile(task, [&](const Tile& tile) {
        const Index columns = tile.columns();
        queries.read(query, tile);
        upstream.read(grad, tile);
        outputs.read(out, tile);
        statistics.read(softmax, tile);
        read_padded(query, tile, query_rows);
        read_padded(grad, tile, upstream_rows);
        query_sums.clear();
        Vec mean_grad[kColumns] = {};  // Of the weights, under those same weights.
        for (Index j = 0; j < columns; ++j) {
          queries.scale(j, splat(scale * kLog2E));
          mean_grad[j] = dot(upstream.column(j), outputs.column(j), value_width);
        }

        for (Index start = 0; start < keys; start += kKeys) {
          const Index count = std::min(kKeys, keys - start), row = task * keys + start;
          const Matrix<float> key_block = tile.rows_of(key).from(start, 0);
          multiply<false>(key_block, queries.matrix(), weights, count, key_width, columns);
          multiply<false>(tile.rows_of(value).from(start, 0), upstream.matrix(), score_grads, count,
                          value_width, columns);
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
    }
  });
  write_sums(tasks, key_sums, scale, grad_key, threads);
  write_sums(tasks, value_sums, 1, grad_value, threads);
}

}  // namespace uavkernels::UAVKERNELS_ISA
