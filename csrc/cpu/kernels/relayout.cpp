// A copy between memory layouts, for the kernels that need contiguous channels.
#include "channel_block.h"
#include "cpu/kernels.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Number by number, which beats a transpose that is mostly empty.
void copy_thin_row(const View& from, const View& to, Index image, Index y) {
  const Index width = from.size[3], from_step = from.stride[3], to_step = to.stride[3];
  for (Index channel = 0; channel < from.size[1]; ++channel) {
    const float* source = from.at(image, channel, y);
    float* target = to.at(image, channel, y);
#pragma GCC unroll 4
    for (Index x = 0; x < width; ++x) target[x * to_step] = source[x * from_step];
  }
}

}  // namespace

void relayout(View from, View to, int threads) {
  // A few rows at a time keep both the planar and the interleaved side in cache.
  constexpr Index kRows = 4, kMostThinChannels = 4;
  const Index height = from.size[2], bands = ceil_div(height, kRows), blocks = count_blocks(from);
  const bool joins = has_joined_rows(from) && has_joined_rows(to);
  parallel_for(from.size[0] * bands * blocks, threads, [&](Index first, Index last) {
    const auto row = scratch<Vec>(kRows * from.size[3]);
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block{task / blocks / bands, task % blocks * kLanes, 0};
      const Index top = task / blocks % bands * kRows, bottom = std::min(height, top + kRows);
      View source = slice(from, 2, top, bottom), target = slice(to, 2, top, bottom);
      if (joins) source = as_one_row(source), target = as_one_row(target);
      for (Index y = 0; y < source.size[2]; ++y) {
        if (from.size[1] <= kMostThinChannels) {
          copy_thin_row(source, target, block.image, y);
        } else {
          block.read_row(source, y, row.get());
          block.write_row(target, y, row.get());
        }
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
