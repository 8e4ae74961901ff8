// A dense convolution whose bias and activation are applied on the way to memory.
#include "convolution.h"

#include "parallel.h"
#include "steps.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Output pixels [first, last), counted through the batch, for one panel of channels.
template <int Vectors, bool Fetch>
__attribute__((flatten, noinline)) void convolve_pixels(const Convolution& c, const Vec* weights,
                                                        const float* zeros, Index channel,
                                                        Index first, Index last) {
  constexpr int kTile = Vectors == 1 ? 8 : kPixels;  // Fewer sums would wait for each other.
  const View& map = c.x;
  const Index inputs = map.size[1], step = c.stride[1] * map.stride[3];
  const auto [height, width] = c.out_size;
  const auto [rows, columns] = c.kernel;
  // Where pixels lie end to end, a row of taps is one run of terms.
  const Index joined = map.stride[3] == inputs ? columns : 1, run = joined * inputs;
  const Index tile_bytes = kTile * step * sizeof(float), ahead_per_term = ceil_div(tile_bytes, run);
  const Index ahead = std::max<Index>(tile_bytes, 1024);
  Index image = first / width / height, y = first / width % height, x = first % width;
  for (Index start = first; start < last; start += kTile) {
    const Index count = std::min<Index>(kTile, last - start);
    const Index top = y * c.stride[0] - c.padding[0], left = x * c.stride[1] - c.padding[1];
    Vec sums[kTile][Vectors] = {};
    const float* pixels[kTile];
    const Vec* tap = weights;
    if (x + kTile <= width && top >= 0 && top + rows <= map.size[2] && left >= 0 &&
        left + (kTile - 1) * c.stride[1] + columns <= map.size[3]) {
      // The tile lies in one row, and sees no padding.
      const float* corner = map.at(image, 0, top, left);
#pragma GCC unroll 8
      for (int i = 0; i < kTile; ++i) pixels[i] = opaque(corner + i * step);
      for (Index down = 0; down < rows; ++down) {
        for (Index across = 0; across < columns; across += joined, tap += run * Vectors) {
          const Index offset = down * map.stride[2] + across * map.stride[3];
          const auto next_tile = reinterpret_cast<std::uintptr_t>(corner + offset) + ahead;
          accumulate<Fetch>(sums, pixels, tap, offset, offset + run, {next_tile, ahead_per_term});
        }
      }
      if ((x += kTile) == width) x = 0, ++y;
      if (y == height) y = 0, ++image;
    } else {
      Index corners[kTile], tops[kTile], lefts[kTile];
      for (int i = 0; i < kTile; ++i) {
        tops[i] = y * c.stride[0] - c.padding[0], lefts[i] = x * c.stride[1] - c.padding[1];
        corners[i] = image * map.stride[0] + tops[i] * map.stride[2] + lefts[i] * map.stride[3];
        if (start + i + 1 >= last || ++x < width) continue;
        x = 0;
        if (++y == height) y = 0, ++image;
      }
      for (Index down = 0; down < rows; ++down) {
        for (Index across = 0; across < columns; ++across, tap += inputs * Vectors) {
          const Index offset = down * map.stride[2] + across * map.stride[3];
#pragma GCC unroll 8
          for (int i = 0; i < kTile; ++i) {
            // As unsigned numbers, places before the map lie far beyond it.
            const bool inside = (std::size_t(tops[i] + down) < std::size_t(map.size[2])) &
                                (std::size_t(lefts[i] + across) < std::size_t(map.size[3]));
            pixels[i] = inside ? map.data + (corners[i] + offset) : zeros;
          }
          accumulate<false>(sums, pixels, tap, 0, inputs);
        }
      }
    }
    const Vec* biases = c.biases + channel / kLanes;
#pragma GCC unroll 8
    for (int i = 0; i < kTile; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += biases[j];
    }
    c.epilogue.write_tile(sums, start, count, channel);
  }
}

// Winograd's form takes a quarter of the products, but here transforms every weight on each call.
bool suits_winograd(const View& weight, Index stride, Index padding, Index pixels) {
  constexpr Index kLeastChannels = 24, kLeastPixels = 900;
  return weight.size[2] == 3 && weight.size[3] == 3 && stride == 1 && padding == 1 &&
         std::min(weight.size[0], weight.size[1]) >= kLeastChannels && pixels >= kLeastPixels;
}

// A 1x1 convolution of evenly spaced pixels is that of one long row.
Convolution with_rows_joined(Convolution c) {
  const auto [batch, inputs, height, width] = c.x.size;
  const Index step = c.x.stride[3];
  if (c.kernel == Pair{1, 1} && c.stride == Pair{1, 1} && c.padding == Pair{0, 0} &&
      c.out_size == Pair{height, width} && c.x.stride[2] == width * step &&
      (batch == 1 || c.x.stride[0] == height * width * step)) {
    c.x.size = {1, inputs, 1, batch * height * width};
    c.out_size = {1, batch * height * width};
  }
  return c;
}

}  // namespace

void convolve_by_panels(const Convolution& given, int threads) {
  const Convolution c = with_rows_joined(given);
  const std::vector<float> zeros(c.x.size[1]);  // A pixel of the padding.
  const Index outputs = c.epilogue.channels(), panels = ceil_div(outputs, kPanel);
  const Index depth = c.x.size[1] * c.kernel[0] * c.kernel[1];
  const Index pixels = c.x.size[0] * c.out_size[0] * c.out_size[1];
  // A run of pixels stays in cache while every panel is applied to it.
  const Index run = depth > 512 ? 8 * kPixels : 16 * kPixels;
  const bool fetch = c.x.size[1] >= 32;  // The processor itself sees thinner pixels coming.
  parallel_for(ceil_div(pixels, kPixels), threads, [&](Index first, Index last) {
    const Index end = std::min(pixels, last * kPixels);
    for (Index start = first * kPixels; start < end; start += run) {
      for (Index panel = 0; panel < panels; ++panel) {
        with_vectors(vectors_in(panel, outputs), [&](auto vectors) {
          constexpr int kVectors = decltype(vectors)::value;
          const auto convolve = fetch ? convolve_pixels<kVectors, true> : convolve_pixels<kVectors, false>;
          convolve(c, &c.weights[panel * depth * kPanelVectors], zeros.data(), panel * kPanel, start, std::min(end, start + run));
        });
      }
    }
  });
}

// The biases come first, then one panel of weights after another.
Index pack_convolution(View weight, View bias, bool winograd, View to, int threads) {
  const Index outputs = weight.size[0], panels = ceil_div(outputs, kPanel);
  const Index depth = weight.size[1] * weight.size[2] * weight.size[3];
  const Index panel_size = winograd ? winograd_panel_size(weight.size[1]) : depth * kPanelVectors;
  const Index floats = panels * (kPanelVectors + panel_size) * kLanes;
  if (!to) return floats;

  Vec* biases = reinterpret_cast<Vec*>(to.data);
  for (Index channel = 0; channel < outputs; channel += kLanes) {
    biases[channel / kLanes] = bias ? ChannelBlock{0, channel}.read_scalars(bias) : Vec{};
  }
  Vec* weights = biases + panels * kPanelVectors;
  if (winograd) {
    pack_for_winograd(weight, weights, threads);
    return floats;
  }
  parallel_for(panels, threads, [&](Index first, Index last) {
    const auto column = scratch<Vec>(depth);
    for (Index panel = first; panel < last; ++panel) {
      const int vectors = vectors_in(panel, outputs);
      for (int j = 0; j < vectors; ++j) {
        read_weights(weight, panel * kPanel + j * kLanes, column.get());
        for (Index k = 0; k < depth; ++k) weights[panel * panel_size + k * vectors + j] = column[k];
      }
    }
  });
  return floats;
}

void fused_convolution(View x, View weight, View bias, Index stride, Index padding, int activation,
                       View out, int threads) {
  const auto [batch, outputs, height, width] = out.size;
  const Index pixels = batch * height * width;
  const bool winograd = suits_winograd(weight, stride, padding, pixels);
  const auto packed = scratch<Vec>(pack_convolution(weight, bias, winograd, {}, threads) / kLanes);
  pack_convolution(weight, bias, winograd, {reinterpret_cast<float*>(packed.get())}, threads);
  const View rows{out.data, {1, 1, pixels, outputs}, {0, 0, outputs, 1}};
  const Convolution c{x,
                      packed.get(),
                      packed.get() + ceil_div(outputs, kPanel) * kPanelVectors,
                      {weight.size[2], weight.size[3]},
                      {stride, stride},
                      {padding, padding},
                      {height, width},
                      {rows, {}, {}, Activation(activation)}};
  (winograd ? convolve_by_winograd : convolve_by_panels)(c, threads);
}

Convolution convolution_of(const Call& call) {
  const Views& v = call.operands;
  const std::vector<Index>& n = call.integers;
  const Vec* packed = reinterpret_cast<const Vec*>(v[2].data);
  return {v[1],
          packed,
          packed + ceil_div(v[0].size[3], kPanel) * kPanelVectors,
          {n[0], n[1]},
          {n[2], n[3]},
          {n[4], n[5]},
          {n[6], n[7]},
          {v[0], v[3], v[4], Activation(n[8]), call.reals[0], call.reals[1]}};
}

void steps::convolution(const Call& call) {
  convolve_by_panels(convolution_of(call), call.threads);
}
void steps::winograd(const Call& call) { convolve_by_winograd(convolution_of(call), call.threads); }

}  // namespace uavkernels::UAVKERNELS_ISA
