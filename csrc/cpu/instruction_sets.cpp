#include "cpu/kernels.h"

namespace uavkernels {

#define UAVKERNELS_TABLE(isa) \
  namespace isa {             \
  extern const Kernels table; \
  }

UAVKERNELS_TABLE(baseline)
UAVKERNELS_TABLE(avx2)
UAVKERNELS_TABLE(avx512)

std::vector<InstructionSet> instruction_sets() {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return {{"avx512", has_avx512, &avx512::table},
          {"avx2", has_avx2, &avx2::table},
          {"baseline", true, &baseline::table}};
#elif defined(__aarch64__)
  return {{"neon", true, &baseline::table}};  // NEON is part of every aarch64 processor.
#else
  return {{"baseline", true, &baseline::table}};
#endif
}

}  // namespace uavkernels
