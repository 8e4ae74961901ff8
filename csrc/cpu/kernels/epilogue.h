// What happens to a convolution's sums on their way to memory: activation, scaling and a residual.
#pragma once

#include "cpu/kernels.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// 1 + e^-x. It turns infinite early, so that no quotient by it is a slow subnormal number.
inline Vec one_plus_decay(Vec x) {
  const Vec power = larger(splat(-64), x * -kLog2E);
  return 1 + bounded_exp2(power > 64 ? splat(128) : power);
}

Vec activate_rarely(Vec x, Activation activation);  // For all but ReLU and SiLU.

// Hands `visit` the activation as a function, so that its loop is compiled for the common ones.
template <typename Visit>
inline void with_activation(Activation activation, const Visit& visit) {
  if (activation == kNoActivation) return visit([](Vec x) { return x; });
  if (activation == kRelu) return visit([](Vec x) { return larger(Vec{}, x); });
  if (activation == kSilu) return visit([](Vec x) { return x / one_plus_decay(x); });
  visit([activation](Vec x) { return activate_rarely(x, activation); });
}

// out = activation(sums + before) * scale + shift + after
struct Epilogue {
  View out, before, after;  // (1, 1, pixels, channels). The last two may be absent.
  Activation activation = kNoActivation;
  float scale = 1, shift = 0;

  Index channels() const { return out.size[3]; }

  // Finishes `sums` (count, Vectors), which belong to neighbouring pixels.
  template <int Vectors>
  void write(const Vec* sums, Index pixel, Index count, Index channel) const {
    const Index pitch = out.stride[2];
    float* to = out.data + pixel * pitch + channel;
    const int last_lanes = lanes_from(channel + (Vectors - 1) * kLanes, channels());
    const bool plain = !before && !after && last_lanes == kLanes;
    const Vec times = splat(scale), plus = splat(shift);
    with_activation(activation, [&](const auto& activate) {
      if (plain) {
        for (Index i = 0; i < count; ++i, to += pitch, sums += Vectors) {
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j) {
            store(to + j * kLanes, activate(sums[j]) * times + plus, kLanes);
          }
        }
        return;
      }
      const float* first = before ? before.at(0, 0, pixel) + channel : nullptr;
      const float* second = after ? after.at(0, 0, pixel) + channel : nullptr;
      const Index first_pitch = before.stride[2], second_pitch = after.stride[2];
      for (Index i = 0; i < count; ++i, to += pitch, sums += Vectors) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          const int lanes = j == Vectors - 1 ? last_lanes : kLanes;
          Vec value = sums[j];
          if (first) value += load(first + i * first_pitch + j * kLanes, lanes);
          value = activate(value) * times + plus;
          if (second) value += load(second + i * second_pitch + j * kLanes, lanes);
          store(to + j * kLanes, value, lanes);
        }
      }
    });
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
