// Bilinear sampling, zero outside the map: the pixels around kLanes positions at a time, and what
// to do with them where a pixel's channels are contiguous.
#pragma once

#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// The first and the second numbers of kLanes pairs, such as x and y.
using Pairs = std::array<Vec, 2>;

inline Pairs unzip(Vec low, Vec high) {
  return {shuffle<EveryOther<0>>(low, high), shuffle<EveryOther<1>>(low, high)};
}

inline Pairs load_pairs(const float* from, int count) {
  return unzip(load(from, std::min(2 * count, kLanes)),
               2 * count > kLanes ? load(from + kLanes, 2 * count - kLanes) : Vec{});
}

template <int Half>
struct Zip {
  static constexpr int lane(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

inline void store_pairs(float* to, Pairs pairs, int count) {
  store(to, shuffle<Zip<0>>(pairs[0], pairs[1]), std::min(2 * count, kLanes));
  if (2 * count > kLanes)
    store(to + kLanes, shuffle<Zip<1>>(pairs[0], pairs[1]), 2 * count - kLanes);
}

// Positions on one axis. `cell` is their floor, so a whole pixel takes the right-sided derivative.
struct Coordinates {
  IntVec cell;
  Vec fraction;

  // `origin + offset`, added as integers so that a large map costs the offset no precision.
  // NaN, infinite and huge offsets land outside any map.
  explicit Coordinates(Vec offset, IntVec origin = IntVec{}) {
    offset = smaller(larger(offset, splat(-0x1p30f)), splat(0x1p30f));
    cell = truncate(offset);
    cell += to_floats(cell) > offset;  // True is -1.
    fraction = offset - to_floats(cell);
    cell = IntVec(UnsignedVec(cell) + UnsignedVec(origin));
  }
};

// One value for each corner of a cell: top left, top right, bottom left, bottom right.
template <typename T>
using Corners = std::array<T, 4>;

struct SampleGradient {
  Vec scale, x, y;  // Of the factor on the sample, and of its position at a factor of 1.

  SampleGradient operator+(const SampleGradient& other) const {
    return {scale + other.scale, x + other.x, y + other.y};
  }
};

// The cells that kLanes positions fall into, one in each lane.
struct Cells {
  static constexpr int kOutside = -1;

  Corners<IntVec> pixels;  // Counted row by row from `first_pixel`, or kOutside.
  Corners<Vec> weights;    // Times `scale`.
  Vec x, y;                // The positions within the cells.

  Cells() = default;
  Cells(Coordinates across, Coordinates down, IntVec height, IntVec width, Vec scale,
        IntVec first_pixel = IntVec{})
      : x(across.fraction), y(down.fraction) {
    // Unsigned, a negative number is a huge one, and products outside the map may wrap around.
    const UnsignedVec column = UnsignedVec(across.cell), row = UnsignedVec(down.cell);
    const UnsignedVec columns = UnsignedVec(width), rows = UnsignedVec(height);
    const UnsignedVec top_left = UnsignedVec(first_pixel) + row * columns + column;
#pragma GCC unroll 4
    for (unsigned corner = 0; corner < 4; ++corner) {
      const unsigned is_low = corner / 2, is_right = corner % 2;
      const IntVec inside = (row + is_low < rows) & (column + is_right < columns);
      pixels[corner] = IntVec(top_left + is_low * columns + is_right) | ~inside;
      weights[corner] = scale * (is_low ? y : 1 - y) * (is_right ? x : 1 - x);
    }
  }

  // `dots` holds the product of the samples' gradient with each corner's channels.
  SampleGradient gradient(const Corners<Vec>& dots) const {
    const Vec top = (1 - x) * dots[0] + x * dots[1], bottom = (1 - x) * dots[2] + x * dots[3];
    return {(1 - y) * top + y * bottom, (1 - y) * (dots[1] - dots[0]) + y * (dots[3] - dots[2]),
            bottom - top};
  }
};

// A masked load or store spans a whole register's bytes, and so crosses cache lines and waits for
// its neighbours. Groups of 4 and 8 channels are common enough to get narrower instructions.
inline Vec load_channels(const float* from, int count) {
#if defined(__AVX512F__)
  if (count == 4) return _mm512_zextps128_ps512(_mm_loadu_ps(from));
  if (count == 8) return _mm512_maskz_broadcast_f32x8(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  if (count == 4) return _mm256_zextps128_ps256(_mm_loadu_ps(from));
#endif
  return load(from, count);
}

inline void store_channels(float* to, Vec value, int count) {
#if defined(__AVX512F__)
  if (count == 4) return _mm_storeu_ps(to, _mm512_maskz_extractf32x4_ps(0xf, value, 0));
  if (count == 8) return _mm256_storeu_ps(to, _mm512_maskz_extractf32x8_ps(0xff, value, 0));
#endif
  store(to, value, count);
}

// As for_each_vector, but the compiler also knows a last count of 4 or 8.
template <typename Visit>
inline void for_each_channels(Index channels, const Visit& visit) {
  for_each_vector(channels, [&](Index first, int count) {
    if (count == 4) return visit(first, 4);
    if (count == 8 && kLanes > 8) return visit(first, 8);
    visit(first, count);
  });
}

// For rows so short that a call of memset would take longer.
inline void clear(float* row, Index length) {
  for_each_vector(length, [&](Index i, int count) { store(opaque(row) + i, Vec{}, count); });
}

// A map whose pixels are `step` apart, each with contiguous channels.
struct Pixels {
  float* first;
  Index step;
  // Stands in for any pixel outside, which saves a branch that cannot be predicted. It holds zeros
  // in a map that is read, and anything in one that is added to.
  float* spare;

  float* at(Index pixel) const { return first + pixel * step; }

  Corners<float*> corners(const Cells& cells, int lane) const {
    Corners<float*> found;
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      const Index pixel = cells.pixels[corner][lane];
      std::uintptr_t address =
          reinterpret_cast<std::uintptr_t>(first) + pixel * step * sizeof(float);
      asm("" : "+r"(address));  // With both choices at hand, the compiler picks without a branch.
      found[corner] = pixel < 0 ? spare : reinterpret_cast<float*>(address);
    }
    return found;
  }
};

// One lane's cell in a map with contiguous channels.
class Sample {
 public:
  Sample(const Cells& cells, int lane, const Pixels& map) : corners_(map.corners(cells, lane)) {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) weights_[corner] = cells.weights[corner][lane];
  }

  Vec read(Index channel, int count) const {
    const auto term = [&](int i) {
      return weights_[i] * load_channels(corners_[i] + channel, count);
    };
    return term(0) + term(1) + term(2) + term(3);
  }

  // Adds the gradient of these channels to the corners, each by its weight.
  void spread(Index channel, Vec grad, int count) const {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      float* to = corners_[corner] + channel;
      store_channels(to, load_channels(to, count) + weights_[corner] * grad, count);
    }
  }

  void add_products(Index channel, Vec grad, int count, Corners<Vec>& products) const {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      products[corner] += grad * load_channels(corners_[corner] + channel, count);
    }
  }

 private:
  Corners<float*> corners_;
  Corners<float> weights_;
};

// Collects each sample's products, whose lanes are channels, and adds them up all at once.
class Dots {
 public:
  // Does one lane's backward pass. `grad_map` is absent if its `first` is null.
  void differentiate(const Cells& cells, int lane, const float* grad, Index channels,
                     const Pixels& map, const Pixels& grad_map) {
    Corners<Vec> products{};
    const Sample sample(cells, lane, map);
    for_each_channels(channels, [&](Index c, int count) {
      sample.add_products(c, load_channels(grad + c, count), count, products);
    });
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) products_[corner][lane] = products[corner];
    if (!grad_map.first) return;
    const Sample target(cells, lane, grad_map);
    for_each_channels(channels, [&](Index c, int count) {
      target.spread(c, load_channels(grad + c, count), count);
    });
  }

  // For Cells::gradient, once the first `count` lanes are done.
  Corners<Vec> sums(int count) {
    Corners<Vec> sums;
    for (int corner = 0; corner < 4; ++corner) {
      for (int lane = count; lane < kLanes; ++lane) products_[corner][lane] = Vec{};
      sums[corner] = sum_each(products_[corner]);
    }
    return sums;
  }

 private:
  Vec products_[4][kLanes];
};

}  // namespace uavkernels::UAVKERNELS_ISA
