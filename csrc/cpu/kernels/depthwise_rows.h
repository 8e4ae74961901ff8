// The inner loops of depthwise convolution: one output row of one channel block.
// A tile of pixels and a chunk of taps stay in registers, so each load feeds a chunk of FMAs.
#pragma once

#include "depthwise_plan.h"
#include "runs.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

constexpr int kTile = kRegisters / 2;
constexpr int kChunk = kRegisters == 32 ? 7 : 5;

// The rows that one output row reads. Columns are zero-padded; rows outside the map are skipped.
struct Window {
  const Vec* centre;  // The pixel under the output row's first.
  Index pitch, width, rows_above, rows_below;
};

// A tile's pixels lie one dilation apart, so that they share inputs as in a dense convolution.
template <typename Visit>
inline void for_each_tile(const Window& window, Index dilation, const Visit& visit) {
  for (Index phase = 0; phase < std::min(dilation, window.width); ++phase) {
    for_each_run<kTile, true>(0, ceil_div(window.width - phase, dilation),
                              [&](auto tile, Index i) { visit(tile, phase + i * dilation); });
  }
}

// Calls visit(chunk, first input, first tap) for the tile that starts at column x.
// Taps that see only padding from every pixel of the tile are left out.
template <int Tile, typename Visit>
inline void for_each_chunk(const Window& window, const Stencil& pass, Index x, const Visit& visit) {
  const Index left = std::max<Index>(0, pass.radius_x - x / pass.dilation - (Tile - 1));
  const Index right =
      std::min(pass.columns(), pass.radius_x + ceil_div(window.width - x, pass.dilation));
  const Index top = -std::min(pass.radius_y, window.rows_above / pass.dilation);
  const Index bottom = std::min(pass.radius_y, window.rows_below / pass.dilation);
  for (Index y = top; y <= bottom; ++y) {
    const Vec* input = window.centre + y * pass.dilation * window.pitch + x - pass.reach_x();
    const Index tap = pass.first_tap + (y + pass.radius_y) * pass.columns();
    for_each_run<kChunk, false>(left, right, [&](auto chunk, Index k) {
      visit(chunk, input + k * pass.dilation, tap + k);
    });
  }
}

// Calls visit(pixel, tap, input) for every pair in a tile and a chunk, loading each input once.
// Tap by tap, so that neighbouring FMAs add to different pixels and never wait for each other.
template <int Tile, int Chunk, typename Next, typename Visit>
inline void slide(Next next_input, const Visit& visit) {
  Vec inputs[Tile + Chunk - 1];
#pragma GCC unroll 8
  for (int k = 0; k < Chunk; ++k) {
#pragma GCC unroll 16
    for (int t = 0; t < Tile; ++t) {
      if (k == 0 || t == Tile - 1) inputs[t + k] = next_input();
      visit(t, k, inputs[t + k]);
    }
  }
}

inline auto every(Index step, const Vec* first) {
  return [step, next = first - step]() mutable { return *(next += step); };
}

// out += window * taps
__attribute__((flatten, noinline)) inline void convolve_row(const Window window, const Stencil pass,
                                                            const Vec* taps, Vec* out) {
  const Index step = pass.dilation;
  for_each_tile(window, step, [&](auto tile, Index x) {
    constexpr int kPixels = decltype(tile)::value;
    Vec sums[kPixels];
#pragma GCC unroll 16
    for (int t = 0; t < kPixels; ++t) sums[t] = out[x + t * step];
    for_each_chunk<kPixels>(window, pass, x, [&](auto chunk, const Vec* input, Index tap) {
      slide<kPixels, decltype(chunk)::value>(
          every(step, input), [&](int t, int k, Vec value) { sums[t] += taps[tap + k] * value; });
    });
#pragma GCC unroll 16
    for (int t = 0; t < kPixels; ++t) out[x + t * step] = sums[t];
  });
}

// taps += the correlation of `row` with the window
__attribute__((flatten, noinline)) inline void correlate_row(const Window window,
                                                             const Stencil pass, const Vec* row,
                                                             Vec* taps) {
  const Index step = pass.dilation;
  for_each_tile(window, step, [&](auto tile, Index x) {
    constexpr int kPixels = decltype(tile)::value;
    Vec pixels[kPixels];
#pragma GCC unroll 16
    for (int t = 0; t < kPixels; ++t) pixels[t] = row[x + t * step];
    for_each_chunk<kPixels>(window, pass, x, [&](auto chunk, const Vec* input, Index tap) {
      constexpr int kTaps = decltype(chunk)::value;
      Vec sums[kTaps] = {};
      // Input by input here, since it is the taps that accumulate.
#pragma GCC unroll 32
      for (int i = 0; i < kPixels + kTaps - 1; ++i, input += step) {
        const Vec value = *input;
#pragma GCC unroll 8
        for (int k = 0; k < kTaps; ++k) {
          if (i - k >= 0 && i - k < kPixels) sums[k] += pixels[i - k] * value;
        }
      }
#pragma GCC unroll 8
      for (int k = 0; k < kTaps; ++k) taps[tap + k] += sums[k];
    });
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
