// fft_channel_attention with a weight that varies over frequencies.
// Only forward transforms run: ifft2(z) = conj(fft2(conj(z))) / (H W).
#include "channel_block.h"
#include "cpu/kernels.h"
#include "fft2.h"
#include "parallel.h"
#include "prefetch.h"
#include "spectral_planes.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// A ChannelBlock that also prefetches from maps with contiguous rows. A transform runs between one
// row and the next, and the processor loses track of so many channels meanwhile.
struct Block : ChannelBlock {
  void read_row(const View& map, Index y, Vec* row) const {
    prefetch(map, y + rows_ahead);
    ChannelBlock::read_row(map, y, row);
  }
  void write_row(const View& map, Index y, const Vec* row) const {
    prefetch(map, y + rows_ahead);
    ChannelBlock::write_row(map, y, row);
  }

 private:
  __attribute__((always_inline)) void prefetch(const View& map, Index y) const {
    if (map.stride[3] != 1) return;
    prefetch_rows(map.at(image, channel, y), map.stride[1], lanes_from(channel, map.size[1]),
                  map.size[3]);
  }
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

// Columns 0 to W / 2 of a real map's transform. The others mirror them.
class HalfPlane {
 public:
  explicit HalfPlane(const Fft2& fft)
      : fft_(fft),
        across_(fft.width),
        bins_(fft.width / 2 + 1),
        pitch_(bins_ | 1),
        values_(scratch<Complex>(fft.height * pitch_)),
        work_(scratch<Complex>(fft.down.work_size())) {}

  // Becomes twice the transform of a block of the map.
  void transform(const View& map, Block block) {
    for (Index y = 0; y < fft_.height; y += 2) {
      const Index next = std::min(y + 1, fft_.height - 1);
      block.read_row(map, y, across_.row(0));
      block.read_row(map, next, across_.row(1));
      across_.forward(row(y), row(next), 1);
    }
    transform_columns();
  }

  // Calls visit(x, bin) along a whole row.
  template <typename Visit>
  void for_each_bin(Index y, const Visit& visit) const {
    const Complex *own = row(y), *mirrored = row(mirror(y));
    for (Index x = 0; x < bins_; ++x) visit(x, own[x]);
    for (Index x = bins_; x < fft_.width; ++x) visit(x, mirrored[fft_.width - x].conjugate());
  }

  // Calls use(y, row) with twice the real part of the plane's transform.
  template <typename Use>
  void transform_to_real(const Plane& plane, const Use& use) {
    for (Index y = 0; y < fft_.height; ++y) {
      const Complex *own = plane.row(y), *mirrored = plane.row(mirror(y));
      for (Index x = 0; x < bins_; ++x) {
        row(y)[x] = own[x] + mirrored[x ? fft_.width - x : 0].conjugate();
      }
    }
    transform_columns();
    for (Index y = 0; y < fft_.height; y += 2) {
      const Index next = std::min(y + 1, fft_.height - 1);
      for (Index i = y; i <= next; ++i) {
        for (Index x = 0; x < bins_; ++x) row(i)[x] = row(i)[x].conjugate();
      }
      across_.backward(row(y), row(next), 1);
      for (Index i = y; i <= next; ++i) use(i, across_.row(i - y));
    }
  }

 private:
  const Fft2& fft_;
  RealFft across_;
  Index bins_, pitch_;
  std::unique_ptr<Complex[]> values_, work_;

  Complex* row(Index y) const { return &values_[y * pitch_]; }
  Index mirror(Index y) const { return y ? fft_.height - y : 0; }
  void transform_columns() {
    for (Index x = 0; x < bins_; ++x) fft_.down(row(0) + x, pitch_, work_.get());
  }
};

// Leaves twice fft2(value) in `spectrum`, and conj(ifft2(weight * fft2(value))) in `filtered`.
void filter(const Fft2& fft, Block block, const View& value, const View& weight,
            HalfPlane& spectrum, Plane& filtered, Vec* buffer) {
  spectrum.transform(value, block);
  const float scale = fft.inverse_scale() / 2;
  filtered.transform([&](Index y, Complex* row) {
    block.read_row(weight, y, buffer);
    spectrum.for_each_bin(
        y, [&](Index x, Complex bin) { row[x] = bin.conjugate() * (buffer[x] * scale); });
  });
}

// Whether channels taken one at a time, and padded to whole squares, fill the lanes better.
bool has_few_channels(const View& x) {
  const Index squares = ceil_div(x.size[2], kLanes) * ceil_div(x.size[3], kLanes);
  return 5 * x.size[1] * squares * kLanes <= 4 * x.size[2] * x.size[3];
}

// Calls visit(filter, image, channel) for every channel.
template <typename Visit>
void for_each_channel(const Fft2& fft, const View& x, int threads, const Visit& visit) {
  parallel_for(x.size[0] * x.size[1], threads, [&](Index first, Index last) {
    ChannelFilter filter(fft);
    for (Index task = first; task < last; ++task) visit(filter, task / x.size[1], task % x.size[1]);
  });
}

void forward_by_channel(View x, View value, View weight, View alpha, View beta, View out,
                        int threads) {
  for_each_channel(Fft2(x), x, threads, [&](ChannelFilter& filter, Index image, Index c) {
    const auto of = [&](const View& map) { return Channel(map, image, c); };
    filter.forward(of(x), of(value ? value : x), of(weight), *alpha.at(0, c), *beta.at(0, c),
                   of(out));
  });
}

void backward_by_channel(View grad, View x, View value, View weight, View alpha, View beta,
                         View grad_x, View grad_value, View grad_weight, View row_sums,
                         int threads) {
  for_each_channel(Fft2(x), x, threads, [&](ChannelFilter& filter, Index image, Index c) {
    const auto of = [&](const View& map) { return Channel(map, image, c); };
    filter.backward(of(grad), of(x), of(value ? value : x), of(weight), *alpha.at(0, c),
                    of(grad_weight), of(row_sums));
    const Channel upstream = of(grad), to_x = of(grad_x), to_value = of(grad_value);
    const float b = *beta.at(0, c);
    for (Index y = 0; y < x.size[2]; ++y) {
      for (Index i = 0; i < x.size[3]; i += kLanes) {
        const Vec filtered = filter.value_gradient(y, i);
        to_x.write(y, i, b * upstream.read(y, i) + (value ? Vec{} : filtered));
        if (value) to_value.write(y, i, filtered);
      }
    }
  });
}

}  // namespace

void spectral_attention_forward(View x, View value, View weight, View alpha, View beta, View out,
                                int threads) {
  if (has_few_channels(x)) return forward_by_channel(x, value, weight, alpha, beta, out, threads);
  const Fft2 fft(x);
  const Index blocks = count_blocks(x);
  parallel_for(x.size[0] * blocks, threads, [&](Index first, Index last) {
    HalfPlane spectrum(fft);
    Plane plane(fft);
    const auto buffer = scratch<Vec>(fft.width);
    for (Index task = first; task < last; ++task) {
      const Block block{{task / blocks, task % blocks * kLanes}};
      const Vec a = block.read_scalars(alpha), b = block.read_scalars(beta);
      filter(fft, block, value ? value : x, weight, spectrum, plane, buffer.get());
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
  if (has_few_channels(x)) {
    return backward_by_channel(grad, x, value, weight, alpha, beta, grad_x, grad_value, grad_weight,
                               row_sums, threads);
  }
  const Fft2 fft(x);
  const Index blocks = count_blocks(x), width = fft.width;
  parallel_for(x.size[0] * blocks, threads, [&](Index first, Index last) {
    HalfPlane spectrum(fft);
    Plane plane(fft);
    const auto buffers = scratch<Vec>(2 * width);
    Vec *buffer = buffers.get(), *upstream = buffer + width;
    for (Index task = first; task < last; ++task) {
      const Block block{{task / blocks, task % blocks * kLanes}};
      const Vec a = block.read_scalars(alpha) * fft.inverse_scale() / 2,
                b = block.read_scalars(beta);
      filter(fft, block, value ? value : x, weight, spectrum, plane, buffer);

      // Through the modulus and the inverse transform, to half the gradient of weight * spectrum.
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
      for (Index y = 0; y < fft.height; ++y) {
        Complex* row = plane.row(y);
        block.read_row(weight, y, buffer);
        spectrum.for_each_bin(y, [&](Index i, Complex bin) {
          const Complex bin_grad = row[i];
          row[i] = bin_grad.conjugate() * buffer[i];
          buffer[i] = bin.re * bin_grad.re + bin.im * bin_grad.im;
        });
        block.write_row(grad_weight, y, buffer);
      }
      spectrum.transform_to_real(plane, [&](Index y, const Vec* row) {
        block.read_row(grad, y, upstream);
        for (Index i = 0; i < width; ++i) upstream[i] = b * upstream[i] + (value ? Vec{} : row[i]);
        block.write_row(grad_x, y, upstream);
        if (value) block.write_row(grad_value, y, row);
      });
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
