// Muon's orthogonalisation. Each matrix takes all its steps while it is in cache.
#include "cpu/kernels.h"
#include "parallel.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// A matrix whose rows are padded with zeros to whole vectors.
struct Padded {
  Index rows, columns, pitch;
  std::unique_ptr<Vec[]> data;

  Padded(Index rows, Index columns)
      : rows(rows),
        columns(columns),
        pitch(ceil_div(columns, kLanes)),
        data(scratch<Vec>(rows * pitch)) {}

  Matrix<Vec> vectors() const { return {data.get(), pitch, 1}; }
  Matrix<float> floats() const { return {reinterpret_cast<float*>(data.get()), pitch * kLanes, 1}; }

  void set_to_product(Matrix<float> a, const Padded& b) {
    multiply<false>(a, b.vectors(), vectors(), rows, b.rows, pitch);
  }
  void scale(float factor) {
    for (Index i = 0; i < rows * pitch; ++i) data[i] *= factor;
  }
};

void copy(Matrix<float> from, Matrix<float> to, Index rows, Index columns) {
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) to(i, j) = from(i, j);
  }
}

// Of a matrix with no more columns than rows. A step multiplies it by a polynomial of its Gram
// matrix, so the steps need only that small square.
void orthogonalise(Matrix<float> matrix, Index rows, Index side, const Polynomial& terms, int steps,
                   float least_square) {
  Padded x(rows, side), result(rows, side);
  Padded gram(side, side), polynomial(side, side), factor(side, side), spare(side, side);
  for (Index i = 0; i < rows; ++i) x.vectors()(i, x.pitch - 1) = Vec{};
  copy(matrix, x.floats(), rows, side);
  gram.set_to_product(x.floats().transposed(), x);
  float squared_norm = least_square;
  for (Index i = 0; i < side; ++i) squared_norm += gram.floats()(i, i);
  gram.scale(1 / squared_norm);

  for (int step = 0; step < steps; ++step) {
    polynomial.set_to_product(gram.floats(), gram);
    for (Index i = 0; i < side * gram.pitch; ++i) {
      polynomial.data[i] = terms[1] * gram.data[i] + terms[2] * polynomial.data[i];
    }
    for (Index i = 0; i < side; ++i) polynomial.floats()(i, i) += terms[0];
    if (step == 0) {
      std::copy_n(polynomial.data.get(), side * gram.pitch, factor.data.get());
    } else {
      spare.set_to_product(factor.floats(), polynomial);
      std::swap(factor, spare);
    }
    if (step < steps - 1) {
      spare.set_to_product(gram.floats(), polynomial);
      gram.set_to_product(polynomial.floats().transposed(), spare);
    }
  }
  factor.scale(1 / std::sqrt(squared_norm));
  result.set_to_product(x.floats(), factor);
  copy(result.floats(), matrix, rows, side);
}

}  // namespace

void newton_schulz(const Views& stacks, Polynomial terms, int steps, float least_square,
                   int threads) {
  // The threads take the matrices by turns, which gives each a like share of the large ones.
  parallel_for(threads, threads, [&](Index first, Index last) {
    Index turn = 0;
    for (const View& stack : stacks) {
      const Index rows = stack.size[2], columns = stack.size[3];
      for (Index i = 0; i < stack.size[1]; ++i, turn = (turn + 1) % threads) {
        if (turn < first || turn >= last) continue;
        const Matrix<float> matrix{stack.at(0, i), stack.stride[2], stack.stride[3]};
        orthogonalise(rows < columns ? matrix.transposed() : matrix, std::max(rows, columns),
                      std::min(rows, columns), terms, steps, least_square);
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
