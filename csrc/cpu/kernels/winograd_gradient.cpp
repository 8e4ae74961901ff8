// The weight's gradient of a 3x3 convolution, by taking the steps of winograd.cpp backwards.
#include "parallel.h"
#include "prefetch.h"
#include "small_product.h"
#include "winograd.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

constexpr Index kMostTiles = 32;  // Of one product. More would leave the second-level cache.

// The transposes of the forward pass's transforms of outputs and of weights.
constexpr auto kGradLine = [](const auto& from, const auto& to) {
  const Vec g0 = from(0), g1 = from(1), g2 = from(2), g3 = from(3);
  const Vec even_a = g0 + kAA * g2, odd_a = g1 + kAA * g3;
  const Vec even_b = g0 + kBB * g2, odd_b = g1 + kBB * g3;
  to(0, g0);
  to(1, even_a + kA * odd_a);
  to(2, even_a - kA * odd_a);
  to(3, even_b + kB * odd_b);
  to(4, even_b - kB * odd_b);
  to(5, g3);
};

constexpr auto kTapLine = [](const auto& from, const auto& to) {
  const Vec even_a = (from(1) + from(2)) * kByA, odd_a = (from(1) - from(2)) * kByA;
  const Vec even_b = (from(3) + from(4)) * kByB, odd_b = (from(3) - from(4)) * kByB;
  to(0, from(0) * (1 / (kAA * kBB)) + even_a + even_b);
  to(1, kA * odd_a + kB * odd_b);
  to(2, kAA * even_a + kBB * even_b + from(5));
};

// A matrix of vectors for each point. Odd pitches spread its rows over the cache's sets.
struct Points {
  Index row_pitch, pitch;
  std::unique_ptr<Vec[]> data;

  Points(Index rows, Index channels)
      : row_pitch(ceil_div(channels, kLanes) | 1),
        pitch(rows * row_pitch | 1),
        data(scratch<Vec>(kPoints * pitch)) {}

  Vec* row(Index index) const { return &data[index * row_pitch]; }
  Matrix<Vec> vectors(int point) const { return {&data[point * pitch], row_pitch, 1}; }
  Matrix<float> floats(int point) const {
    return {reinterpret_cast<float*>(&data[point * pitch]), row_pitch * kLanes, 1};
  }
};

// Writes a tile as `transform_input` does, and adds its pixels to `totals`.
__attribute__((flatten, noinline)) void transform_grad(const View grad, Tile tile,
                                                       const float* zeros, Vec* to, Index pitch,
                                                       Vec* totals) {
  const float* pixels[kOutputSide][kOutputSide];
  for (int y = 0; y < kOutputSide; ++y) {
    for (int x = 0; x < kOutputSide; ++x) {
      const Index row = tile.top + y, column = tile.left + x;
      const bool inside = row < grad.size[2] && column < grad.size[3];
      pixels[y][x] = inside ? grad.at(tile.image, 0, row, column) : zeros;
    }
  }
  for_each_vector(grad.size[1], [&](Index channel, int count) {
    Vec total{}, *point = to++;
    transform_square<kOutputSide, kSide>(
        kGradLine,
        [&](int y, int x) {
          const Vec value = load(pixels[y][x] + channel, count);
          total += value;
          return value;
        },
        [&](int, int, Vec value) { *point = value, point = opaque(point + pitch); });
    if (totals) totals[channel / kLanes] += total;
  });
}

__attribute__((flatten, noinline)) void write_taps(const Points& sums, const View grad_weight) {
  for (Index output = 0; output < grad_weight.size[0]; ++output) {
    for_each_vector(grad_weight.size[1], [&](Index input, int count) {
      const Vec* from = sums.row(output) + input / kLanes;
      transform_square<kSide, 3>(
          kTapLine, [&](int y, int x) { return from[(kSide * y + x) * sums.pitch]; },
          [&](int y, int x, Vec value) {
            store(grad_weight.at(output, input, y, x), value, count);
          });
    });
  }
}

}  // namespace

void winograd_weight_gradient(const View& grad, const View& x, Index first, Index last,
                              const View& grad_weight, Vec* bias_sums) {
  const Index inputs = x.size[1], outputs = grad.size[1];
  const Index at_once = ceil_div(last - first, ceil_div(last - first, kMostTiles));
  const Points of_x(at_once, inputs), of_grad(at_once, outputs), sums(outputs, inputs);
  const std::vector<float> zeros(std::max(inputs, outputs));
  const Pair size{x.size[2], x.size[3]};
  Tile tile(size, first), upcoming(size, first + at_once);
  for (Index start = first; start < last; start += at_once) {
    const Index count = std::min(at_once, last - start);
    for (Index i = 0; i < count; ++i, tile.advance(size)) {
      transform_input(x, tile, zeros.data(), of_x.row(i), of_x.pitch);
      transform_grad(grad, tile, zeros.data(), of_grad.row(i), of_grad.pitch, bias_sums);
    }
    const auto product = start == first ? multiply<false> : multiply<true>;
    for (int point = 0; point < kPoints; ++point) {
      // The maps have left the cache, so each product fetches its share of the next tiles.
      for (Index i = at_once * point / kPoints; i < at_once * (point + 1) / kPoints; ++i) {
        const auto [image, top, left] = upcoming;
        prefetch_rows(x.at(image, 0, top + 1, left), x.stride[2], kOutputSide,
                      kOutputSide * inputs);
        prefetch_rows(grad.at(image, 0, top, left), grad.stride[2], kOutputSide,
                      kOutputSide * outputs);
        upcoming.advance(size);
      }
      product(of_grad.floats(point).transposed(), of_x.vectors(point), sums.vectors(point), outputs,
              count, ceil_div(inputs, kLanes));
    }
  }
  write_taps(sums, grad_weight);
}

}  // namespace uavkernels::UAVKERNELS_ISA
