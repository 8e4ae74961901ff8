// A matrix product for blocks that stay in cache: scalars with any strides, times vectors.
#pragma once

#include "runs.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

constexpr int kProductColumns = kRegisters == 32 ? 4 : 2;
// Short sums round less, and keep their part of the right factor in the first-level cache.
// The narrowest vectors may have no FMA, and then round twice for each term.
constexpr Index kDepth = kLanes == 4 ? 32 : 64;

template <typename T>
struct Matrix {
  T* data;
  Index row_stride, column_stride;

  T& operator()(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix from(Index row, Index column) const {
    return {&(*this)(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <int Rows, int Columns>
inline void multiply_tile(Matrix<float> a, Matrix<Vec> b, Matrix<Vec> out, Index depth, bool add) {
  Vec sums[Rows][Columns] = {};
  for (Index k = 0; k < depth; ++k) {
    Vec right[Columns];
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) right[j] = b(k, j);
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) {
      const float left = a(i, k);
#pragma GCC unroll 4
      for (int j = 0; j < Columns; ++j) sums[i][j] += left * right[j];
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) out(i, j) = add ? out(i, j) + sums[i][j] : sums[i][j];
  }
}

// out (rows, columns) = or += a (rows, depth) times b (depth, columns)
template <bool Add>
__attribute__((flatten, noinline)) void multiply(Matrix<float> a, Matrix<Vec> b, Matrix<Vec> out,
                                                 Index rows, Index depth, Index columns) {
  for (Index k = 0; k < depth; k += kDepth) {
    for_each_run<kProductColumns, true>(0, columns, [&](auto width, Index j) {
      constexpr int kColumns = decltype(width)::value;
      for_each_run<kColumns == 1 ? 8 : 6, false>(0, rows, [&](auto height, Index i) {
        multiply_tile<decltype(height)::value, kColumns>(a.from(i, k), b.from(k, j), out.from(i, j),
                                                         std::min(kDepth, depth - k), Add || k > 0);
      });
    });
  }
}

// Rounds exactly as `multiply` does, so that equal products cancel.
inline Vec dot(const Vec* a, const Vec* b, Index count) {
  Vec total{};
  for (Index first = 0; first < count; first += kDepth) {
    Vec sum{};
    for (Index k = first; k < std::min(count, first + kDepth); ++k) sum += a[k] * b[k];
    total += sum;
  }
  return total;
}

}  // namespace uavkernels::UAVKERNELS_ISA
