// A forward FFT of any length, on one signal per lane.
#pragma once

#include <complex>
#include <memory>
#include <vector>

#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

using Phase = std::complex<float>;

struct Complex {
  Vec re, im;

  Complex operator+(Complex other) const { return {re + other.re, im + other.im}; }
  Complex operator-(Complex other) const { return {re - other.re, im - other.im}; }
  Complex operator*(Vec scale) const { return {re * scale, im * scale}; }
  Complex operator*(float scale) const { return {re * scale, im * scale}; }
  Complex operator*(Phase phase) const {
    return {re * phase.real() - im * phase.imag(), re * phase.imag() + im * phase.real()};
  }
  Complex conjugate() const { return {re, -im}; }
  Complex times_minus_i() const { return {im, -re}; }
  // Squares that overflow or vanish are avoided by a power of two, which rounds nothing.
  Vec modulus() const {
    const Vec square = re * re + im * im, up = splat(0x1p70f), down = splat(0x1p-70f);
    const auto huge = square > 1e36f, tiny = square < 1e-36f;
    const Vec shrink = huge   ? down
                       : tiny ? up
                              : splat(1),
              grow = huge   ? up
                     : tiny ? down
                            : splat(1);
    const Complex scaled = *this * shrink;
    return sqrt(scaled.re * scaled.re + scaled.im * scaled.im) * grow;
  }
};

// Stockham passes when the length has no prime factor over 13, else Bluestein's convolution.
class Fft {
 public:
  explicit Fft(Index length);

  // How many Complex values `work` must hold.
  Index work_size() const { return padded_ ? 3 * padded_->length_ : 2 * length_; }

  // Transforms line[0], line[stride], ... in place.
  void operator()(Complex* line, Index stride, Complex* work) const;

 private:
  Index length_;
  std::vector<int> radices_;
  std::vector<Phase> roots_;
  std::unique_ptr<Fft> padded_;
  std::vector<Phase> chirp_, chirp_spectrum_;

  void prepare_bluestein();
  void run_bluestein(Complex* line, Index stride, Complex* work) const;
};

// Two real rows at the cost of one complex one. Their bins are 0 to length / 2, `stride` apart.
class RealFft {
 public:
  explicit RealFft(Index length);

  Vec* row(int i) { return &rows_[i * length_]; }

  // From the rows to twice their DFTs. If `second` is `first`, it gets the first row's.
  void forward(Complex* first, Complex* second, Index stride);
  // From DFTs to `length` times their rows.
  void backward(const Complex* first, const Complex* second, Index stride);

 private:
  Index length_;
  Fft fft_;
  std::vector<Vec> rows_;
  std::vector<Complex> line_, work_;
};

}  // namespace uavkernels::UAVKERNELS_ISA
