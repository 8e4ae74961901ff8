// fft_channel_attention with a weight that varies over frequencies.
// Only forward transforms run: ifft2(z) = conj(fft2(conj(z))) / (H W).
#include "channel_block.h"
#include "cpu/kernels.h"
#include "fft.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

struct Fft2 {
  Index height, width;
  Fft down, across;

  explicit Fft2(const View& x) : height(x.size[2]), width(x.size[3]), down(height), across(width) {}
  float inverse_scale() const { return 1.0f / static_cast<float>(height * width); }
};

// A complex map of one channel block.
class Plane {
 public:
  explicit Plane(const Fft2& fft)
      : fft_(fft),
        pitch_(fft.width | 1),  // An odd pitch spreads a column over the cache's sets.
        values_(scratch<Complex>(fft.height * pitch_)),
        work_(scratch<Complex>(std::max(fft.down.work_size(), fft.across.work_size()))) {}

  Complex* row(Index y) const { return &values_[y * pitch_]; }

  // Becomes the transform of the rows that fill(y, row) writes; each is used while it is hot.
  template <typename Fill>
  void transform(const Fill& fill) {
    for (Index y = 0; y < fft_.height; ++y) {
      fill(y, row(y));
      fft_.across(row(y), 1, work_.get());
    }
    for (Index x = 0; x < fft_.width; ++x) fft_.down(row(0) + x, pitch_, work_.get());
  }

 private:
  const Fft2& fft_;
  Index pitch_;
  std::unique_ptr<Complex[]> values_, work_;
};

// Leaves fft2(value) in `spectrum` and conj(ifft2(weight * spectrum)) in `filtered`, which may be
// the same plane.
void filter(const Fft2& fft, ChannelBlock block, const View& value, const View& weight,
            Plane& spectrum, Plane& filtered, Vec* buffer) {
  spectrum.transform([&](Index y, Complex* row) {
    block.read_row(value, y, buffer);
    for (Index x = 0; x < fft.width; ++x) row[x] = {buffer[x], Vec{}};
  });
  const float scale = fft.inverse_scale();
  filtered.transform([&](Index y, Complex* row) {
    block.read_row(weight, y, buffer);
    const Complex* bins = spectrum.row(y);
    for (Index x = 0; x < fft.width; ++x) row[x] = bins[x].conjugate() * (buffer[x] * scale);
  });
}

}  // namespace

void spectral_attention_forward(View x, View value, View weight, View alpha, View beta, View out,
                                int threads) {
  const Fft2 fft(x);
  const Index blocks = count_blocks(x);
  parallel_for(x.size[0] * blocks, threads, [&](Index first, Index last) {
    Plane plane(fft);
    const auto buffer = scratch<Vec>(fft.width);
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block{task / blocks, task % blocks * kLanes};
      const Vec a = block.read_scalars(alpha), b = block.read_scalars(beta);
      filter(fft, block, value ? value : x, weight, plane, plane, buffer.get());
      for (Index y = 0; y < fft.height; ++y) {
        block.read_row(x, y, buffer.get());
        const Complex* row = plane.row(y);
        for (Index i = 0; i < fft.width; ++i) buffer[i] = a * row[i].modulus() + b * buffer[i];
        block.write_row(out, y, buffer.get());
      }
    }
  });
}

// Repeats the forward transforms, which is cheaper than keeping two complex maps for each call.
void spectral_attention_backward(View grad, View x, View value, View weight, View alpha, View beta,
                                 View grad_x, View grad_value, View grad_weight, View row_sums,
                                 int threads) {
  const Fft2 fft(x);
  const Index blocks = count_blocks(x), width = fft.width;
  parallel_for(x.size[0] * blocks, threads, [&](Index first, Index last) {
    Plane spectrum(fft), plane(fft);
    const auto buffers = scratch<Vec>(2 * width);
    Vec *buffer = buffers.get(), *upstream = buffer + width;
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block{task / blocks, task % blocks * kLanes};
      const Vec a = block.read_scalars(alpha) * fft.inverse_scale(), b = block.read_scalars(beta);
      filter(fft, block, value ? value : x, weight, spectrum, plane, buffer);

      // Through the modulus and the inverse transform, to the gradient of weight * spectrum.
      plane.transform([&](Index y, Complex* row) {
        block.read_row(grad, y, upstream);
        block.read_row(x, y, buffer);
        Vec sums[3] = {};
        for (Index i = 0; i < width; ++i) {
          const Vec modulus = row[i].modulus();
          sums[0] += upstream[i] * modulus;
          sums[1] += upstream[i] * buffer[i];
          row[i] = row[i].conjugate() * (modulus == 0 ? Vec{} : a * upstream[i] / modulus);
        }
        block.write_row(row_sums, y, sums);
      });

      // Through the weight and the forward transform, to the gradient of the value.
      plane.transform([&](Index y, Complex* row) {
        block.read_row(weight, y, buffer);
        const Complex* bins = spectrum.row(y);
        for (Index i = 0; i < width; ++i) {
          const Complex bin_grad = row[i];
          row[i] = bin_grad.conjugate() * buffer[i];
          buffer[i] = bins[i].re * bin_grad.re + bins[i].im * bin_grad.im;
        }
        block.write_row(grad_weight, y, buffer);
      });

      for (Index y = 0; y < fft.height; ++y) {
        block.read_row(grad, y, upstream);
        const Complex* row = plane.row(y);
        for (Index i = 0; i < width; ++i) {
          buffer[i] = row[i].re;
          upstream[i] = b * upstream[i] + (value ? Vec{} : row[i].re);
        }
        block.write_row(grad_x, y, upstream);
        if (value) block.write_row(grad_value, y, buffer);
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
