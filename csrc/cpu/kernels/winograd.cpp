// A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144.
#include "convolution.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// It interpolates at 0, +-kA, +-kB and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
constexpr int kSide = 6, kPoints = kSide * kSide, kOutputSide = 4;
// Tiles that share one reading of the weights, and channels of one product.
constexpr Index kMostTiles = 8 * kPixels, kDepth = 128;

// Each transforms one line, from(i) to to(i, value).
constexpr auto kInputLine = [](const auto& from, const auto& to) {
  const Vec d0 = from(0), d1 = from(1), d2 = from(2), d3 = from(3), d4 = from(4), d5 = from(5);
  const Vec even_a = d4 - kBB * d2, odd_a = d3 - kBB * d1;
  const Vec even_b = d4 - kAA * d2, odd_b = d3 - kAA * d1;
  to(0, kAA * kBB * d0 - (kAA + kBB) * d2 + d4);
  to(1, even_a + kA * odd_a);
  to(2, even_a - kA * odd_a);
  to(3, even_b + kB * odd_b);
  to(4, even_b - kB * odd_b);
  to(5, kAA * kBB * d1 - (kAA + kBB) * d3 + d5);
};

constexpr auto kWeightLine = [](const auto& from, const auto& to) {
  constexpr float kByA = 1 / (2 * kAA * (kAA - kBB)), kByB = 1 / (2 * kBB * (kBB - kAA));
  const Vec g0 = from(0), g1 = from(1), g2 = from(2);
  const Vec even_a = g0 + kAA * g2, even_b = g0 + kBB * g2;
  to(0, g0 * (1 / (kAA * kBB)));
  to(1, (even_a + kA * g1) * kByA);
  to(2, (even_a - kA * g1) * kByA);
  to(3, (even_b + kB * g1) * kByB);
  to(4, (even_b - kB * g1) * kByB);
  to(5, g2);
};

constexpr auto kOutputLine = [](const auto& from, const auto& to) {
  const Vec even_a = from(1) + from(2), odd_a = from(1) - from(2);
  const Vec even_b = from(3) + from(4), odd_b = from(3) - from(4);
  to(0, from(0) + even_a + even_b);
  to(1, kA * odd_a + kB * odd_b);
  to(2, kAA * even_a + kBB * even_b);
  to(3, kA * kAA * odd_a + kB * kBB * odd_b + from(5));
};

// Transforms a square of side In along both axes: from(y, x) to to(y, x, value).
template <int In, int Out, typename Line, typename From, typename To>
inline void transform_square(const Line& line, const From& from, const To& to) {
  Vec half[Out][In];
#pragma GCC unroll 6
  for (int x = 0; x < In; ++x) {
    line([&](int y) { return from(y, x); }, [&](int y, Vec value) { half[y][x] = value; });
  }
#pragma GCC unroll 6
  for (int y = 0; y < Out; ++y) {
    line([&](int x) { return half[y][x]; }, [&](int x, Vec value) { to(y, x, value); });
  }
}

// (panels, points, inputs, the panel's vectors)
__attribute__((flatten)) void transform_weights(const View& weight, Index first_output, Vec* taps,
                                                Vec* all) {
  const Index inputs = weight.size[1], panel = first_output / kPanel;
  const Index vectors = vectors_in(panel, weight.size[0]);
  Vec* to = all + panel * kPoints * (inputs * kPanelVectors + 1) + first_output % kPanel / kLanes;
  read_weights(weight, first_output, taps);
  for (Index k = 0; k < inputs; ++k) {
    transform_square<3, kSide>(
        kWeightLine, [&](int y, int x) { return taps[(3 * y + x) * inputs + k]; },
        [&](int y, int x, Vec value) {
          to[(kSide * y + x) * (inputs * vectors + 1) + k * vectors] = value;
        });
  }
}

struct Tile {
  Index image, top, left;

  Tile(const View& map, Index index) {
    const Index down = ceil_div(map.size[2], kOutputSide);
    const Index across = ceil_div(map.size[3], kOutputSide);
    image = index / across / down;
    top = index / across % down * kOutputSide, left = index % across * kOutputSide;
  }
};

// One vector for each kLanes channels at each point, the points `pitch` apart.
__attribute__((flatten, noinline)) void transform_input(const View x, Tile tile, const float* zeros,
                                                        Vec* to, Index pitch) {
  const float* pixels[kSide][kSide];
  for (int y = 0; y < kSide; ++y) {
    for (int i = 0; i < kSide; ++i) {
      const Index row = tile.top + y - 1, column = tile.left + i - 1;
      const bool inside = row >= 0 && row < x.size[2] && column >= 0 && column < x.size[3];
      pixels[y][i] = inside ? x.at(tile.image, 0, row, column) : zeros;
    }
  }
  for (Index channel = 0; channel < x.size[1]; channel += kLanes, ++to) {
    const int count = lanes_from(channel, x.size[1]);
    transform_square<kSide, kSide>(
        kInputLine, [&](int y, int i) { return load(pixels[y][i] + channel, count); },
        [&](int y, int i, Vec value) { to[(kSide * y + i) * pitch] = value; });
  }
}

__attribute__((flatten, noinline)) void transform_output(const Vec* from, Index pitch, Vec bias,
                                                         Activation activation, const View out,
                                                         Tile tile, Index channel) {
  Vec square[kOutputSide][kOutputSide];
  transform_square<kSide, kOutputSide>(
      kOutputLine, [&](int y, int x) { return from[(kSide * y + x) * pitch]; },
      [&](int y, int x, Vec value) { square[y][x] = value + bias; });
  const int count = lanes_from(channel, out.size[1]);
  for (int y = 0; y < kOutputSide && tile.top + y < out.size[2]; ++y) {
    for (int x = 0; x < kOutputSide && tile.left + x < out.size[3]; ++x) {
      store(out.at(tile.image, channel, tile.top + y, tile.left + x),
            activate(square[y][x], activation), count);
    }
  }
}

// One point's products (tiles, Vectors) = inputs (tiles, channels) times weights.
template <int Vectors>
__attribute__((flatten, noinline)) void multiply(const Vec* inputs, Index tiles, Index channels,
                                                 const Vec* weights, Vec* products) {
  const Index stride = ceil_div(channels, kLanes);
  for (Index start = 0; start < channels; start += kDepth) {
    const Index depth = std::min(kDepth, channels - start);
    // The weights are read once, from far away, so the tiles share the fetching of the next ones.
    const char* upcoming = reinterpret_cast<const char*>(weights + (start + depth) * Vectors);
    for (Index tile = 0; tile < tiles; tile += kPixels, upcoming += 64 * depth) {
      const float* pixels[kPixels];
#pragma GCC unroll 6
      for (int i = 0; i < kPixels; ++i) {
        const Vec* row = inputs + std::min(tile + i, tiles - 1) * stride;
        pixels[i] = reinterpret_cast<const float*>(row) + start;
      }
      Vec sums[kPixels][Vectors] = {};
      accumulate(sums, pixels, weights + start * Vectors, depth, upcoming);
#pragma GCC unroll 6
      for (int i = 0; i < kPixels; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          Vec& product = products[(tile + i) * Vectors + j];
          product = start ? product + sums[i][j] : sums[i][j];
        }
      }
    }
  }
}

}  // namespace

void convolve_by_winograd(View x, View weight, View bias, Activation activation, View out,
                          int threads) {
  const Index inputs = x.size[1], outputs = out.size[1], panels = ceil_div(outputs, kPanel);
  // Odd pitches keep the 36 points out of one set of the cache.
  const Index panel_size = kPoints * (inputs * kPanelVectors + 1);
  const auto weights = scratch<Vec>(panels * panel_size);
  parallel_for(ceil_div(outputs, kLanes), threads, [&](Index first, Index last) {
    const auto taps = scratch<Vec>(9 * inputs);
    for (Index i = first; i < last; ++i) {
      transform_weights(weight, i * kLanes, taps.get(), weights.get());
    }
  });

  const std::vector<float> zeros(inputs);
  const Index tiles =
      x.size[0] * ceil_div(x.size[2], kOutputSide) * ceil_div(x.size[3], kOutputSide);
  const Index stride = ceil_div(inputs, kLanes);
  const Index input_pitch = kMostTiles * stride + 1, product_pitch = kMostTiles * kPanelVectors + 1;
  parallel_for(tiles, threads, [&](Index first, Index last) {
    const auto transformed = scratch<Vec>(kPoints * input_pitch);
    const auto products = scratch<Vec>(kPoints * product_pitch);
    const Index even = ceil_div(last - first, ceil_div(last - first, kMostTiles));
    const Index at_once = ceil_div(even, kPixels) * kPixels;
    for (Index start = first; start < last; start += at_once) {
      const Index count = std::min(at_once, last - start);
      for (Index i = 0; i < count; ++i) {
        transform_input(x, {x, start + i}, zeros.data(), &transformed[i * stride], input_pitch);
      }
      for (Index panel = 0; panel < panels; ++panel) {
        const int vectors = vectors_in(panel, outputs);
        for (int point = 0; point < kPoints; ++point) {
          with_vectors(vectors, [&](auto known) {
            multiply<decltype(known)::value>(
                &transformed[point * input_pitch], count, inputs,
                &weights[panel * panel_size + point * (inputs * vectors + 1)],
                &products[point * product_pitch]);
          });
        }
        Vec biases[kPanelVectors];
        for (int j = 0; j < vectors; ++j) biases[j] = bias_at(bias, panel * kPanel + j * kLanes);
        for (Index i = 0; i < count; ++i) {
          const Tile tile(out, start + i);
          for (int j = 0; j < vectors; ++j) {
            transform_output(&products[i * vectors + j], product_pitch, biases[j], activation, out,
                             tile, panel * kPanel + j * kLanes);
          }
        }
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
