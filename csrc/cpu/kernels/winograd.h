// What a convolution by Winograd's F(4x4, 3x3) shares with its weight's gradient.
#pragma once

#include "convolution.h"

namespace uavkernels::UAVKERNELS_ISA {

// It interpolates at 0, +-kA, +-kB and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
constexpr float kByA = 1 / (2 * kAA * (kAA - kBB)), kByB = 1 / (2 * kBB * (kBB - kAA));
constexpr int kSide = 6, kPoints = kSide * kSide, kOutputSide = 4;

// Transforms a square of side In along both axes: from(y, x) to to(y, x, value).
template <int In, int Out, typename Line, typename From, typename To>
inline void transform_square(const Line& line, const From& from, const To& to) {
  Vec half[Out][In];
#pragma GCC unroll 6
  for (int x = 0; x < In; ++x) {
    line([&](int y) { return from(y, x); }, [&](int y, Vec value) { half[y][x] = value; });
  }
#pragma GCC unroll 6
  for (int y = 0; y < Out; ++y) {
    line([&](int x) { return half[y][x]; }, [&](int x, Vec value) { to(y, x, value); });
  }
}

struct Tile {
  Index image, top, left;

  Tile(Pair size, Index index) {
    const Index down = ceil_div(size[0], kOutputSide), across = ceil_div(size[1], kOutputSide);
    image = index / across / down;
    top = index / across % down * kOutputSide, left = index % across * kOutputSide;
  }

  void advance(Pair size) {
    if ((left += kOutputSide) < size[1]) return;
    left = 0;
    if ((top += kOutputSide) >= size[0]) top = 0, ++image;
  }
};

inline Index count_tiles(const View& map) {
  return map.size[0] * ceil_div(map.size[2], kOutputSide) * ceil_div(map.size[3], kOutputSide);
}

// Writes one vector for each kLanes channels at each point, the points `pitch` apart.
void transform_input(View x, Tile tile, const float* zeros, Vec* to, Index pitch);

// Writes the share of the tiles [first, last) in the weight's gradient, whose inputs have a stride
// of 1, and adds their share to `bias_sums` if that is given.
void winograd_weight_gradient(const View& grad, const View& x, Index first, Index last,
                              const View& grad_weight, Vec* bias_sums);

}  // namespace uavkernels::UAVKERNELS_ISA
