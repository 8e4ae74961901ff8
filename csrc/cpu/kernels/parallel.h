// Threading on the OpenMP pool that torch already runs.
#pragma once

#include <omp.h>

#include <algorithm>
#include <exception>
#include <memory>

#include "common/view.h"
#include "cpu/team.h"

namespace uavkernels::UAVKERNELS_ISA {

// Gives each thread one run of tasks, body(first, last). No two tasks write to the same place,
// which is what makes every kernel deterministic.
template <typename Body>
void parallel_for(Index tasks, int threads, const Body& body) {
  if (tasks == 0) return;
  if (Team* team = Team::led()) {  // A plan's threads are already running.
    const int parts = static_cast<int>(std::min<Index>({tasks, threads, team->size()}));
    return team->share(parts,
                       [&](int part) { body(tasks * part / parts, tasks * (part + 1) / parts); });
  }
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
    const Index team = omp_get_num_threads(), member = omp_get_thread_num();
    const Index first = tasks * member / team, last = tasks * (member + 1) / team;
    try {
      if (first < last) body(first, last);
    } catch (...) {  // An exception that left the region would end the process.
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Uninitialised, unlike a std::vector.
template <typename T>
std::unique_ptr<T[]> scratch(Index count) {
  return std::unique_ptr<T[]>(new T[count]);
}

}  // namespace uavkernels::UAVKERNELS_ISA
