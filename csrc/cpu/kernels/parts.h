// Keeps the threads busy when a kernel has few items to hand out.
#pragma once

#include <numeric>

#include "common/view.h"

namespace uavkernels::UAVKERNELS_ISA {

// Into how many parts to cut each item, so that every thread gets about as many.
inline Index parts_for(Index items, Index threads) {
  return items >= 4 * threads ? 1 : threads / std::gcd(threads, items);
}

}  // namespace uavkernels::UAVKERNELS_ISA
