// Just enough of CUDA to run the kernels' own device code on the host, one block at a time.
// Each thread is a fiber, which gives way to the others at a barrier or a shuffle.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <functional>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct float4;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 blockIdx, blockDim, threadIdx;

namespace on_host {

constexpr unsigned kMostThreads = 1024;

struct Fiber {
  ucontext_t context;
  std::vector<char> stack;
  bool finished;
};

inline Fiber fibers[kMostThreads];
inline ucontext_t scheduler;
inline std::function<void()> body;
inline float shuffled[kMostThreads];

inline unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
inline void become(unsigned thread) { threadIdx = {thread % blockDim.x, thread / blockDim.x}; }

inline void start(unsigned thread) {
  Fiber& fiber = fibers[thread];
  fiber.stack.resize(1 << 16);
  fiber.finished = false;
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  fiber.context.uc_link = &scheduler;
  const auto run = [] {
    body();
    fibers[on_host::thread()].finished = true;
  };
  makecontext(&fiber.context, +run, 0);
}

// Whether the thread stopped at a barrier.
inline bool resume(unsigned thread) {
  become(thread);
  if (!fibers[thread].finished) swapcontext(&scheduler, &fibers[thread].context);
  return !fibers[thread].finished;
}

inline void run_block() {
  const unsigned threads = blockDim.x * blockDim.y;
  start(0);
  bool waiting = resume(0);
  for (unsigned thread = 1; thread < threads; ++thread) {
    if (waiting) {
      start(thread);
      resume(thread);
    } else {  // The kernel has no barrier, and a plain call is far cheaper than a fiber.
      become(thread);
      body();
    }
  }
  while (waiting) {
    waiting = false;
    for (unsigned thread = 0; thread < threads; ++thread) waiting |= resume(thread);
  }
}

}  // namespace on_host

inline void __syncthreads() {
  swapcontext(&on_host::fibers[on_host::thread()].context, &on_host::scheduler);
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  on_host::shuffled[on_host::thread()] = value;
  __syncthreads();
  value = on_host::shuffled[on_host::thread() ^ distance];
  __syncthreads();
  return value;
}

inline void atomicAdd(float* to, float value) { *to += value; }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  blockDim = config->blockDim;
  if (config->gridDim.x == 0 || blockDim.x * blockDim.y > on_host::kMostThreads) {
    return cudaErrorInvalidConfiguration;
  }
  on_host::body = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) on_host::run_block();
  return cudaSuccess;
}
