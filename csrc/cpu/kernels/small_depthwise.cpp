// A plan's depthwise convolution with a small kernel, any stride, packed weights and an epilogue.
#include "convolution.h"
#include "parallel.h"
#include "steps.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

constexpr int kTile = 8;

// One vector of channels of up to kTile pixels of a row. Each input is loaded once for a row of
// taps.
template <int Columns, int Stride, bool Inside>
__attribute__((flatten, noinline)) void convolve_tile(const Convolution& c, Index y, Index x,
                                                      Index channel) {
  const Index channels = c.x.size[1], step = c.x.stride[3], width = c.x.size[3];
  const Index top = y * c.stride[0] - c.padding[0], left = x * Stride - c.padding[1];
  const Index panel = channel / kPanel, vectors = vectors_in(panel, channels);
  const Vec* weights =
      c.weights + panel * c.kernel[0] * Columns * kPanelVectors + channel % kPanel / kLanes;
  const int lanes = Inside ? kLanes : lanes_from(channel, channels);
  Vec sums[kTile][1];
#pragma GCC unroll 8
  for (int t = 0; t < kTile; ++t) sums[t][0] = c.biases[channel / kLanes];
  const Index last_row = std::min(c.kernel[0], c.x.size[2] - top);
  for (Index row = std::max<Index>(0, -top); row < last_row; ++row) {
    Vec taps[Columns];
#pragma GCC unroll 8
    for (int k = 0; k < Columns; ++k) taps[k] = weights[(row * Columns + k) * vectors];
    const float* input = c.x.at(0, channel, top + row, left);
#pragma GCC unroll 32
    for (int i = 0; i < (kTile - 1) * Stride + Columns; ++i, input = opaque(input + step)) {
      if (!Inside && std::size_t(left + i) >= std::size_t(width)) continue;
      const Vec value = load(input, lanes);
#pragma GCC unroll 8
      for (int t = 0; t < kTile; ++t) {
        const int k = i - t * Stride;
        if (k >= 0 && k < Columns) sums[t][0] += taps[k] * value;
      }
    }
  }
  const Index count = std::min<Index>(kTile, c.out_size[1] - x);
  c.epilogue.write_tile(sums, y * c.out_size[1] + x, count, channel,
                        c.epilogue.is_light(channel + kLanes));
}

template <int Columns, int Stride>
void convolve_rows(const Convolution& c, Index first, Index last) {
  for (Index y = first; y < last; ++y) {
    for (Index x = 0; x < c.out_size[1]; x += kTile) {
      const Index left = x * Stride - c.padding[1];
      const bool inside = left >= 0 && left + (kTile - 1) * Stride + Columns <= c.x.size[3];
      for (Index channel = 0; channel < c.x.size[1]; channel += kLanes) {
        if (inside && channel + kLanes <= c.x.size[1]) {
          convolve_tile<Columns, Stride, true>(c, y, x, channel);
        } else {
          convolve_tile<Columns, Stride, false>(c, y, x, channel);
        }
      }
    }
  }
}

}  // namespace

// The kernel is 3, 5 or 7 wide, and the stride along a row is 1 or 2.
void steps::small_depthwise(const Call& call) {
  constexpr decltype(&convolve_rows<3, 1>) kByShape[3][2] = {
      {convolve_rows<3, 1>, convolve_rows<3, 2>},
      {convolve_rows<5, 1>, convolve_rows<5, 2>},
      {convolve_rows<7, 1>, convolve_rows<7, 2>}};
  const Convolution c = convolution_of(call);
  const auto convolve = kByShape[c.kernel[1] / 2 - 1][c.stride[1] - 1];
  parallel_for(c.out_size[0], call.threads,
               [&](Index first, Index last) { convolve(c, first, last); });
}

}  // namespace uavkernels::UAVKERNELS_ISA
