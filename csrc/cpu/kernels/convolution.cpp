// fused_conv2d: a dense convolution whose bias and activation are applied in registers.
#include "convolution.h"

#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

struct Convolution {
  View x, weight, bias, out;
  Index stride, padding;
  Activation activation;
  const float* zeros;  // A pixel of the padding.
};

// Output pixels [first, last), counted through the batch, for one panel of channels.
template <int Vectors>
__attribute__((flatten, noinline)) void convolve_pixels(const Convolution c, const Vec* weights,
                                                        Index channel, Index first, Index last) {
  const Index inputs = c.x.size[1], outputs = c.out.size[1];
  const Index height = c.out.size[2], width = c.out.size[3];
  Vec bias[Vectors];
  for (int j = 0; j < Vectors; ++j) bias[j] = bias_at(c.bias, channel + j * kLanes);
  Index image = first / width / height, y = first / width % height, x = first % width;
  for (Index start = first; start < last; start += kPixels) {
    const int count = static_cast<int>(std::min<Index>(kPixels, last - start));
    Index images[kPixels], tops[kPixels], lefts[kPixels];
    for (int i = 0; i < kPixels; ++i) {
      images[i] = image, tops[i] = y * c.stride - c.padding, lefts[i] = x * c.stride - c.padding;
      if (start + i + 1 >= last || ++x < width) continue;
      x = 0;
      if (++y == height) y = 0, ++image;
    }
    Vec sums[kPixels][Vectors] = {};
    const Vec* tap = weights;
    for (Index down = 0; down < c.weight.size[2]; ++down) {
      for (Index across = 0; across < c.weight.size[3]; ++across, tap += inputs * Vectors) {
        const float* pixels[kPixels];
#pragma GCC unroll 6
        for (int i = 0; i < kPixels; ++i) {
          const Index row = tops[i] + down, column = lefts[i] + across;
          const bool inside = row >= 0 && row < c.x.size[2] && column >= 0 && column < c.x.size[3];
          pixels[i] = inside ? c.x.at(images[i], 0, row, column) : c.zeros;
        }
        accumulate(sums, pixels, tap, inputs);
      }
    }
    Vec results[kPixels][Vectors];  // Indexed at run time, which would keep `sums` in memory.
#pragma GCC unroll 6
    for (int i = 0; i < kPixels; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) results[i][j] = sums[i][j] + bias[j];
    }
    for (int i = 0; i < count; ++i) {
      float* to = c.out.data + (start + i) * outputs + channel;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        store(to + j * kLanes, activate(results[i][j], c.activation),
              lanes_from(channel + j * kLanes, outputs));
      }
    }
  }
}

// Winograd's form takes a quarter of the products, but transforms every pixel and weight.
bool suits_winograd(const Convolution& c) {
  constexpr Index kLeastChannels = 24, kLeastPixels = 900;
  return c.weight.size[2] == 3 && c.weight.size[3] == 3 && c.stride == 1 && c.padding == 1 &&
         std::min(c.x.size[1], c.out.size[1]) >= kLeastChannels &&
         c.out.size[0] * c.out.size[2] * c.out.size[3] >= kLeastPixels;
}

}  // namespace

void fused_convolution(View x, View weight, View bias, Index stride, Index padding, int activation,
                       View out, int threads) {
  const std::vector<float> zeros(x.size[1]);
  const Convolution c{x, weight, bias, out, stride, padding, Activation(activation), zeros.data()};
  if (suits_winograd(c)) return convolve_by_winograd(x, weight, bias, c.activation, out, threads);

  const Index outputs = out.size[1], panels = ceil_div(outputs, kPanel);
  const Index depth = weight.size[1] * weight.size[2] * weight.size[3];
  const auto packed = scratch<Vec>(panels * depth * kPanelVectors);
  parallel_for(panels, threads, [&](Index first, Index last) {
    const auto column = scratch<Vec>(depth);
    for (Index panel = first; panel < last; ++panel) {
      const int vectors = vectors_in(panel, outputs);
      Vec* to = &packed[panel * depth * kPanelVectors];
      for (int j = 0; j < vectors; ++j) {
        read_weights(weight, panel * kPanel + j * kLanes, column.get());
        for (Index k = 0; k < depth; ++k) to[k * vectors + j] = column[k];
      }
    }
  });

  // A run of pixels stays in cache while every panel is applied to it.
  constexpr Index kRun = 16 * kPixels;
  const Index pixels = out.size[0] * out.size[2] * out.size[3];
  parallel_for(ceil_div(pixels, kPixels), threads, [&](Index first, Index last) {
    const Index end = std::min(pixels, last * kPixels);
    for (Index start = first * kPixels; start < end; start += kRun) {
      for (Index panel = 0; panel < panels; ++panel) {
        with_vectors(vectors_in(panel, outputs), [&](auto vectors) {
          convolve_pixels<decltype(vectors)::value>(c, &packed[panel * depth * kPanelVectors],
                                                    panel * kPanel, start,
                                                    std::min(end, start + kRun));
        });
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
