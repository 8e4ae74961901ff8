// Small kernels on channels-last maps, straight from input to output. With so few taps, copying
// rows into padded buffers would take longer than the arithmetic.
#pragma once

#include "channel_block.h"
#include "depthwise_plan.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

struct DirectCall {
  View x, out;
  const Vec *taps, *bias;
  Index radius_y;
};

// `Tile` pixels of one row, for channel blocks [first, last). The sums and a row of taps stay in
// registers. The tile lies on the map, so only its halo can be off it.
template <int Tile, int Columns, bool Partial>
__attribute__((flatten, noinline)) void convolve_tile(const DirectCall& call, Index image, Index y,
                                                      Index left, Index first, Index last) {
  constexpr int kRadius = Columns / 2;
  const Index step = call.x.stride[3], row_step = call.x.stride[2], out_step = call.out.stride[3];
  const Index room_on_right = call.x.size[3] - left - Tile, rows = 2 * call.radius_y + 1;
  const Index top = std::max<Index>(0, y - call.radius_y);
  const Index seen = std::min(call.x.size[2] - 1, y + call.radius_y) - top + 1;
  const int count = Partial ? lanes_from(first * kLanes, call.x.size[1]) : kLanes;
  const float* corner = call.x.at(image, 0, top, left - kRadius);
  const Vec* first_taps = call.taps + (top - y + call.radius_y) * Columns;
  float* results = call.out.at(image, 0, y, left);
  for (Index block = first; block < last; ++block) {
    Vec sums[Tile];
#pragma GCC unroll 16
    for (int t = 0; t < Tile; ++t) sums[t] = call.bias[block];
    for (Index row = 0; row < seen; ++row) {
      const Vec* taps = first_taps + (block * rows + row) * Columns;
      const float* input = corner + block * kLanes + row * row_step;
#pragma GCC unroll 32
      for (int i = -kRadius; i < Tile + kRadius; ++i, input = opaque(input + step)) {
        if ((i < 0 && left + i < 0) || (i >= Tile && i - Tile >= room_on_right)) continue;
        const Vec value = load(input, count);
#pragma GCC unroll 16
        for (int k = 0; k < Columns; ++k) {
          const int t = i + kRadius - k;
          if (t >= 0 && t < Tile) sums[t] += taps[k] * value;
        }
      }
    }
    float* result = results + block * kLanes;
#pragma GCC unroll 16
    for (int t = 0; t < Tile; ++t, result = opaque(result + out_step))
      store(result, sums[t], count);
  }
}

template <int Tile, int Columns>
void convolve_tiles(const DirectCall& call, int threads) {
  const Index channels = call.x.size[1], height = call.x.size[2], width = call.x.size[3];
  const Index whole = channels / kLanes;
  parallel_for(call.x.size[0] * height, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      for (Index start = 0; start < width; start += Tile) {
        // The last tile overlaps its neighbour, and writes the same values again.
        const Index image = row / height, y = row % height, left = std::min(start, width - Tile);
        convolve_tile<Tile, Columns, false>(call, image, y, left, 0, whole);
        if (whole * kLanes < channels) {
          convolve_tile<Tile, Columns, true>(call, image, y, left, whole, whole + 1);
        }
      }
    }
  });
}

// On the tile that wastes the least on this width.
template <int Columns, int... Tiles>
void convolve_on_best_tile(const DirectCall& call, int threads) {
  const Index width = call.x.size[3];
  const auto cost = [&](Index tile) {
    return tile > width ? INT64_MAX : ceil_div(width, tile) * (tile + 3);
  };
  const Index least = std::min({cost(Tiles)...});
  (void)((cost(Tiles) == least && (convolve_tiles<Tiles, Columns>(call, threads), true)) || ...);
}

template <int Columns>
void convolve_columns(const DirectCall& call, int threads) {
  if constexpr (kRegisters == 32) {
    convolve_on_best_tile<Columns, 16, 14, 10, 7, 2, 1>(call, threads);
  } else {
    convolve_on_best_tile<Columns, 8, 7, 2, 1>(call, threads);
  }
}

// Returns false, having done nothing, where the buffered path is the faster.
inline bool convolve_directly(const DepthwisePlan& plan, const View& x, const Vec* taps,
                              const Vec* bias, const View& out, int threads) {
  const Stencil& pass = plan.passes[0];
  if (x.stride[1] != 1 || out.stride[1] != 1 || plan.passes.size() > 1 || pass.dilation > 1 ||
      pass.radius_y > 4 || pass.radius_x > 4) {
    return false;
  }
  constexpr decltype(&convolve_columns<1>) kByRadius[] = {convolve_columns<1>, convolve_columns<3>,
                                                          convolve_columns<5>, convolve_columns<7>,
                                                          convolve_columns<9>};
  kByRadius[pass.radius_x]({x, out, taps, bias, pass.radius_y}, threads);
  return true;
}

}  // namespace uavkernels::UAVKERNELS_ISA
