// BatchNorm by the batch's own statistics, with the activation, scale and shift that follow it.
// Each direction reads the map twice: once for sums over its pixels, and once to write.
#include "cpu/kernels.h"
#include "epilogue.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

constexpr Index kStrip = 16;   // Pixels that a vector of channels takes at once.
constexpr Index kChunk = 512;  // About the pixels that are added in float32, before float64.

// A number for each channel, padded to whole vectors.
struct PerChannel {
  std::vector<float> values;

  explicit PerChannel(Index channels) : values(ceil_div(channels, kLanes) * kLanes) {}
  float& operator[](Index channel) { return values[channel]; }
  Vec from(Index channel) const { return load(&values[channel], kLanes); }
};

// One vector of channels, at `count` neighbouring pixels of a row.
struct Strip {
  Index image, y, x, count, channel;
  int lanes;

  struct Pixels {
    float* data;
    Index step;
    int lanes;

    // A map is seldom in cache, and the processor does not see the next strips coming.
    float* at(Index i) const {
      __builtin_prefetch(data + i * step + std::max<Index>(2 * kStrip * step, 1024), 0, 2);
      return data + i * step;
    }
    Vec operator[](Index i) const { return load(at(i), lanes); }
    void set(Index i, Vec value) const { store(at(i), value, lanes); }
  };
  Pixels of(const View& map) const {
    return {map.at(image, 0, y, x) + channel, map.stride[3], lanes};
  }
};

template <typename Visit>
__attribute__((flatten, noinline)) void visit_rows(const View& map, Index first, Index last,
                                                   const Visit& visit) {
  const Index channels = map.size[1], height = map.size[2], width = map.size[3];
  for (Index row = first; row < last; ++row) {
    const Index image = row / height, y = row % height;
    for (Index x = 0; x < width; x += kStrip) {
      const Index count = std::min(kStrip, width - x);
      Index channel = 0;
      for (; channel + kLanes <= channels; channel += kLanes) {
        visit(Strip{image, y, x, count, channel, kLanes});
      }
      if (channel < channels) visit(Strip{image, y, x, count, channel, int(channels - channel)});
    }
  }
}

template <typename Visit>
void for_each_strip(const View& map, int threads, const Visit& visit) {
  parallel_for(map.size[0] * map.size[2], threads,
               [&](Index first, Index last) { visit_rows(map, first, last, visit); });
}

// Each channel's totals of the N sums that `terms(strip)` gives. The chunks, and so the rounding,
// do not depend on the threads.
template <int N, typename Terms>
std::vector<std::array<double, N>> sum_strips(const View& map, int threads, const Terms& terms) {
  const Index rows = map.size[0] * map.size[2], rows_in_chunk = ceil_div(kChunk, map.size[3]);
  const Index chunks = ceil_div(rows, rows_in_chunk), vectors = ceil_div(map.size[1], kLanes);
  const auto partial = scratch<Vec>(chunks * vectors * N);
  parallel_for(chunks, threads, [&](Index first, Index last) {
    for (Index chunk = first; chunk < last; ++chunk) {
      Vec* own = &partial[chunk * vectors * N];
      std::fill_n(own, vectors * N, Vec{});
      const Index top = chunk * rows_in_chunk;
      visit_rows(map, top, std::min(rows, top + rows_in_chunk), [&](const Strip& strip) {
        Vec sums[N] = {};
        terms(strip, sums);
        for (int n = 0; n < N; ++n) own[strip.channel / kLanes * N + n] += sums[n];
      });
    }
  });
  std::vector<std::array<double, N>> totals(vectors * kLanes);
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    for (Index i = 0; i < vectors * N; ++i) {
      const Vec sums = partial[chunk * vectors * N + i];
      for (int lane = 0; lane < kLanes; ++lane) totals[i / N * kLanes + lane][i % N] += sums[lane];
    }
  }
  return totals;
}

struct Activated {
  Vec value, slope;
};

// Hands `visit` the activation as a function, so that its loop is compiled for each.
template <typename Visit>
auto with_slopes(int activation, const Visit& visit) {
  if (activation == kRelu) {
    return visit([](Vec z) { return Activated{larger(Vec{}, z), z > 0 ? splat(1) : Vec{}}; });
  }
  if (activation == kSilu) {
    return visit([](Vec z) {
      const Vec sigmoid = 1 / one_plus_decay(z), value = z * sigmoid;
      return Activated{value, sigmoid + value * (1 - sigmoid)};
    });
  }
  return visit([](Vec z) { return Activated{z, splat(1)}; });
}

// z = (x - mean) * gain + bias. Both directions compute it alike, so a ReLU opens at the same z.
struct Normalisation {
  PerChannel mean, gain, bias;

  Normalisation(const View& moments, const View& weight, const View& given_bias)
      : mean(weight.size[1]), gain(weight.size[1]), bias(weight.size[1]) {
    for (Index c = 0; c < weight.size[1]; ++c) {
      mean[c] = *moments.at(0, 2 * c);
      gain[c] = *moments.at(0, 2 * c + 1) * *weight.at(0, c);
      bias[c] = *given_bias.at(0, c);
    }
  }
};

}  // namespace

void batch_norm_forward(View x, View weight, View bias, View running_mean, View running_variance,
                        double momentum, double eps, int activation, View scale, View shift,
                        View out, View moments, int threads) {
  // Measured from the first pixel, the squares lose nothing to a large mean.
  const auto totals = sum_strips<2>(x, threads, [&](const Strip& strip, Vec* sums) {
    const Vec origin = load(x.data + strip.channel, strip.lanes);
    const auto values = strip.of(x);
    for (Index i = 0; i < strip.count; ++i) {
      const Vec distance = values[i] - origin;
      sums[0] += distance, sums[1] += distance * distance;
    }
  });
  const double pixels = x.size[0] * x.size[2] * x.size[3];
  for (Index c = 0; c < x.size[1]; ++c) {
    const double distance = totals[c][0] / pixels, mean = x.data[c] + distance;
    const double variance = std::max(totals[c][1] / pixels - distance * distance, 0.0);
    *moments.at(0, 2 * c) = mean;
    *moments.at(0, 2 * c + 1) = 1 / std::sqrt(variance + eps);
    float &old_mean = *running_mean.at(0, c), &old_variance = *running_variance.at(0, c);
    old_mean = (1 - momentum) * old_mean + momentum * mean;
    old_variance = (1 - momentum) * old_variance + momentum * variance * pixels / (pixels - 1);
  }

  const Normalisation norm(moments, weight, bias);
  const float times = scale ? *scale.data : 1, plus = shift ? *shift.data : 0;
  with_slopes(activation, [&](const auto& activate) {
    for_each_strip(x, threads, [&, times, plus](const Strip& strip) {
      const Index c = strip.channel;
      const Vec mean = norm.mean.from(c), gain = norm.gain.from(c), bias = norm.bias.from(c);
      const auto values = strip.of(x), results = strip.of(out);
      for (Index i = 0; i < strip.count; ++i) {
        results.set(i, activate((values[i] - mean) * gain + bias).value * times + plus);
      }
    });
  });
}

void batch_norm_backward(View grad, View x, View weight, View bias, View moments, int activation,
                         View scale, View grad_x, View grad_weight, View grad_bias, View grad_scale,
                         View grad_shift, int threads) {
  const Normalisation norm(moments, weight, bias);
  const float times = scale ? *scale.data : 1;
  // The gradient of z waits in grad_x for the second pass.
  const auto totals = with_slopes(activation, [&](const auto& activate) {
    return sum_strips<4>(x, threads, [&, times](const Strip& strip, Vec* sums) {
      const Index c = strip.channel;
      const Vec mean = norm.mean.from(c), gain = norm.gain.from(c), bias = norm.bias.from(c);
      const auto values = strip.of(x), grads = strip.of(grad), results = strip.of(grad_x);
      for (Index i = 0; i < strip.count; ++i) {
        const Vec centred = values[i] - mean, incoming = grads[i];
        const Activated activated = activate(centred * gain + bias);
        const Vec of_z = incoming * times * activated.slope;
        results.set(i, of_z);
        sums[0] += of_z, sums[1] += of_z * centred;
        sums[2] += incoming, sums[3] += incoming * activated.value;
      }
    });
  });

  const double pixels = x.size[0] * x.size[2] * x.size[3];
  PerChannel through_mean(x.size[1]), through_variance(x.size[1]);
  double of_shift = 0, of_scale = 0;
  for (Index c = 0; c < x.size[1]; ++c) {
    const double inverse_deviation = *moments.at(0, 2 * c + 1);
    *grad_bias.at(0, c) = totals[c][0];
    *grad_weight.at(0, c) = totals[c][1] * inverse_deviation;
    through_mean[c] = totals[c][0] / pixels;
    through_variance[c] = totals[c][1] * inverse_deviation * inverse_deviation / pixels;
    of_shift += totals[c][2], of_scale += totals[c][3];
  }
  if (scale) *grad_scale.data = of_scale, *grad_shift.data = of_shift;

  for_each_strip(x, threads, [&](const Strip& strip) {
    const Index c = strip.channel;
    const Vec mean = norm.mean.from(c), gain = norm.gain.from(c);
    const Vec offset = through_mean.from(c), slope = through_variance.from(c);
    const auto values = strip.of(x), results = strip.of(grad_x);
    for (Index i = 0; i < strip.count; ++i) {
      results.set(i, (results[i] - offset - (values[i] - mean) * slope) * gain);
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
