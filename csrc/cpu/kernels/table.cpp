// Every source in this folder is compiled once per instruction set, into its own namespace.
#include "cpu/kernels.h"

namespace uavkernels::UAVKERNELS_ISA {

#define UAVKERNELS_ENTRY(Signature, name) name,
extern const Kernels table = {UAVKERNELS_EACH_KERNEL(UAVKERNELS_ENTRY) find_step};

}  // namespace uavkernels::UAVKERNELS_ISA
