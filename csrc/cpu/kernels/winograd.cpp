// A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144.
#include "winograd.h"

#include "convolution.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Tiles that share one reading of the weights, and channels of one product.
constexpr Index kMostTiles = 8 * kPixels, kDepth = 128;
constexpr std::size_t kCachedBytes = 200 << 10;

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

// (panels, points, inputs, the panel's vectors)
__attribute__((flatten)) void transform_weights(const View& weight, Index first_output, Vec* taps,
                                                Vec* all) {
  const Index inputs = weight.size[1], panel = first_output / kPanel;
  const Index vectors = vectors_in(panel, weight.size[0]);
  Vec* to = all + panel * winograd_panel_size(inputs) + first_output % kPanel / kLanes;
  read_weights(weight, first_output, taps, 1);
  for (Index k = 0; k < inputs; ++k) {
    transform_square<3, kSide>(
        kWeightLine, [&](int y, int x) { return taps[(3 * y + x) * inputs + k]; },
        [&](int y, int x, Vec value) {
          to[(kSide * y + x) * (inputs * vectors + 1) + k * vectors] = value;
        });
  }
}

template <int Vectors>
__attribute__((flatten, noinline)) void transform_output(const Vec* from, Index pitch,
                                                         const Convolution& c, Tile tile,
                                                         Index channel) {
  Vec square[kOutputSide][kOutputSide][Vectors];
#pragma GCC unroll 1
  for (int j = 0; j < Vectors; ++j) {
    const Vec bias = c.biases[channel / kLanes + j];
    transform_square<kSide, kOutputSide>(
        kOutputLine, [&](int y, int x) { return opaque(from + j + x * pitch)[kSide * y * pitch]; },
        [&](int y, int x, Vec value) { square[y][x][j] = value + bias; });
  }
  const auto [height, width] = c.out_size;
  const Index columns = std::min<Index>(kOutputSide, width - tile.left);
  const bool light = c.epilogue.is_light(channel + Vectors * kLanes);
  for (int y = 0; y < kOutputSide && tile.top + y < height; ++y) {
    const Index pixel = (tile.image * height + tile.top + y) * width + tile.left;
    if (light) {
      c.epilogue.write_tile(square[y], pixel, columns, channel, true);
    } else {
      c.epilogue.write<Vectors>(square[y][0], pixel, columns, channel);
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
    auto upcoming = reinterpret_cast<std::uintptr_t>(weights + (start + depth) * Vectors);
    for (Index tile = 0; tile < tiles; tile += kPixels, upcoming += 64 * depth) {
      const float* pixels[kPixels];
#pragma GCC unroll 6
      for (int i = 0; i < kPixels; ++i) {
        const Vec* row = inputs + std::min(tile + i, tiles - 1) * stride;
        pixels[i] = reinterpret_cast<const float*>(row) + start;
      }
      Vec sums[kPixels][Vectors] = {};
      accumulate<true>(sums, pixels, weights + start * Vectors, 0, depth, {upcoming, 64});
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

__attribute__((flatten, noinline)) void transform_input(const View x, Tile tile, const float* zeros,
                                                        Vec* to, Index pitch) {
  const Index channels = x.size[1], down = x.stride[2], across = x.stride[3];
  const auto transform = [&](const auto& pixel) {
    for (Index channel = 0; channel < channels; channel += kLanes, ++to) {
      const int count = lanes_from(channel, channels);
      Vec* point = to;
      transform_square<kSide, kSide>(
          kInputLine, [&](int y, int i) { return load(pixel(y, i) + channel, count); },
          [&](int, int, Vec value) { *point = value, point = opaque(point + pitch); });
    }
  };
  if (tile.top > 0 && tile.left > 0 && tile.top + kSide - 1 <= x.size[2] &&
      tile.left + kSide - 1 <= x.size[3] && channels % kLanes == 0) {
    const float* corner = x.at(tile.image, 0, tile.top - 1, tile.left - 1);
    return transform([&](int y, int i) { return opaque(corner + i * across) + y * down; });
  }
  const float* pixels[kSide][kSide];
  for (int y = 0; y < kSide; ++y) {
    for (int i = 0; i < kSide; ++i) {
      const Index row = tile.top + y - 1, column = tile.left + i - 1;
      const bool inside = row >= 0 && row < x.size[2] && column >= 0 && column < x.size[3];
      pixels[y][i] = inside ? x.at(tile.image, 0, row, column) : zeros;
    }
  }
  transform([&](int y, int i) { return pixels[y][i]; });
}

// Odd pitches keep the 36 points out of one set of the cache.
Index winograd_panel_size(Index inputs) { return kPoints * (inputs * kPanelVectors + 1); }

void pack_for_winograd(const View& weight, Vec* to, int threads) {
  parallel_for(ceil_div(weight.size[0], kLanes), threads, [&](Index first, Index last) {
    const auto taps = scratch<Vec>(9 * weight.size[1]);
    for (Index i = first; i < last; ++i) transform_weights(weight, i * kLanes, taps.get(), to);
  });
}

void convolve_by_winograd(const Convolution& c, int threads) {
  const Index inputs = c.x.size[1], outputs = c.epilogue.channels();
  const Index panels = ceil_div(outputs, kPanel), panel_size = winograd_panel_size(inputs);
  const std::vector<float> zeros(inputs);
  const Index tiles = count_tiles(c.x);
  const Index stride = ceil_div(inputs, kLanes);
  // Weights that stay in cache need no sharing, and then a few tiles stay in the first level.
  const bool cached = panels * panel_size * sizeof(Vec) <= kCachedBytes;
  const Index most = cached ? kPixels : kMostTiles;
  // On a small map, each thread reads only its own panels of large weights.
  const Index groups = !cached && tiles <= kMostTiles ? std::min<Index>(threads, panels) : 1;

  const auto convolve = [&](Index first, Index last, Index first_panel, Index last_panel) {
    const Index even = ceil_div(last - first, ceil_div(last - first, most));
    const Index at_once = ceil_div(even, kPixels) * kPixels;
    const Index input_pitch = at_once * stride + 1, product_pitch = at_once * kPanelVectors + 1;
    const auto transformed = scratch<Vec>(kPoints * input_pitch);
    const auto products = scratch<Vec>(kPoints * product_pitch);
    for (Index start = first; start < last; start += at_once) {
      const Index count = std::min(at_once, last - start);
      const Tile first_tile(c.out_size, start);
      Tile tile = first_tile;
      for (Index i = 0; i < count; ++i, tile.advance(c.out_size)) {
        transform_input(c.x, tile, zeros.data(), &transformed[i * stride], input_pitch);
      }
      for (Index panel = first_panel; panel < last_panel; ++panel) {
        with_vectors(vectors_in(panel, outputs), [&](auto vectors) {
          constexpr int kVectors = decltype(vectors)::value;
          for (int point = 0; point < kPoints; ++point) {
            multiply<kVectors>(&transformed[point * input_pitch], count, inputs,
                               &c.weights[panel * panel_size + point * (inputs * kVectors + 1)],
                               &products[point * product_pitch]);
          }
          tile = first_tile;
          for (Index i = 0; i < count; ++i, tile.advance(c.out_size)) {
            transform_output<kVectors>(&products[i * kVectors], product_pitch, c, tile,
                                       panel * kPanel);
          }
        });
      }
    }
  };
  parallel_for(groups > 1 ? panels : tiles, threads, [&](Index first, Index last) {
    groups > 1 ? convolve(0, tiles, first, last) : convolve(first, last, 0, panels);
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
