#pragma once

#ifdef __aarch64__
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif

struct __half {
  HostHalf value;
};

inline float __half2float(__half x) { return x.value; }
inline __half __float2half(float x) { return {static_cast<HostHalf>(x)}; }
