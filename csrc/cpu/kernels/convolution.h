// What the direct and Winograd forms of fused_conv2d share: panels of weights, and their product.
#pragma once

#include "channel_block.h"
#include "cpu/kernels.h"
#include "epilogue.h"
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
// They are written `step` vectors apart.
void read_weights(const View& weight, Index first_output, Vec* to, Index step);

// Memory that will soon be read. Each term of a sum fetches `step` more bytes of it.
struct Upcoming {
  std::uintptr_t address = 0;
  Index step = 0;
};

// sums += pixels (Pixels, first to last) times weights (last - first, Vectors)
template <bool Fetch, int Pixels, int Vectors>
inline void accumulate(Vec (&sums)[Pixels][Vectors], const float* const (&pixels)[Pixels],
                       const Vec* weights, Index first, Index last, Upcoming upcoming = {}) {
  for (Index k = first; k < last; ++k, weights += Vectors, upcoming.address += upcoming.step) {
    if (Fetch) __builtin_prefetch(reinterpret_cast<const void*>(upcoming.address));
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) right[j] = weights[j];
#pragma GCC unroll 8
    for (int i = 0; i < Pixels; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += pixels[i][k] * right[j];
    }
  }
}

// Rows and columns.
using Pair = std::array<Index, 2>;

struct Convolution {
  View x;                                  // With a channel stride of 1.
  const Vec *biases, *weights;             // As `pack_convolution` lays them out.
  Pair kernel, stride, padding, out_size;  // The padding is that above and to the left.
  Epilogue epilogue;
};

Convolution convolution_of(const Call& call);  // Of a step of a plan.
void convolve_by_panels(const Convolution& c, int threads);
void convolve_by_winograd(const Convolution& c, int threads);

bool suits_winograd(const View& weight, Index stride, Index padding, const View& out);
Index winograd_panel_size(Index inputs);  // In vectors.
void pack_for_winograd(const View& weight, Vec* to, int threads);

}  // namespace uavkernels::UAVKERNELS_ISA
