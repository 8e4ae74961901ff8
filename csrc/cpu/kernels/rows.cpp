// A plan's steps that work along rows: norms, sums and selections.
#include <numeric>
#include <stdexcept>

#include "parallel.h"
#include "steps.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Calls visit(out's row, x's row, the length of x's) for each row.
template <typename Visit>
void for_each_row(const Call& call, const Visit& visit) {
  const View &out = call.operands[0], &x = call.operands[1];
  parallel_for(x.size[2], call.threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) visit(out.at(0, 0, row), x.at(0, 0, row), x.size[3]);
  });
}

// The value, with zeros past its first `lanes`.
inline Vec leading(Vec value, int lanes) {
  if (lanes == kLanes) return value;
  IntVec lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < lanes ? value : Vec{};
}

inline float total_of(const float* x, Index length) {
  Vec total{};
  for_each_vector(length, [&](Index i, int lanes) { total += load(x + i, lanes); });
  return sum(total);
}

inline float squares_about(float mean, const float* x, Index length) {
  Vec total{};
  for_each_vector(length, [&](Index i, int lanes) {
    const Vec distance = leading(load(x + i, lanes) - mean, lanes);
    total += distance * distance;
  });
  return sum(total);
}

inline void normalise(const float* x, float mean, float scale, const float* weight,
                      const float* bias, float* out, Index length) {
  for_each_vector(length, [&](Index i, int lanes) {
    const Vec standard = (load(x + i, lanes) - mean) * scale;
    store(out + i, standard * load(weight + i, lanes) + load(bias + i, lanes), lanes);
  });
}

// As in PyTorch, what is not a number ranks above all else.
inline bool ranks_above(float a, float b) { return a > b || (a != a && b == b); }

}  // namespace

void steps::layer_norm(const Call& call) {
  const float *weight = call.operands[2].data, *bias = call.operands[3].data;
  const float epsilon = call.reals[0];
  for_each_row(call, [&](float* out, const float* x, Index length) {
    const float mean = total_of(x, length) / length;
    const float scale = 1 / std::sqrt(squares_about(mean, x, length) / length + epsilon);
    normalise(x, mean, scale, weight, bias, out, length);
  });
}

void steps::group_norm(const Call& call) {
  const View &out = call.operands[0], &x = call.operands[1];
  const Index groups = call.integers[0], length = x.size[1] / groups;
  const Index count = length * x.size[2] * x.size[3];
  const auto for_each_pixel = [&](const auto& visit) {
    for (Index y = 0; y < x.size[2]; ++y) {
      for (Index i = 0; i < x.size[3]; ++i) visit(y, i);
    }
  };
  parallel_for(groups, call.threads, [&](Index first, Index last) {
    for (Index c = first * length; c < last * length; c += length) {
      double total = 0, squares = 0;
      for_each_pixel([&](Index y, Index i) { total += total_of(x.at(0, c, y, i), length); });
      const float mean = total / count;
      for_each_pixel(
          [&](Index y, Index i) { squares += squares_about(mean, x.at(0, c, y, i), length); });
      const float scale = 1 / std::sqrt(squares / count + call.reals[0]);
      for_each_pixel([&](Index y, Index i) {
        normalise(x.at(0, c, y, i), mean, scale, call.operands[2].data + c,
                  call.operands[3].data + c, out.at(0, c, y, i), length);
      });
    }
  });
}

void steps::softmax(const Call& call) {
  for_each_row(call, [](float* out, const float* x, Index length) {
    float peak = x[0];
    for (Index i = 1; i < length; ++i) peak = std::max(peak, x[i]);
    const auto weigh = [&](Index i, int lanes) {
      return leading(exp2((load(x + i, lanes) - peak) * kLog2E), lanes);
    };
    Vec total{};
    for_each_vector(length, [&](Index i, int lanes) { total += weigh(i, lanes); });
    const float scale = 1 / sum(total);
    for_each_vector(length,
                    [&](Index i, int lanes) { store(out + i, weigh(i, lanes) * scale, lanes); });
  });
}

void steps::row_sum(const Call& call) {
  for_each_row(call, [&](float* out, const float* x, Index length) {
    *out = total_of(x, length) * call.reals[0];
  });
}

void steps::row_maximum(const Call& call) {
  for_each_row(call, [](float* out, const float* x, Index length) {
    float peak = x[0];
    for (Index i = 1; i < length; ++i) peak = x[i] != x[i] ? x[i] : std::max(peak, x[i]);
    *out = peak;
  });
}

void steps::top_k(const Call& call) {
  const View &values = call.operands[0], &indices = call.operands[1], &x = call.operands[2];
  const Index kept = values.size[3];
  parallel_for(x.size[2], call.threads, [&](Index first, Index last) {
    std::vector<Index> order(x.size[3]);
    for (Index row = first; row < last; ++row) {
      const float* from = x.at(0, 0, row);
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + kept, order.end(), [&](Index a, Index b) {
        return ranks_above(from[a], from[b]) || (!ranks_above(from[b], from[a]) && a < b);
      });
      for (Index i = 0; i < kept; ++i) *values.at(0, 0, row, i) = from[order[i]];
      std::memcpy(indices.data + 2 * row * kept, order.data(), kept * sizeof(Index));
    }
  });
}

void steps::take_rows(const Call& call) {
  const View &out = call.operands[0], &x = call.operands[1];
  for (Index row = 0; row < out.size[2]; ++row) {
    Index index;
    std::memcpy(&index, call.operands[2].data + 2 * row, sizeof index);
    if (index < 0) index += x.size[2];
    if (index < 0 || index >= x.size[2]) throw std::out_of_range("an index is out of range");
    std::copy_n(x.at(0, 0, index), out.size[3], out.at(0, 0, row));
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
