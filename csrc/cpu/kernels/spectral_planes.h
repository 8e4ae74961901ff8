// fft_channel_attention on one channel at a time, for maps with too few channels to fill the lanes.
// The lanes hold neighbouring columns, so only columns are transformed, and the plane is transposed
// in between. The steps are those of spectral_attention.cpp, with complex transforms throughout.
#pragma once

#include "fft2.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

// One channel of one image of a map with any strides.
class Channel {
 public:
  Channel(const View& map, Index image, Index channel)
      : data_(map ? map.at(image, channel) : nullptr),
        height_(map.size[2]),
        width_(map.size[3]),
        row_step_(map.stride[2]),
        step_(map.stride[3]) {}

  // Up to kLanes pixels from (y, x) on, with zeros beyond the map.
  Vec read(Index y, Index x) const {
    if (y >= height_) return Vec{};
    const int count = lanes_from(x, width_);
    return kLaneNumbers < count ? load_spaced(at(y, x), step_, count) : Vec{};
  }

  void write(Index y, Index x, Vec values) const {
    if (y < height_) store_spaced(at(y, x), step_, values, lanes_from(x, width_));
  }

  // The square at (y, x), one column in each vector.
  void read_columns(Index y, Index x, Vec (&square)[kLanes]) const {
    for (int i = 0; i < kLanes; ++i) square[i] = read(y + i, x);
    transpose(square);
  }

  void write_columns(Index y, Index x, Vec (&square)[kLanes]) const {
    transpose(square);
    for (int i = 0; i < kLanes; ++i) write(y + i, x, square[i]);
  }

 private:
  float* data_;
  Index height_, width_, row_step_, step_;

  float* at(Index y, Index x) const { return data_ + y * row_step_ + x * step_; }
};

// A complex matrix whose rows are padded to whole vectors.
class Sheet {
 public:
  Sheet(Index rows, Index columns, const Fft& down)
      : rows_(rows),
        columns_(columns),
        pitch_(ceil_div(columns, kLanes) | 1),  // Odd, to spread a column over the cache's sets.
        down_(down),
        values_(scratch<Complex>(rows * pitch_)),
        work_(scratch<Complex>(down.work_size())) {}

  Complex& at(Index row, Index column) const { return values_[row * pitch_ + column / kLanes]; }

  // Leaves the transpose of the 2-D transform in `to`, and nothing of use here.
  void transform_into(const Sheet& to) const {
    transform_columns();
    for (Index row = 0; row < rows_; row += kLanes) {
      for (Index column = 0; column < columns_; column += kLanes) {
        transpose_square(row, column, &Complex::re, to);
        transpose_square(row, column, &Complex::im, to);
      }
    }
    to.transform_columns();
  }

 private:
  Index rows_, columns_, pitch_;
  const Fft& down_;
  std::unique_ptr<Complex[]> values_, work_;

  void transform_columns() const {
    for (Index column = 0; column < columns_; column += kLanes) {
      down_(&at(0, column), pitch_, work_.get());
    }
  }

  void transpose_square(Index row, Index column, Vec Complex::* part, const Sheet& to) const {
    const Complex* in = &at(row, column);
    Complex* out = &to.at(column, row);
    const Index in_pitch = pitch_, out_pitch = to.pitch_;
    const int rows = lanes_from(row, rows_), columns = lanes_from(column, columns_);
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = i < rows ? in[i * in_pitch].*part : Vec{};
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < columns) out[i * out_pitch].*part = square[i];
    }
  }
};

class ChannelFilter {
 public:
  explicit ChannelFilter(const Fft2& fft)
      : fft_(fft),
        pixels_(fft.height, fft.width, fft.down),
        spectrum_(fft.width, fft.height, fft.across),
        bins_(fft.width, fft.height, fft.across) {}

  void forward(Channel x, Channel value, Channel weight, float alpha, float beta, Channel out) {
    filter(value, weight, bins_);
    for (Index y = 0; y < fft_.height; ++y) {
      for (Index i = 0; i < fft_.width; i += kLanes) {
        out.write(y, i, alpha * pixels_.at(y, i).modulus() + beta * x.read(y, i));
      }
    }
  }

  // Writes the weight's gradient and `row_sums`, and keeps the value's for `value_gradient`.
  void backward(Channel grad, Channel x, Channel value, Channel weight, float alpha,
                Channel grad_weight, Channel row_sums) {
    filter(value, weight, spectrum_);
    const float scale = alpha * fft_.inverse_scale();
    for (Index y = 0; y < fft_.height; ++y) {
      Vec by_modulus{}, by_x{};
      for (Index i = 0; i < fft_.width; i += kLanes) {
        Complex& pixel = pixels_.at(y, i);
        const Vec upstream = grad.read(y, i), modulus = pixel.modulus();
        by_modulus += upstream * modulus;
        by_x += upstream * x.read(y, i);
        pixel = pixel.conjugate() * (modulus == 0 ? Vec{} : scale * upstream / modulus);
      }
      row_sums.write(y, 0, Vec{sum(by_modulus), sum(by_x)});
    }
    pixels_.transform_into(bins_);
    for_each_square(weight, [&](Index y, Index i, int count, Vec(&square)[kLanes]) {
      for (int j = 0; j < count; ++j) {
        const Complex bin = spectrum_.at(i + j, y), bin_grad = bins_.at(i + j, y);
        bins_.at(i + j, y) = bin_grad.conjugate() * square[j];
        square[j] = bin.re * bin_grad.re + bin.im * bin_grad.im;
      }
      grad_weight.write_columns(y, i, square);
    });
    bins_.transform_into(pixels_);
  }

  Vec value_gradient(Index y, Index x) const { return pixels_.at(y, x).re; }

 private:
  const Fft2& fft_;
  Sheet pixels_, spectrum_, bins_;  // The last two are transposed.

  // Calls visit(y, x, columns, square) for each square of the weight, transposed.
  template <typename Visit>
  void for_each_square(Channel weight, const Visit& visit) const {
    for (Index y = 0; y < fft_.height; y += kLanes) {
      for (Index x = 0; x < fft_.width; x += kLanes) {
        Vec square[kLanes];
        weight.read_columns(y, x, square);
        visit(y, x, lanes_from(x, fft_.width), square);
      }
    }
  }

  // Leaves conj(ifft2(weight * fft2(value))) in `pixels_`. `spectrum` keeps fft2(value), unless it
  // is `bins_`.
  void filter(Channel value, Channel weight, const Sheet& spectrum) {
    for (Index y = 0; y < fft_.height; ++y) {
      for (Index x = 0; x < fft_.width; x += kLanes) pixels_.at(y, x) = {value.read(y, x), Vec{}};
    }
    pixels_.transform_into(spectrum);
    const float scale = fft_.inverse_scale();
    for_each_square(weight, [&](Index y, Index x, int count, Vec(&square)[kLanes]) {
      for (int j = 0; j < count; ++j) {
        bins_.at(x + j, y) = spectrum.at(x + j, y).conjugate() * (square[j] * scale);
      }
    });
    bins_.transform_into(pixels_);
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
