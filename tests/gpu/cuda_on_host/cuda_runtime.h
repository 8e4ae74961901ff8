// Just enough of CUDA to run the kernels' own device code on the host, one block at a time.
// Each thread is a fiber, which gives way to the others at a barrier or a shuffle.
#pragma once

#include <setjmp.h>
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

// Fibers start by ucontext and switch by _longjmp, as swapcontext makes a slow system call.
struct Fiber {
  jmp_buf place;
  std::vector<char> stack;
  bool finished;
};

inline Fiber fibers[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> body;
inline float shuffled[kMostThreads];

inline unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
inline void become(unsigned thread) { threadIdx = {thread % blockDim.x, thread / blockDim.x}; }

__attribute__((noinline)) inline void jump(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

inline void give_way() { jump(fibers[thread()].place, scheduler); }

// A fiber lives on, and runs the same thread of every later block.
inline void serve() {
  while (true) {
    give_way();
    body();
    fibers[thread()].finished = true;
  }
}

__attribute__((noinline)) inline void create(Fiber& fiber) {
  fiber.stack.resize(1 << 16);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

inline void start(unsigned thread) {
  become(thread);
  if (fibers[thread].stack.empty()) create(fibers[thread]);
  fibers[thread].finished = false;
}

// Whether the thread stopped at a barrier.
inline bool resume(unsigned thread) {
  become(thread);
  if (!fibers[thread].finished) jump(scheduler, fibers[thread].place);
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

inline void __syncthreads() { on_host::give_way(); }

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
