// Small kernels on channels-last maps, straight from input to output. With so few taps, copying
// rows into padded buffers would take longer than the arithmetic.
#pragma once

#include "channel_block.h"
#include "depthwise_rows.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

// Sums and inputs both stay in registers.
constexpr int kDirectTile = kRegisters == 32 ? 10 : 7;

// `Tile` pixels of one channel block. `Checked` tiles overhang the map or its channels.
template <int Tile, int Columns, bool Checked>
__attribute__((flatten, noinline)) void convolve_tile(const View& x, ChannelBlock block, Index y,
                                                      Index left, Index radius_y, const Vec* taps,
                                                      Vec bias, const View& out) {
  const Index width = x.size[3], step = x.stride[3];
  const int count = Checked ? lanes_from(block.channel, x.size[1]) : kLanes;
  Vec sums[Tile];
#pragma GCC unroll 16
  for (int t = 0; t < Tile; ++t) sums[t] = bias;
  float* result = out.at(block.image, block.channel, y, left);
  const Index out_step = out.stride[3];
  const Index bottom = std::min(x.size[2] - 1, y + radius_y);
  for (Index row = std::max<Index>(0, y - radius_y); row <= bottom; ++row) {
    const Vec* row_taps = taps + (row - y + radius_y) * Columns;
    Index column = left - Columns / 2 - 1;
    const float* input = x.at(block.image, block.channel, row, column);
    const auto next_input = [&] {
      input += step;
      ++column;
      return Checked && (column < 0 || column >= width) ? Vec{} : load(input, count);
    };
    slide<Tile, Columns>(next_input,
                         [&](int t, int k, Vec value) { sums[t] += row_taps[k] * value; });
  }
#pragma GCC unroll 16
  for (int t = 0; t < Tile; ++t) store(result + t * out_step, sums[t], count);
}

template <int Columns>
void convolve_tiles(const Stencil& pass, const View& x, const Vec* taps, const Vec* bias,
                    const View& out, int threads) {
  const Index channels = x.size[1], height = x.size[2], width = x.size[3];
  const Index blocks = count_blocks(x);
  parallel_for(x.size[0] * height, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      for_each_run<kDirectTile, true>(0, width, [&](auto tile, Index left) {
        constexpr int kPixels = decltype(tile)::value;
        const bool inside = left >= Columns / 2 && left + kPixels + Columns / 2 <= width;
        for (Index i = 0; i < blocks; ++i) {
          const auto run = inside && (i + 1) * kLanes <= channels
                               ? convolve_tile<kPixels, Columns, false>
                               : convolve_tile<kPixels, Columns, true>;
          run(x, {row / height, i * kLanes}, row % height, left, pass.radius_y,
              taps + i * pass.taps(), bias[i], out);
        }
      });
    }
  });
}

// Returns false, having done nothing, where the buffered path is the faster.
inline bool convolve_directly(const DepthwisePlan& plan, const View& x, const Vec* taps,
                              const Vec* bias, const View& out, int threads) {
  const Stencil& pass = plan.passes[0];
  if (x.stride[1] != 1 || out.stride[1] != 1 || plan.passes.size() > 1 || pass.dilation > 1 ||
      pass.radius_y > 3 || pass.radius_x > 3) {
    return false;
  }
  constexpr decltype(&convolve_tiles<1>) kByRadius[] = {convolve_tiles<1>, convolve_tiles<3>,
                                                        convolve_tiles<5>, convolve_tiles<7>};
  kByRadius[pass.radius_x](pass, x, taps, bias, out, threads);
  return true;
}

}  // namespace uavkernels::UAVKERNELS_ISA
