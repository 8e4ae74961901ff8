// One register of floats, on the compiler's vector extensions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "common/view.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace uavkernels::UAVKERNELS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int __attribute__((vector_size(kLanes * sizeof(int))));
using UnsignedVec = unsigned __attribute__((vector_size(kLanes * sizeof(unsigned))));

inline Vec splat(float value) { return value - Vec{}; }

template <int... Lane>
constexpr IntVec lane_numbers(std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...};
}
constexpr IntVec kLaneNumbers = lane_numbers(std::make_integer_sequence<int, kLanes>{});

inline Vec to_floats(IntVec value) { return __builtin_convertvector(value, Vec); }
inline IntVec truncate(Vec value) { return __builtin_convertvector(value, IntVec); }

// The same pointer. The compiler forgets where it points, and so loads anew what it would have
// kept, and spilled, from an earlier round of a loop.
template <typename T>
inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// How many lanes the block that starts at `first` fills.
inline int lanes_from(Index first, Index total) {
  return static_cast<int>(std::min<Index>(kLanes, total - first));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
inline __m256i first_lanes(int count) { return __m256i(kLaneNumbers < count); }
#endif

// Reads `count` floats and nothing past them; the other lanes are zero.
inline Vec load(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  Vec value{};
  if (count == kLanes) {
    std::memcpy(&value, from, sizeof value);
    return value;
  }
#if defined(__AVX2__)
  return _mm256_maskload_ps(from, first_lanes(count));
#else
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
#endif
}

inline void store(float* to, Vec value, int count) {
  if (count == kLanes) {
    std::memcpy(to, &value, sizeof value);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(__AVX2__)
  if (count == 4)
    return _mm_storeu_ps(to, _mm256_castps256_ps128(value));  // Masks are slow on AMD.
  _mm256_maskstore_ps(to, first_lanes(count), value);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

inline Vec sqrt(Vec value) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(value);
#elif defined(__aarch64__)
  return vsqrtq_f32(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
#endif
}

// a * b + c. Where the instruction set can, it rounds once, however the compiler optimises.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Added to a number, it rounds that and leaves its biased exponent in the low bits.
constexpr float kRounder = 12582912.0f + 127;

// 2^x for x <= 0. Results too small to matter beside 1 are zero, which keeps slow subnormal
// numbers out of the products that follow.
inline Vec exp2(Vec x) {
  const Vec shifted = x + kRounder, fraction = x - (shifted - kRounder);
  Vec series = splat(1.5353362e-4f);
  for (const float term :
       {1.3398874e-3f, 9.6184374e-3f, 5.5503325e-2f, 0.24022648f, 0.69314720f, 1.0f}) {
    series = series * fraction + term;
  }
  return x < -64 ? Vec{} : series * Vec(UnsignedVec(shifted) << 23);
}

constexpr float kLog2E = 1.4426950408889634f;

// The larger of the two, or `b` if either is not a number.
inline Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

inline Vec smaller(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// As in PyTorch, the result is not a number if either is not.
inline Vec maximum(Vec a, Vec b) { return a != a ? a : larger(a, b); }

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <typename Pick, int... Lane>
inline Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::lane(Lane)...});
#endif
}

template <typename Pick>
inline Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance>
struct Exchange {
  static constexpr int lane(int i) { return i ^ Distance; }
};

// Combines all the lanes of a Vec or IntVec into one number, pair by pair.
template <int Distance = kLanes / 2, typename Vector, typename Combine>
inline auto fold_lanes(Vector value, const Combine& combine) {
  value = combine(value, Vector(shuffle<Exchange<Distance>>(Vec(value), Vec(value))));
  if constexpr (Distance == 1) {
    return value[0];
  } else {
    return fold_lanes<Distance / 2>(value, combine);
  }
}

inline float sum(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return a + b; });
}

template <int Parity>
struct EveryOther {
  static constexpr int lane(int i) { return 2 * i + Parity; }
};

template <int... Lane>
inline Vec load_each(const float* from, Index step, std::integer_sequence<int, Lane...>) {
  return Vec{from[Lane * step]...};
}

// Reads `count` floats that lie `step` apart. The other lanes are zero, unless the step is.
inline Vec load_spaced(const float* from, Index step, int count) {
  if (step == 1) return load(from, count);
  if (step == 0) return splat(*from);
  if (count < kLanes) {
    Vec value{};
    for (int lane = 0; lane < count; ++lane) value[lane] = from[lane * step];
    return value;
  }
  if (step != 2) return load_each(from, step, std::make_integer_sequence<int, kLanes>{});
  // The second load starts one early, so that it reads nothing past the last float.
  struct Pick {
    static constexpr int lane(int i) { return 2 * i + (i >= kLanes / 2); }
  };
  return shuffle<Pick>(load(from, kLanes), load(from + kLanes - 1, kLanes));
}

inline void store_spaced(float* to, Index step, Vec value, int count) {
  if (step == 1) return store(to, value, count);
  for (int lane = 0; lane < count; ++lane) to[lane * step] = value[lane];
}

// Of every two neighbouring runs of Size lanes, the first (Half 0) or second of both a and b.
template <int Size, int Half>
struct PairRuns {
  static constexpr int lane(int i) { return (i & ~Size) + Half * Size + (i & Size ? kLanes : 0); }
};

// Within each run of four lanes, the first or second half of a and b, taking turns.
template <int Half>
struct Interleave {
  static constexpr int lane(int i) { return i / 4 * 4 + Half * 2 + i % 4 / 2 + i % 2 * kLanes; }
};

// Swaps ever smaller squares down to 4 x 4, and then transposes those. Each of these shuffles is
// one instruction on every instruction set, which a shuffle across the whole register is not.
template <int Size = kLanes / 2>
inline void transpose(Vec (&rows)[kLanes]) {
  if constexpr (Size >= 4) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & Size) continue;
      const Vec a = rows[i], b = rows[i + Size];
      rows[i] = shuffle<PairRuns<Size, 0>>(a, b);
      rows[i + Size] = shuffle<PairRuns<Size, 1>>(a, b);
    }
    transpose<Size / 2>(rows);
  } else {
#pragma GCC unroll 8
    for (int round = 0; round < kLanes / 2; ++round) {  // Two rounds for each square.
      Vec* square = rows + round / 2 * 4;
      const Vec a = square[0], b = square[1], c = square[2], d = square[3];
      square[0] = shuffle<Interleave<0>>(a, c);
      square[1] = shuffle<Interleave<1>>(a, c);
      square[2] = shuffle<Interleave<0>>(b, d);
      square[3] = shuffle<Interleave<1>>(b, d);
    }
  }
}

// Lane i of the result is the sum of the lanes of rows[i]. It overwrites the rows.
template <int Size = kLanes / 2>
inline Vec sum_each(Vec (&rows)[kLanes]) {
  if constexpr (Size >= 4) {
#pragma GCC unroll 8
    for (int i = 0; i < Size; ++i) {
      const Vec a = rows[i], b = rows[i + Size];
      rows[i] = shuffle<PairRuns<Size, 0>>(a, b) + shuffle<PairRuns<Size, 1>>(a, b);
    }
    return sum_each<Size / 2>(rows);
  } else {
    const auto fold = [](Vec a, Vec b) {
      return shuffle<Interleave<0>>(a, b) + shuffle<Interleave<1>>(a, b);
    };
    return fold(fold(rows[0], rows[2]), fold(rows[1], rows[3]));
  }
}

// Calls visit(first, count) for each vector of a row of floats. All but the last are full, and the
// compiler knows it.
template <typename Visit>
inline void for_each_vector(Index length, const Visit& visit) {
  Index first = 0;
  for (; first + kLanes <= length; first += kLanes) visit(first, kLanes);
  if (first < length) visit(first, static_cast<int>(length - first));
}

}  // namespace uavkernels::UAVKERNELS_ISA
