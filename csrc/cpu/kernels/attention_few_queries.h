// multi_head_attention with too few queries to fill the lanes, as in pooling or in decoding.
// Reading the keys and values then takes most of the time, so each pass reads them in order, and
// the lanes hold a head's width. The few rows of scores are kept whole, with a key in each lane.
#pragma once

#include <cfloat>
#include <vector>

#include "parallel.h"
#include "prefetch.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {

// Some heads of one image. All tensors are (B, tokens, heads, width).
class FewQueries {
 public:
  // A number for each head, query and key.
  using Table = std::vector<Vec>;

  FewQueries(Index image, Index first_head, Index heads, Index queries, Index keys)
      : image_(image),
        first_head_(first_head),
        heads_(heads),
        queries_(queries),
        keys_(keys),
        runs_(ceil_div(keys, kLanes)) {}

  void forward(View query, View key, View value, float scale, View out, View softmax) const {
    sum_over_keys(weights(query, key, scale, softmax), value, out);
  }

  void backward(View grad, View query, View key, View value, float scale, View grad_query,
                View grad_key, View grad_value) const {
    const Table weight = weights(query, key, scale, {});
    Table score_grad = products(grad, value, 1);
    for (Index row = 0; row < heads_ * queries_; ++row) {
      const Index first = row * runs_, last = first + runs_;
      const float mean = sum(dot(&weight[first], &score_grad[first], runs_));
      for (Index i = first; i < last; ++i) {
        score_grad[i] = scale * weight[i] * (score_grad[i] - mean);
      }
    }
    sum_over_keys(score_grad, key, grad_query);
    sum_over_queries(score_grad, query, grad_key);
    sum_over_queries(weight, grad, grad_value);
  }

 private:
  Index image_, first_head_, heads_, queries_, keys_, runs_;

  float* at(const View& tensor, Index token, Index head) const {
    return tensor.at(image_, token, first_head_ + head);
  }

  // Calls visit(row, head, query) for each row of a table.
  template <typename Visit>
  void for_each_row(const Visit& visit) const {
    const Index heads = heads_, queries = queries_;
    for (Index head = 0; head < heads; ++head) {
      for (Index query = 0; query < queries; ++query) visit(head * queries + query, head, query);
    }
  }

  // Calls visit(head, run, rows, count) for each head of each run of `count` keys, in their order
  // in memory.
  template <typename Visit>
  void for_each_run_of_keys(const View& by_key, const Visit& visit) const {
    for_each_vector(keys_, [&](Index first, int count) {
      for (Index head = 0; head < heads_; ++head) {
        const Matrix<float> rows{at(by_key, first, head), by_key.stride[1], 1};
        prefetch_rows(&rows(kLanes, 0), rows.row_stride,
                      std::min<Index>(kLanes, keys_ - first - kLanes), by_key.size[3]);
        visit(head, first / kLanes, rows, count);
      }
    });
  }

  __attribute__((flatten, noinline)) Table products(View by_query, View by_key, float scale) const {
    Table table(heads_ * queries_ * runs_);
    for_each_run_of_keys(by_key, [&](Index head, Index run, Matrix<float> rows, int keys) {
      for (Index query = 0; query < queries_; ++query) {
        Vec sums[kLanes] = {};
        for_each_vector(by_key.size[3], [&](Index c, int count) {
          const Vec factor = load(at(by_query, query, head) + c, count);
          const float* row = &rows(0, c);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i, row = opaque(row + rows.row_stride)) {
            if (i < keys) sums[i] += factor * load(row, count);
          }
        });
        table[(head * queries_ + query) * runs_ + run] = sum_each(sums) * scale;
      }
    });
    return table;
  }

  // The softmax of the scores. `statistics` is the forward kernel's `softmax`, or absent.
  Table weights(View query, View key, float scale, View statistics) const {
    Table table = products(query, key, scale * kLog2E);
    const IntVec exists = kLaneNumbers < lanes_from((runs_ - 1) * kLanes, keys_);
    for_each_row([&](Index row, Index head, Index query) {
      Vec* scores = &table[row * runs_];
      scores[runs_ - 1] = exists ? scores[runs_ - 1] : splat(-INFINITY);
      Vec top = splat(-FLT_MAX), total{};
      for (Index i = 0; i < runs_; ++i) top = larger(scores[i], top);
      const float largest = fold_lanes(top, larger);
      for (Index i = 0; i < runs_; ++i) total += scores[i] = exp2(scores[i] - largest);
      const float inverse = 1 / sum(total);
      for (Index i = 0; i < runs_; ++i) scores[i] *= inverse;
      if (statistics) store(at(statistics, query, head), Vec{largest, inverse}, 2);
    });
    return table;
  }

  const float* entries(const Table& table, Index head, Index query, Index run) const {
    return reinterpret_cast<const float*>(&table[(head * queries_ + query) * runs_ + run]);
  }

  __attribute__((flatten, noinline)) void sum_over_keys(const Table& table, View by_key,
                                                        View to) const {
    const Index width = by_key.size[3], vectors = ceil_div(width, kLanes);
    std::vector<Vec> totals(heads_ * queries_ * vectors);
    for_each_run_of_keys(by_key, [&](Index head, Index run, Matrix<float> rows, int keys) {
      for_each_vector(width, [&](Index c, int count) {
        Vec values[kLanes];
        const float* row = &rows(0, c);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i, row = opaque(row + rows.row_stride)) {
          values[i] = i < keys ? load(row, count) : Vec{};
        }
        for (Index query = 0; query < queries_; ++query) {
          const float* factors = entries(table, head, query, run);
          Vec sums[2] = {};
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) sums[i % 2] += factors[i] * values[i];
          totals[(head * queries_ + query) * vectors + c / kLanes] += sums[0] + sums[1];
        }
      });
    });
    for_each_row([&](Index row, Index head, Index query) {
      for_each_vector(width, [&](Index c, int count) {
        store(at(to, query, head) + c, totals[row * vectors + c / kLanes], count);
      });
    });
  }

  __attribute__((flatten, noinline)) void sum_over_queries(const Table& table, View by_query,
                                                           View to) const {
    for_each_run_of_keys(to, [&](Index head, Index run, Matrix<float> rows, int keys) {
      for_each_vector(to.size[3], [&](Index c, int count) {
        Vec sums[kLanes] = {};
        for (Index query = 0; query < queries_; ++query) {
          const float* factors = entries(table, head, query, run);
          const Vec values = load(at(by_query, query, head) + c, count);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) sums[i] += factors[i] * values;
        }
        float* row = &rows(0, c);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i, row = opaque(row + rows.row_stride)) {
          if (i < keys) store(row, sums[i], count);
        }
      });
    });
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
