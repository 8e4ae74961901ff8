// Small kernels on channels-last maps, straight from input to output. With so few taps, copying
// rows into padded buffers would take longer than the arithmetic.
#pragma once

#include "channel_block.h"
#include "depthwise_plan.h"
#include "depthwise_tiles.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

constexpr int kFloatsInCacheLine = 16;

struct DirectCall {
  View x, out;
  const Vec* tables;
  Stencil pass;
};

// One output row, or two that lie a dilation apart, less all but every `dilation`th pixel. To those
// pixels the kernel is a dense one.
struct DirectRows {
  const Vec* tables;
  Index table_size, kernel_rows, channels;
  Index step, row_step, out_step, out_row_step;
  Index width = 0, height = 0;
  // The input rows are numbered from the one under the kernel's top. These lie on the map.
  Index first_row = 0, last_row = 0;
  const float* input = nullptr;  // Of row 0.
  float* results = nullptr;
  // The tiles jump about in a row, so the processor does not see the next rows coming.
  const float* next_input = nullptr;
};

// `Length` pixels from `left` on, of one channel block. The sums and the taps stay in registers.
// The tile lies on the map, so only its halo can be off it.
template <int Height, int Length, int Columns>
inline void convolve_direct_tile(const DirectRows& rows, Index left, Index block, int lanes) {
  constexpr int kRadius = Columns / 2;
  const Index step = rows.step, room_on_right = rows.width - left - Length;
  const Vec* table = rows.tables + block * rows.table_size;
  Vec sums[Height][Length];
#pragma GCC unroll 32
  for (int i = 0; i < Height * Length; ++i)
    sums[i / Length][i % Length] = table[rows.table_size - 1];

  // Adds input row y to the output rows [first, last).
  const auto add_row = [&](Index y, int first, int last) {
    const float* input = rows.input + y * rows.row_step + (left - kRadius) * step + block * kLanes;
    const Vec* taps = table + y * Columns;
#pragma GCC unroll 32
    for (int i = -kRadius; i < Length + kRadius; ++i, input = opaque(input + step)) {
      if ((i < 0 && left + i < 0) || (i >= Length && i - Length >= room_on_right)) continue;
      const Vec value = in_register(load(input, lanes));
#pragma GCC unroll 32
      for (int j = 0; j < Height * Columns; ++j) {
        const int row = j / Columns, k = j % Columns, t = i + kRadius - k;
        if (row < first || row >= last || t < 0 || t >= Length) continue;
        sums[row][t] += taps[k - row * Columns] * value;
      }
    }
  };
  Index y = rows.first_row;
  if (Height == 2 && y == 0) add_row(y++, 0, 1);
  for (; y < std::min(rows.last_row, rows.kernel_rows); ++y) add_row(y, 0, Height);
  if (Height == 2 && y < rows.last_row) add_row(y, 1, 2);

#pragma GCC unroll 2
  for (int row = 0; row < Height; ++row) {
    if (row > 0 && row == rows.height) break;
    float* to = rows.results + row * rows.out_row_step + left * rows.out_step + block * kLanes;
    const Index out_step = rows.out_step;
#pragma GCC unroll 16
    for (int t = 0; t < Length; ++t, to = opaque(to + out_step)) store(to, sums[row][t], lanes);
  }
}

template <int Height, int Length, int Columns>
__attribute__((flatten, noinline)) void convolve_direct_rows(DirectRows& rows) {
  const Index whole = rows.channels / kLanes;
  const auto convolve = [&](Index left, Index block, int lanes) {
#pragma GCC unroll 32
    for (int i = 0; i < Height * Length * kLanes; i += kFloatsInCacheLine) {
      __builtin_prefetch(rows.next_input + i, 0, 2);
    }
    rows.next_input += Height * Length * lanes;
    convolve_direct_tile<Height, Length, Columns>(*opaque(&rows), left, block, lanes);
  };
  for (Index start = 0; start < rows.width; start += Length) {
    // The last tile overlaps its neighbour, and writes the same values again.
    const Index left = std::min(start, rows.width - Length);
    for (Index block = 0; block < whole; ++block) convolve(left, block, kLanes);
    if (const int rest = rows.channels % kLanes) convolve(left, whole, rest);
  }
}

template <int Height, int Length, int Columns>
void convolve_direct_map(const DirectCall& call, int threads) {
  const View &x = call.x, &out = call.out;
  const Index dilation = call.pass.dilation, radius = call.pass.radius_y, height = x.size[2];
  // Each group of Height * dilation rows has `dilation` tasks.
  const Index group = Height * dilation;
  const Index tasks = height / group * dilation + std::min(height % group, dilation);
  parallel_for(x.size[0] * tasks, threads, [&](Index first, Index last) {
    DirectRows rows{call.tables,
                    call.pass.taps() + 1,
                    call.pass.rows(),
                    x.size[1],
                    dilation * x.stride[3],
                    dilation * x.stride[2],
                    dilation * out.stride[3],
                    dilation * out.stride[2]};
    for (Index task = first; task < last; ++task) {
      const Index image = task / tasks, index = task % tasks;
      const Index y = index / dilation * group + index % dilation;
      const Index rows_left = ceil_div(height - y, dilation);
      rows.height = std::min<Index>(Height, rows_left);
      rows.first_row = std::max<Index>(0, radius - y / dilation);
      rows.last_row = radius + std::min(radius + Height, rows_left);
      rows.next_input = x.at(image, 0, Height * index + radius * dilation + group);
      for (Index offset = 0; offset < dilation; ++offset) {
        rows.input = x.at(image, 0, y - radius * dilation, offset);
        rows.results = out.at(image, 0, y, offset);
        rows.width = ceil_div(x.size[3] - offset, dilation);
        convolve_direct_rows<Height, Length, Columns>(rows);
      }
    }
  });
}

// On the tile that wastes the least on this width.
template <int Height, int Columns, int... Lengths>
void convolve_on_best_tile(const DirectCall& call, int threads) {
  const Index width = call.x.size[3], dilation = call.pass.dilation;
  const auto cost = [&](Index length) {
    if (length > width / dilation) return INT64_MAX;
    return ceil_div(width, dilation * length) * (length + 3);
  };
  const Index least = std::min({cost(Lengths)...});
  (void)((cost(Lengths) == least &&
          (convolve_direct_map<Height, Lengths, Columns>(call, threads), true)) ||
         ...);
}

template <int Columns>
void convolve_columns(const DirectCall& call, int threads) {
  if constexpr (Columns <= 3) {  // Two rows share most inputs, if there are registers for both.
    convolve_on_best_tile<kRegisters == 32 ? 2 : 1, Columns, 8, 7, 5, 3, 1>(call, threads);
  } else if constexpr (Columns <= 7) {
    convolve_on_best_tile<1, Columns, 8, 7, 5, 3, 1>(call, threads);
  } else {  // Wide kernels are rare, and long to compile.
    convolve_on_best_tile<1, Columns, 8, 5, 1>(call, threads);
  }
}

// Returns false, having done nothing, where the buffered path is the faster.
inline bool convolve_directly(const DepthwisePlan& plan, const View& x, const Vec* tables,
                              const View& out, int threads) {
  // The buffers read a cache line once for each channel block in it, which narrow vectors feel.
  constexpr Index kMostTaps = kLanes < kFloatsInCacheLine ? 49 : 21;
  constexpr int kMostRows = 11, kMostColumns = 21;
  const Stencil& pass = plan.passes[0];
  if (x.stride[1] != 1 || out.stride[1] != 1 || plan.passes.size() > 1 ||
      pass.dilation > x.size[3] || pass.taps() > kMostTaps || pass.rows() > kMostRows ||
      pass.columns() > kMostColumns) {
    return false;
  }
  with_count<kMostColumns / 2 + 1>(pass.radius_x + 1, [&](auto half) {
    convolve_columns<2 * decltype(half)::value - 1>({x, out, tables, pass}, threads);
  });
  return true;
}

}  // namespace uavkernels::UAVKERNELS_ISA
