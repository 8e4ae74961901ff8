// A plan's steps that treat each element alone.
#include "epilogue.h"
#include "parallel.h"
#include "steps.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

enum Operation { kCopy, kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum };

inline Vec combine(Operation operation, Vec a, Vec b) {
  if (operation == kCopy) return a;
  if (operation == kAdd) return a + b;
  if (operation == kMultiply) return a * b;
  if (operation == kSubtract) return a - b;
  if (operation == kDivide) return a / b;
  return operation == kMaximum ? maximum(a, b) : -maximum(-a, -b);
}

// By Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 1.5e-7.
inline Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = series * t + term;
  }
  const Vec tail = 0.5f * series * t * exp2(z * z * -kLog2E);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace

Vec activate_rarely(Vec x, Activation activation) {
  if (activation == kGelu) return gelu(x);
  if (activation == kSigmoid) return 1 / one_plus_decay(x);
  if (activation == kTanh) return 2 / one_plus_decay(2 * x) - 1;
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::log(x[lane] / (1 - x[lane]));
  return x;
}

void steps::elementwise(const Call& call) {
  constexpr Index kPiece = 1024;  // Long rows are cut, so that threads can share them.
  const Index pieces = ceil_div(call.operands[0].size[3], kPiece);
  const auto size = call.operands[0].size;
  parallel_for(size[0] * size[1] * size[2] * pieces, call.threads, [&](Index first, Index last) {
    with_activation(Activation(call.integers[1]), [&](const auto& activate) {
      const View out = call.operands[0], a = call.operands[1], b = call.operands[2];
      const auto operation = Operation(call.integers[0]);
      const Index row = first / pieces;
      Index i = row / size[2] / size[1], j = row / size[2] % size[1], k = row % size[2];
      for (Index task = first, piece = first % pieces; task < last; ++task) {
        const float *left = a.at(i, j, k), *right = b.at(i, j, k);
        float* to = out.at(i, j, k);
        const Index end = std::min(out.size[3], (piece + 1) * kPiece);
        Index l = piece * kPiece;
        if (out.stride[3] == 1 && a.stride[3] == 1 && b.stride[3] <= 1) {  // The usual case.
          const Vec scalar = splat(*right);
          for (; l + kLanes <= end; l += kLanes) {
            const Vec other = b.stride[3] ? load(right + l, kLanes) : scalar;
            store(to + l, activate(combine(operation, load(left + l, kLanes), other)), kLanes);
          }
        }
        for (; l < end; l += kLanes) {
          const int count = lanes_from(l, end);
          const Vec value =
              combine(operation, load_spaced(left + l * a.stride[3], a.stride[3], count),
                      load_spaced(right + l * b.stride[3], b.stride[3], count));
          store_spaced(to + l * out.stride[3], out.stride[3], activate(value), count);
        }
        if (++piece < pieces) continue;
        piece = 0;
        if (++k == out.size[2]) k = 0, ++j;
        if (j == out.size[1]) j = 0, ++i;
      }
    });
  });
}

void steps::pixels(const Call& call) {
  constexpr Index kValues = 256;
  const View& out = call.operands[0];
  const float* table = call.operands[1].data;
  const Index height = call.integers[0], width = call.integers[1], step = out.stride[3];
  parallel_for(out.size[2], call.threads, [&](Index first, Index last) {
    for (Index y = first; y < last; ++y) {
      float* to = out.at(0, 0, y);
      const Index seen = y < height ? width : 0;
      for (Index x = 0; x < seen; ++x, to += step) {
        const std::uint8_t* pixel = call.pixels + 3 * (y * width + x);
        for (int c = 0; c < 3; ++c) to[c] = table[c * kValues + pixel[c]];
      }
      for (Index x = seen; x < out.size[3]; ++x, to += step) {
        for (int c = 0; c < 3; ++c) to[c] = table[c * kValues];
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
