// What the direct and Winograd forms of fused_conv2d share: panels of weights, and their product.
#pragma once

#include "channel_block.h"
#include "cpu/kernels.h"
#include "runs.h"

namespace uavkernels::UAVKERNELS_ISA {

// A tile of sums is kPixels by a panel's output channels, and fills the registers.
constexpr int kPixels = 6, kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;

// The vectors of one panel of output channels. Only the last can be narrow.
inline int vectors_in(Index panel, Index outputs) {
  return static_cast<int>(ceil_div(std::min(kPanel, outputs - panel * kPanel), kLanes));
}

template <int Most = kPanelVectors, typename Visit>
inline void with_vectors(int vectors, const Visit& visit) {
  if (vectors == Most) return visit(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_vectors<Most - 1>(vectors, visit);
}

// Each tap's weights for one vector of output channels, by input channel: (taps, inputs).
inline void read_weights(const View& weight, Index first_output, Vec* to) {
  for (Index y = 0; y < weight.size[2]; ++y) {
    for (Index x = 0; x < weight.size[3]; ++x) {
      const View tap{weight.at(0, 0, y, x),
                     {1, weight.size[0], 1, weight.size[1]},
                     {0, weight.stride[0], 0, weight.stride[1]}};
      ChannelBlock{0, first_output}.read_row(tap, 0, to + (y * weight.size[3] + x) * tap.size[3]);
    }
  }
}

// sums += pixels (kPixels, depth) times weights (depth, Vectors). Meanwhile it fetches `depth`
// cache lines from `upcoming`, if that is given.
template <int Vectors>
inline void accumulate(Vec (&sums)[kPixels][Vectors], const float* const (&pixels)[kPixels],
                       const Vec* weights, Index depth, const char* upcoming = nullptr) {
  for (Index k = 0; k < depth; ++k, weights += Vectors) {
    if (upcoming) __builtin_prefetch(upcoming + 64 * k, 0, 2);
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) right[j] = weights[j];
#pragma GCC unroll 6
    for (int i = 0; i < kPixels; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += pixels[i][k] * right[j];
    }
  }
}

inline Vec activate(Vec x, Activation activation) {
  if (activation == kRelu) return x < 0 ? Vec{} : x;
  if (activation != kSilu) return x;
  const Vec small = exp2((x < 0 ? x : -x) * 1.4426950408889634f);
  return (x < 0 ? x * small : x) / (1 + small);
}

inline Vec bias_at(const View& bias, Index channel) {
  return bias ? ChannelBlock{0, channel}.read_scalars(bias) : Vec{};
}

void convolve_by_winograd(View x, View weight, View bias, Activation activation, View out,
                          int threads);

}  // namespace uavkernels::UAVKERNELS_ISA
