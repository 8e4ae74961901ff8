// What happens to a convolution's sums on their way to memory: activation, scaling and a residual.
#pragma once

#include "cpu/kernels.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// 1 + e^-x, which is infinite below -88.4. Its latency is what a SiLU costs, so the terms of the
// series, whose error is 1e-7, are added in pairs.
inline Vec one_plus_decay(Vec x) {
  x = smaller(splat(80), larger(splat(-88.7f), x));
  const Vec shifted = x * -kLog2E + kRounder, f = x * -kLog2E - (shifted - kRounder), ff = f * f;
  const Vec high = (0.00132647274f * f + 0.00967151297f) * ff + (0.0555073375f * f + 0.240222421f);
  const Vec series = high * ff + (0.693146978f * f + 1);
  return series * Vec(UnsignedVec(shifted) << 23) + 1;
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

  // Whether whole vectors of channels, up to `end`, need at most a ReLU.
  bool is_light(Index end) const {
    return !before && !after && activation <= kRelu && scale == 1 && shift == 0 &&
           end <= channels();
  }

  // Finishes a tile of sums, which belong to `count` neighbouring pixels. If it is whole and the
  // epilogue is light, they stay in registers.
  template <int Pixels, int Vectors>
  void write_tile(const Vec (&sums)[Pixels][Vectors], Index pixel, Index count, Index channel,
                  bool light) const {
    if (light && count == Pixels) {
      const Vec floor = splat(activation == kRelu ? 0 : -INFINITY);
      const Index pitch = out.stride[2];
      float* to = out.data + pixel * pitch + channel;
#pragma GCC unroll 8
      for (int i = 0; i < Pixels; ++i, to = opaque(to + pitch)) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) store(to + j * kLanes, larger(floor, sums[i][j]), kLanes);
      }
      return;
    }
    Vec copy[Pixels * Vectors];  // Indexed at run time, which would keep `sums` in memory.
#pragma GCC unroll 32
    for (int i = 0; i < Pixels * Vectors; ++i) copy[i] = sums[i / Vectors][i % Vectors];
    write<Vectors>(copy, pixel, count, channel);
  }

  // Finishes `sums` (count, Vectors), which belong to neighbouring pixels.
  template <int Vectors>
  __attribute__((flatten, noinline)) void write(const Vec* sums, Index pixel, Index count,
                                                Index channel) const {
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
