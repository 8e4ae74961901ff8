// Picks a kernel's instance for a call, and launches it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/kernels.h"

namespace uavkernels::cuda {

constexpr int kThreads = 128;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer a, Integer b) {
  return (a + b - 1) / b;
}

// The least power of two that covers `count`, up to `most`.
inline int lanes_for(int count, int most) {
  int lanes = 1;
  while (lanes < count && lanes < most) lanes *= 2;
  return lanes;
}

// Calls visit(an element, its vector's width as a Constant). Wide vectors hold kHalves in half
// precision, and 4 in float32.
template <int kHalves, typename Visit>
void with_elements(Target target, const Visit& visit) {
  const auto choose = [&](auto element, auto wide) {
    target.vectorized ? visit(element, wide) : visit(element, Constant<1>{});
  };
  if (target.type == Type::kFloat32) choose(float{}, Constant<4>{});
  if (target.type == Type::kFloat16) choose(__half{}, Constant<kHalves>{});
  if (target.type == Type::kBfloat16) choose(__nv_bfloat16{}, Constant<kHalves>{});
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so not again by the next call.
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall uavkernels with this GPU in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

// A block is `lanes` threads along the channels, by as many as make kThreads.
template <typename... Parameters, typename... Arguments>
void launch(Target target, void (*kernel)(Parameters...), Index blocks, int lanes,
            Arguments... arguments) {
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::length_error("the call needs over 2**31 blocks of GPU threads; split the batch");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(lanes, kThreads / lanes);
  config.stream = static_cast<cudaStream_t>(target.stream);
  check(cudaSetDevice(target.device));
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace uavkernels::cuda
