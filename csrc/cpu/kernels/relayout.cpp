// A copy between memory layouts, for the kernels that need contiguous channels.
#include "channel_block.h"
#include "cpu/kernels.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

void relayout(View from, View to, int threads) {
  // A few rows at a time keep both the planar and the interleaved side in cache.
  constexpr Index kRows = 4;
  const Index height = from.size[2], bands = ceil_div(height, kRows), blocks = count_blocks(from);
  parallel_for(from.size[0] * bands * blocks, threads, [&](Index first, Index last) {
    const auto row = scratch<Vec>(from.size[3]);
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block{task / blocks / bands, task % blocks * kLanes, 0};
      const Index top = task / blocks % bands * kRows;
      for (Index y = top; y < std::min(height, top + kRows); ++y) {
        block.read_row(from, y, row.get());
        block.write_row(to, y, row.get());
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
