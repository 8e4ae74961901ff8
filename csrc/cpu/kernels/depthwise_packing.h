// Chooses whether a depthwise convolution's vectors run across the channels or along the rows.
#pragma once

#include "depthwise_plan.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// What a vector of a buffer holds. As a rule that is kLanes channels of one pixel. A flat vector is
// instead any kLanes neighbours in a row's memory, so it is full however few the channels are.
struct Packing {
  bool flat = false;
  Index channels = kLanes;  // Of one pixel in a buffer.

  // The cheaper packing of those that suit all these maps. All but the first may be absent.
  static Packing choose(const DepthwisePlan& plan, const View& map, const View& second,
                        const View& third) {
    const Packing flat{true, map.stride[3]};
    if (!flat.fits(map) || (second && !flat.fits(second)) || (third && !flat.fits(third))) {
      return {};
    }
    return flat.cost(plan, map) < Packing{}.cost(plan, map) ? flat : Packing{};
  }

  Index vectors_in_row(Index width) const { return ceil_div(width * channels, kLanes); }

  // Of one row of all channels, in the time of an FMA. The constants are as measured.
  Index cost(const DepthwisePlan& plan, const View& map) const {
    constexpr Index kCopies = 6, kTransposes = 20, kFlatRow = 8, kFlatStart = 600, kBusySums = 7;
    const Index vectors = vectors_in_row(map.size[3]), rows = ceil_div(map.size[1], channels);
    if (!flat) return rows * vectors * (plan.taps + (map.stride[1] == 1 ? kCopies : kTransposes));
    Index unaligned_loads = 0;
    for (const Stencil& pass : plan.passes) unaligned_loads += pass.columns();
    const Index overhead = kFlatRow + kFlatStart / map.size[2];
    // Flat tiles are columns, and the few sums of a short one wait for each other.
    const Index sums = plan.taps * kBusySums / std::min(kBusySums, map.size[2]);
    return rows * (vectors * (sums + unaligned_loads + kCopies) + overhead);
  }

 private:
  // Whether a row is one run of memory: of a single channel, or of all, if those are few.
  bool fits(const View& map) const {
    const bool interleaved = map.stride[1] == 1 && map.size[1] == channels && channels < kLanes;
    return map.stride[3] == channels && (channels == 1 || interleaved);
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
