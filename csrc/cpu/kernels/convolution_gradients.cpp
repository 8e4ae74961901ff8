// The gradients of a dense convolution, for its input and for its weight and bias.
#include "cpu/kernels.h"
#include "parallel.h"
#include "small_product.h"
#include "winograd.h"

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
  parallel_for(from.size[0] * height, threads, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      const float* source = from.at(row / height, 0, row % height);
      float* target = to.at(row / height, 0, row % height);
      for (Index x = 0; x < width; ++x) {
        copy_floats(source + x * from.stride[3], target + x * to.stride[3], channels);
      }
    }
  });
}

// A kernel that maps outputs back to inputs: every `step`th tap, from (last_y, last_x) backwards.
View turned_round(const View& weight, Index last_y, Index last_x, Index step) {
  return {weight.at(0, 0, last_y, last_x),
          {weight.size[1], weight.size[0], last_y / step + 1, last_x / step + 1},
          {weight.stride[1], weight.stride[0], -step * weight.stride[2], -step * weight.stride[3]}};
}

// One vector of a window's inputs. Each row of taps is one run of floats, cut into such vectors.
struct Column {
  Index row, offset;
  int lanes;
};

struct WeightProblem {
  View grad, x;
  Index side, stride, padding;
  std::vector<Column> columns;

  Index run() const { return side * x.size[1]; }
  // Of the sums for one output channel. It is odd, which spreads them over the cache's sets.
  Index pitch() const { return Index(columns.size()) | 1; }

  View as_weight(Vec* sums, Index outputs) const {
    return {reinterpret_cast<float*>(sums),
            {outputs, x.size[1], side, side},
            {pitch() * kLanes, 1, ceil_div(run(), kLanes) * kLanes, x.size[1]}};
  }
};

// Where the rows of taps are for a block of output pixels.
class Windows {
 public:
  explicit Windows(const WeightProblem& p)
      : p_(p),
        runs_(p.side * kBlock),
        zeros_(p.run()),
        copies_(scratch<float>(p.side * kBlock * p.run())) {}

  void clear() { copied_ = 0; }
  const float* const* row(Index index) const { return &runs_[index * kBlock]; }

  // Finds the windows of `count` pixels of one row, which are the block's from `first` on.
  void find(Index first, Index count, Index image, Index y, Index x) {
    const View map = p_.x;
    const Index stride = p_.stride, start = x * stride - p_.padding;
    const bool is_dense = p_.side == 1 || map.stride[3] == map.size[1];
    const Index last_whole = is_dense ? map.size[3] - p_.side : -1;
    for (Index row = 0; row < p_.side; ++row) {
      const float** runs = &runs_[row * kBlock + first];
      const Index source = y * stride - p_.padding + row;
      if (source < 0 || source >= map.size[2]) {
        std::fill_n(runs, count, zeros_.data());
        continue;
      }
      const float* line = map.at(image, 0, source);
      for (Index i = 0, left = start; i < count; ++i, left += stride) {
        runs[i] = left >= 0 && left <= last_whole ? line + left * map.stride[3] : copy(line, left);
      }
    }
  }

 private:
  // For a row of taps that is no run in the map.
  const float* copy(const float* line, Index left) {
    const View& map = p_.x;
    const float* run = &copies_[copied_];
    for (Index tap = left; tap < left + p_.side; ++tap, copied_ += map.size[1]) {
      const bool inside = tap >= 0 && tap < map.size[3];
      copy_floats(inside ? line + tap * map.stride[3] : zeros_.data(), &copies_[copied_],
                  map.size[1]);
    }
    return run;
  }

  const WeightProblem& p_;
  std::vector<const float*> runs_;
  const std::vector<float> zeros_;
  const std::unique_ptr<float[]> copies_;
  Index copied_ = 0;
};

// The next block's part of a map. It was last read in the forward pass and has left the cache, so
// each tile of this block fetches some of it.
struct NextBlock {
  const float* next;
  Index floats, floats_per_tile;

  NextBlock(const float* first, Index count, Index tiles)
      : next(first), floats(count), floats_per_tile(ceil_div(count, tiles)) {}

  void fetch_some() {
    constexpr Index kLine = 16;
    for (Index i = 0; i < floats_per_tile && floats > 0; i += kLine) {
      __builtin_prefetch(next, 0, 2);
      next += kLine, floats -= kLine;
    }
  }
};

// sums (outputs, Width) += grads (outputs, count) times these columns of `count` windows.
template <int Width>
__attribute__((flatten, noinline)) void add_panel(const Windows& windows, Index count,
                                                  const Column* columns, const float* grads,
                                                  Index grad_pitch, Index outputs, Matrix<Vec> sums,
                                                  NextBlock (&upcoming)[2]) {
  Vec inputs[kBlock * Width];
  for (int j = 0; j < Width; ++j) {
    const Column column = columns[j];
    const float* const* runs = windows.row(column.row);
    for (Index i = 0; i < count; ++i) {
      inputs[i * Width + j] = load(runs[i] + column.offset, column.lanes);
    }
  }
  const Matrix<float> by_output{const_cast<float*>(grads), 1, grad_pitch};
  for_each_run < Width<kProductColumns ? 8 : 6, false>(
                     0, outputs,
                     [&](auto rows, Index o) {
                       for (NextBlock& block : upcoming) block.fetch_some();
                       multiply_tile<decltype(rows)::value, Width>(
                           by_output.from(o, 0), {inputs, Width, 1}, sums.from(o, 0), count, true);
                     });
}

// Adds the share of the pixels [first, last) to the sums of `outputs` channels from `channel` on.
void add_pixels(const WeightProblem& p, Index first, Index last, Index channel, Index outputs,
                Vec* weight_sums, Vec* bias_sums) {
  const Index height = p.grad.size[2], width = p.grad.size[3];
  const Index vectors = ceil_div(outputs, kLanes), grad_pitch = vectors | 1;
  const auto grads = scratch<Vec>(kBlock * grad_pitch);
  Windows windows(p);
  const Index tiles = ceil_div(p.columns.size(), kProductColumns) * ceil_div(outputs, 8);
  for (Index start = first; start < last; start += kBlock) {
    const Index count = std::min(kBlock, last - start);
    const float *grad = nullptr, *input = nullptr;  // At the end, the first of the next block.
    windows.clear();
    for (Index i = 0; i < count;) {
      const Index row = (start + i) / width, image = row / height, y = row % height;
      const Index x = (start + i) % width, in_row = std::min(count - i, width - x);
      windows.find(i, in_row, image, y, x);
      grad = p.grad.at(image, 0, y, x) + channel;
      input = p.x.at(image, 0, y * p.stride + p.side - 1 - p.padding, (x + in_row) * p.stride);
      for (const Index end = i + in_row; i < end; ++i, grad += p.grad.stride[3]) {
        for (Index j = 0; j < vectors; ++j) {
          grads[i * grad_pitch + j] = load(grad + j * kLanes, lanes_from(j * kLanes, outputs));
        }
      }
    }
    NextBlock upcoming[] = {{grad, kBlock * p.grad.stride[3], tiles},
                            {input, kBlock * p.stride * p.stride * p.x.stride[3], tiles}};
    for (Index j = 0; bias_sums && j < vectors; ++j) {
      Vec total{};
      for (Index i = 0; i < count; ++i) total += grads[i * grad_pitch + j];
      bias_sums[j] += total;
    }
    for_each_run<kProductColumns, false>(0, p.columns.size(), [&](auto panel, Index j) {
      add_panel<decltype(panel)::value>(
          windows, count, &p.columns[j], reinterpret_cast<const float*>(grads.get()),
          grad_pitch * kLanes, outputs, {weight_sums + j, p.pitch(), 1}, upcoming);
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
      const Index rows = ceil_div(height - y, 2), columns = ceil_div(width - x, 2);
      const View part{reinterpret_cast<float*>(buffer.get()),
                      {batch, inputs, rows, columns},
                      {rows * columns * inputs, 1, columns * inputs, inputs}};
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
  WeightProblem problem{grad, x, grad_weight.size[2], stride, padding, {}};
  const Index outputs = grad.size[1], run = problem.run();
  for (Index row = 0; row < problem.side; ++row) {
    for (Index k = 0; k < run; k += kLanes) problem.columns.push_back({row, k, lanes_from(k, run)});
  }

  // Each part of the pixels has sums of its own. Spare threads divide the output channels.
  const Index pixels = grad.size[0] * grad.size[2] * grad.size[3], pitch = problem.pitch();
  const Index vectors = ceil_div(outputs, kLanes), part_size = outputs * pitch + vectors;
  const Index parts = std::clamp<Index>(pixels / (8 * kBlock), 1, threads);
  const Index groups = std::min(vectors, threads / parts);
  const auto sums = scratch<Vec>(parts * part_size);
  const bool winograd = suits_winograd(grad_weight, stride, padding, grad);
  const Index places = winograd ? count_tiles(grad) : pixels;
  parallel_for(parts * groups, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index part = task / groups, group = task % groups;
      const Index low = vectors * group / groups, high = vectors * (group + 1) / groups;
      const Index channel = low * kLanes, count = std::min(outputs, high * kLanes) - channel;
      Vec* of_weight = &sums[part * part_size + channel * pitch];
      Vec* of_bias = &sums[part * part_size + outputs * pitch + low];
      std::fill_n(of_weight, count * pitch, Vec{});
      std::fill_n(of_bias, high - low, Vec{});
      const Index start = places * part / parts, end = places * (part + 1) / parts;
      if (!grad_bias) of_bias = nullptr;
      if (winograd) {
        winograd_weight_gradient(slice(grad, 1, channel, channel + count), x, start, end,
                                 problem.as_weight(of_weight, count), of_bias);
      } else {
        add_pixels(problem, start, end, channel, count, of_weight, of_bias);
      }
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
        store(grad_weight.at(output) + column.row * run + column.offset, over_parts(place++),
              column.lanes);
      }
    }
  });
  for (Index j = 0; grad_bias && j < vectors; ++j) {
    store(grad_bias.data + j * kLanes, over_parts(outputs * pitch + j),
          lanes_from(j * kLanes, outputs));
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
