// Splits a loop into runs whose lengths the compiler knows, so that they fit in registers.
#pragma once

#include <type_traits>

#include "common/view.h"

namespace uavkernels::UAVKERNELS_ISA {

// Covers [first, count) with runs of Size, then of Size / 2 (or Size - 1) and so on, and hands
// each run's length to `visit` as a compile-time constant.
template <int Size, bool Halve, typename Visit>
inline void for_each_run(Index first, Index count, const Visit& visit) {
  for (; first + Size <= count; first += Size) visit(std::integral_constant<int, Size>{}, first);
  if constexpr (Size > 1) {
    if (first < count) for_each_run<Halve ? Size / 2 : Size - 1, Halve>(first, count, visit);
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
