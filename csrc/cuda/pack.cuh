// A few adjacent channels: one wide access in memory, and float32 in registers.
#pragma once

#include "cuda/launch.cuh"

namespace uavkernels::cuda {

template <typename Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Stored {
  Element lanes[kWidth];
};

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
__device__ inline void narrow(float x, float& to) { to = x; }
__device__ inline void narrow(float x, __half& to) { to = __float2half(x); }
__device__ inline void narrow(float x, __nv_bfloat16& to) { to = __float2bfloat16(x); }

template <int kWidth>
struct Pack {
  float lanes[kWidth] = {};

  // Zeros unless `present`. Selecting raw bits, not branching, keeps many loads in flight.
  template <typename Element>
  __device__ static Pack load(const Element* from, bool present = true) {
    Stored<Element, kWidth> stored{};
    if (present) stored = *reinterpret_cast<const Stored<Element, kWidth>*>(from);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack.lanes[i] = widen(stored.lanes[i]);
    return pack;
  }

  template <typename Element>
  __device__ void store(Element* to) const {
    Stored<Element, kWidth> stored;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) narrow(lanes[i], stored.lanes[i]);
    *reinterpret_cast<Stored<Element, kWidth>*>(to) = stored;
  }

  __device__ void add(const Pack& a, const Pack& b) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) lanes[i] += a.lanes[i] * b.lanes[i];
  }

  __device__ void add(float a, const Pack& b) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) lanes[i] += a * b.lanes[i];
  }

  __device__ float dot(const Pack& other) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total += lanes[i] * other.lanes[i];
    return total;
  }
};

template <typename Element>
__device__ Element* row_of(Matrix matrix, Index row) {
  return static_cast<Element*>(matrix.data) + row * matrix.stride;
}

}  // namespace uavkernels::cuda
