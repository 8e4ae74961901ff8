// The gradients of a dense convolution, for its input and for its weight and bias.
#include "cpu/kernels.h"
#include "parallel.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// The pixels of one product. With a panel's columns, their inputs fill half a first-level cache.
constexpr Index kBlock = 96;

inline void copy_floats(const float* from, float* to, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const int lanes = lanes_from(i, count);
    store(to + i, load(from + i, lanes), lanes);
  }
}

// Copies between maps of one size, each with a channel stride of 1.
void copy_map(const View& from, const View& to, int threads) {
  const Index channels = from.size[1], height = from.size[2], width = from.size[3];
  const bool dense = from.stride[3] == channels && to.stride[3] == channels;
  parallel_for(from.size[0] * height, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      const float* source = from.at(row / height, 0, row % height);
      float* target = to.at(row / height, 0, row % height);
      for (Index x = 0; x < (dense ? 1 : width); ++x) {
        copy_floats(source + x * from.stride[3], target + x * to.stride[3],
                    dense ? width * channels : channels);
      }
    }
  });
}

View dense_map(float* data, Index batch, Index channels, Index height, Index width) {
  return {data,
          {batch, channels, height, width},
          {height * width * channels, 1, width * channels, channels}};
}

// A kernel that maps outputs back to inputs: every `step`th tap, from (last_y, last_x) backwards.
View turned_round(const View& weight, Index last_y, Index last_x, Index step) {
  return {weight.at(0, 0, last_y, last_x),
          {weight.size[1], weight.size[0], last_y / step + 1, last_x / step + 1},
          {weight.stride[1], weight.stride[0], -step * weight.stride[2], -step * weight.stride[3]}};
}

// One vector of a pixel's inputs. A row of taps lies end to end, and is cut into such vectors.
struct Column {
  Index offset;  // From the first input of the pixel's window.
  Index place;   // In one output channel's weights.
  int lanes;
};

struct WeightProblem {
  View grad, x;  // x is padded already.
  Index stride;
  std::vector<Column> columns;

  // Of the sums for one output channel. It is odd, which spreads them over the cache's sets.
  Index pitch() const { return Index(columns.size()) | 1; }
};

// sums (outputs, Width) += grads (outputs, count) times these columns of `count` windows.
template <int Width>
__attribute__((flatten, noinline)) void add_panel(const float* const* windows, Index count,
                                                  const Column* columns, const float* grads,
                                                  Index grad_pitch, Index outputs,
                                                  Matrix<Vec> sums) {
  Vec inputs[kBlock * Width];
  for (Index i = 0; i < count; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Width; ++j) {
      inputs[i * Width + j] = load(windows[i] + columns[j].offset, columns[j].lanes);
    }
  }
  const Matrix<float> by_output{const_cast<float*>(grads), 1, grad_pitch};
  for_each_run<Width <= kProductColumns / 2 ? 8 : 6, true>(0, outputs, [&](auto rows, Index o) {
    multiply_tile<decltype(rows)::value, Width>(by_output.from(o, 0), {inputs, Width, 1},
                                                sums.from(o, 0), count, true);
  });
}

// Adds the share of the pixels [first, last) to the sums of `outputs` channels from `channel` on.
void add_pixels(const WeightProblem& p, Index first, Index last, Index channel, Index outputs,
                Vec* weight_sums, Vec* bias_sums) {
  const Index height = p.grad.size[2], width = p.grad.size[3];
  const Index vectors = ceil_div(outputs, kLanes), grad_pitch = vectors | 1;
  const auto grads = scratch<Vec>(kBlock * grad_pitch);
  Index image = first / width / height, y = first / width % height, x = first % width;
  for (Index start = first; start < last; start += kBlock) {
    const Index count = std::min(kBlock, last - start);
    const float* windows[kBlock];
    for (Index i = 0; i < count; ++i) {
      windows[i] = p.x.at(image, 0, y * p.stride, x * p.stride);
      const float* grad = p.grad.at(image, 0, y, x) + channel;
      for (Index j = 0; j < vectors; ++j) {
        grads[i * grad_pitch + j] = load(grad + j * kLanes, lanes_from(j * kLanes, outputs));
      }
      if (++x < width) continue;
      x = 0;
      if (++y == height) y = 0, ++image;
    }
    for (Index j = 0; bias_sums && j < vectors; ++j) {
      Vec total{};
      for (Index i = 0; i < count; ++i) total += grads[i * grad_pitch + j];
      bias_sums[j] += total;
    }
    for_each_run<kProductColumns, false>(0, p.columns.size(), [&](auto panel, Index j) {
      add_panel<decltype(panel)::value>(
          windows, count, &p.columns[j], reinterpret_cast<const float*>(grads.get()),
          grad_pitch * kLanes, outputs, {weight_sums + j, p.pitch(), 1});
    });
  }
}

}  // namespace

void convolution_input_gradient(View grad, View weight, Index stride, Index padding, View grad_x,
                                int threads) {
  if (stride == 1) {
    const Index last = weight.size[2] - 1;
    return fused_convolution(grad, turned_round(weight, last, last, 1), {}, 1, last - padding,
                             kNoActivation, grad_x, threads);
  }
  // Even rows and columns met only the middle tap, and odd ones the outer two. So each of the four
  // kinds of pixel is a small convolution of its own, which sees zeros past the map's far edges.
  const auto [batch, inputs, height, width] = grad_x.size;
  const auto buffer = scratch<Vec>(ceil_div(batch * inputs * grad.size[2] * grad.size[3], kLanes));
  for (Index y = 0; y < std::min<Index>(2, height); ++y) {
    for (Index x = 0; x < std::min<Index>(2, width); ++x) {
      const View part = dense_map(reinterpret_cast<float*>(buffer.get()), batch, inputs,
                                  ceil_div(height - y, 2), ceil_div(width - x, 2));
      fused_convolution(grad, turned_round(weight, 1 + y, 1 + x, 2), {}, 1, 0, kNoActivation, part,
                        threads);
      const auto& step = grad_x.stride;
      copy_map(part, {grad_x.at(0, 0, y, x), part.size, {step[0], 1, 2 * step[2], 2 * step[3]}},
               threads);
    }
  }
}

void convolution_weight_gradient(View grad, View x, Index stride, Index padding, View grad_weight,
                                 View grad_bias, int threads) {
  const Index outputs = grad.size[1], inputs = x.size[1], side = grad_weight.size[2];
  WeightProblem problem{grad, x, stride, {}};
  std::vector<float> padded;
  if (padding > 0 || (side > 1 && x.stride[3] != inputs)) {
    const Index height = x.size[2] + 2 * padding, width = x.size[3] + 2 * padding;
    padded.resize(x.size[0] * inputs * height * width);
    problem.x = dense_map(padded.data(), x.size[0], inputs, height, width);
    copy_map(x, {problem.x.at(0, 0, padding, padding), x.size, problem.x.stride}, threads);
  }
  const Index run = side * inputs;
  for (Index y = 0; y < side; ++y) {
    for (Index k = 0; k < run; k += kLanes) {
      problem.columns.push_back({y * problem.x.stride[2] + k, y * run + k, lanes_from(k, run)});
    }
  }

  // Each part of the pixels has sums of its own. Spare threads divide the output channels.
  const Index pixels = grad.size[0] * grad.size[2] * grad.size[3], pitch = problem.pitch();
  const Index vectors = ceil_div(outputs, kLanes), part_size = outputs * pitch + vectors;
  const Index parts = std::clamp<Index>(pixels / (8 * kBlock), 1, threads);
  const Index groups = std::min(vectors, threads / parts);
  const auto sums = scratch<Vec>(parts * part_size);
  parallel_for(parts * groups, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index part = task / groups, group = task % groups;
      const Index low = vectors * group / groups, high = vectors * (group + 1) / groups;
      const Index channel = low * kLanes, count = std::min(outputs, high * kLanes) - channel;
      Vec* of_weight = &sums[part * part_size + channel * pitch];
      Vec* of_bias = &sums[part * part_size + outputs * pitch + low];
      std::fill_n(of_weight, count * pitch, Vec{});
      std::fill_n(of_bias, high - low, Vec{});
      add_pixels(problem, pixels * part / parts, pixels * (part + 1) / parts, channel, count,
                 of_weight, grad_bias ? of_bias : nullptr);
    }
  });

  const auto over_parts = [&](Index place) {
    Vec total = sums[place];
    for (Index part = 1; part < parts; ++part) total += sums[part * part_size + place];
    return total;
  };
  parallel_for(outputs, threads, [&](Index first, Index last) {
    for (Index output = first; output < last; ++output) {
      Index place = output * pitch;
      for (const Column& column : problem.columns) {
        store(grad_weight.at(output) + column.place, over_parts(place++), column.lanes);
      }
    }
  });
  for (Index j = 0; grad_bias && j < vectors; ++j) {
    store(grad_bias.data + j * kLanes, over_parts(outputs * pitch + j),
          lanes_from(j * kLanes, outputs));
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
