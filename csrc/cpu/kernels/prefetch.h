// Fetches memory that the processor would not see coming.
#pragma once

#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

constexpr Index kCacheLine = 64 / sizeof(float);

// Into the second-level cache. The rows need not exist. GCC would drop a call that only prefetches.
__attribute__((always_inline)) inline void prefetch_rows(const float* first, Index step, Index rows,
                                                         Index width) {
  for (Index i = 0; i < rows; ++i) {
    for (Index c = 0; c < width; c += kCacheLine) __builtin_prefetch(first + i * step + c, 0, 2);
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
