// multi_kernel_depthwise_conv2d: merge the branches, convolve once, slice the merged gradient.
#include "channel_block.h"
#include "cpu/kernels.h"
#include "depthwise_direct.h"
#include "depthwise_rows.h"
#include "depthwise_spectral.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Cuts the work into tasks: a band of rows of one channel block of one image.
struct Bands {
  Index height, blocks, rows, per_image, tasks;
  std::optional<RowPieces> spectral;

  Bands(const View& map, const DepthwisePlan& plan, bool direct_sums, int threads)
      : height(map.size[2]),
        blocks(count_blocks(map)),
        spectral(direct_sums ? std::nullopt : RowPieces::choose(plan, map.size[3])) {
    constexpr Index kCacheBytes = 256 << 10;
    const Index planes = map.size[0] * blocks;
    const Index held = spectral ? spectral->length / 2 : map.size[3] + 2 * plan.halo_x;
    const Index fitting = kCacheBytes / sizeof(Vec) / held;
    // A band much thinner than its halo would spend its time copying the halo.
    const Index for_cache = ceil_div(height, std::max({fitting, 4 * plan.halo_y, Index{8}}));
    const Index for_threads = std::min(ceil_div(threads, planes), ceil_div(height, 4));
    rows = ceil_div(height, std::max(for_cache, for_threads));
    per_image = ceil_div(height, rows);
    tasks = planes * per_image;
  }

  ChannelBlock block(Index task) const {
    return {task / blocks / per_image, task % blocks * kLanes};
  }
  std::optional<SpectralBand> spectral_band(const DepthwisePlan& plan, bool for_taps) const {
    if (!spectral) return {};
    return std::make_optional<SpectralBand>(plan.passes[0], *spectral, rows, for_taps);
  }
  Index top(Index task) const { return task / blocks % per_image * rows; }
  Index bottom(Index task) const { return std::min(height, top(task) + rows); }
};

// A band with its halo, read row by row just ahead of its use.
class PaddedBand {
 public:
  PaddedBand(const View& map, const DepthwisePlan& plan, const Bands& bands)
      : map_(map),
        halo_y_(plan.halo_y),
        halo_x_(plan.halo_x),
        pitch_(map.size[3] + halo_x_) {  // Neighbouring rows share the zeros between them.
    const Index rows = std::min(map.size[2], bands.rows + 2 * halo_y_);
    pixels_ = scratch<Vec>(rows * pitch_ + halo_x_);
    for (Index y = 0; y <= rows; ++y) std::fill_n(&pixels_[0] + y * pitch_, halo_x_, Vec{});
  }

  void start(ChannelBlock block, Index top) {
    block_ = block;
    first_row_ = next_row_ = std::max<Index>(0, top - halo_y_);
  }

  Window window(Index y) {
    const Index height = map_.size[2];
    for (; next_row_ < std::min(height, y + halo_y_ + 1); ++next_row_) {
      block_.read_row(map_, next_row_, row(next_row_));
    }
    return {row(y), pitch_, map_.size[3], y, height - 1 - y};
  }

 private:
  const View& map_;
  const Index halo_y_, halo_x_, pitch_;
  std::unique_ptr<Vec[]> pixels_;
  ChannelBlock block_{};
  Index first_row_ = 0, next_row_ = 0;

  Vec* row(Index y) { return &pixels_[(y - first_row_) * pitch_ + halo_x_]; }
};

// A (C, 1, kh, kw) weight as a map of one row, which ChannelBlock can move. It is contiguous.
View as_row(const View& weight) {
  const Index taps = weight.size[2] * weight.size[3];
  return {weight.data, {1, weight.size[0], 1, taps}, {0, taps, 0, 1}};
}

// The taps of all passes, for one channel block after another.
std::unique_ptr<Vec[]> merge_taps(const DepthwisePlan& plan, const Views& weights, bool identity,
                                  bool flipped, int threads) {
  const Index blocks = ceil_div(weights[0].size[0], kLanes);
  auto merged = scratch<Vec>(blocks * plan.taps);
  parallel_for(blocks, threads, [&](Index first, Index last) {
    std::fill(&merged[0] + first * plan.taps, &merged[0] + last * plan.taps, Vec{});
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const View row = as_row(weights[i]);
      const auto branch = scratch<Vec>(row.size[3]);
      for (Index block = first; block < last; ++block) {
        ChannelBlock{0, block * kLanes}.read_row(row, 0, branch.get());
        plan.for_each_tap(i, weights[i], flipped, [&](Index y, Index x, Index tap) {
          merged[block * plan.taps + tap] += branch[y * weights[i].size[3] + x];
        });
      }
    }
    for (Index block = first; identity && block < last; ++block) {
      merged[block * plan.taps + plan.centre_tap()] += 1.0f;
    }
  });
  return merged;
}

void convolve(const DepthwisePlan& plan, const Window& window, const Vec* taps, Vec bias,
              Vec* out) {
  std::fill_n(out, window.width, bias);
  for (const Stencil& pass : plan.passes) convolve_row(window, pass, taps, out);
}

// Adds up the tasks' gradients (each: flipped taps, then the bias) and deals them to the branches.
void write_parameter_gradients(const DepthwisePlan& plan, const Bands& bands, Vec* partial,
                               const Views& grad_weights, const Views& grad_biases, int threads) {
  const Index entries = plan.taps + 1;
  parallel_for(bands.blocks, threads, [&](Index first, Index last) {
    for (Index index = first; index < last; ++index) {
      // Pairwise, so that rounding does not grow with the batch.
      for (Index gap = bands.blocks; gap < bands.tasks; gap *= 2) {
        for (Index task = index; task + gap < bands.tasks; task += 2 * gap) {
          Vec* into = partial + task * entries;
          for (Index i = 0; i < entries; ++i) into[i] += into[gap * entries + i];
        }
      }
      const Vec* total = partial + index * entries;
      const ChannelBlock block{0, index * kLanes};
      for (const View& bias : grad_biases) block.write_row(bias, 0, total + plan.taps);
      for (std::size_t i = 0; i < grad_weights.size(); ++i) {
        const View row = as_row(grad_weights[i]);
        std::vector<Vec> branch(row.size[3]);
        plan.for_each_tap(i, grad_weights[i], true, [&](Index y, Index x, Index tap) {
          branch[y * grad_weights[i].size[3] + x] = total[tap];
        });
        block.write_row(row, 0, branch.data());
      }
    }
  });
}

}  // namespace

void depthwise_forward(View x, const Views& weights, const std::vector<Index>& dilations,
                       const Views& biases, bool identity, bool direct_sums, View out,
                       int threads) {
  const DepthwisePlan plan(x, weights, dilations);
  const auto taps = merge_taps(plan, weights, identity, false, threads);
  std::vector<Vec> bias(count_blocks(x));
  for (std::size_t i = 0; i < bias.size(); ++i) {
    for (const View& term : biases)
      bias[i] += ChannelBlock{0, Index(i) * kLanes}.read_scalars(term);
  }
  if (convolve_directly(plan, x, taps.get(), bias.data(), out, threads)) return;

  const Bands bands(x, plan, direct_sums, threads);
  parallel_for(bands.tasks, threads, [&](Index first, Index last) {
    auto spectral = bands.spectral_band(plan, false);
    PaddedBand input(x, plan, bands);
    const auto row = scratch<Vec>(x.size[3]);
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block = bands.block(task);
      const Vec* block_taps = &taps[block.channel / kLanes * plan.taps];
      const Vec block_bias = bias[block.channel / kLanes];
      if (spectral && spectral->run(x, block, bands.top(task), bands.bottom(task), block_taps,
                                    block_bias, out, {}, nullptr)) {
        continue;
      }
      input.start(block, bands.top(task));
      for (Index y = bands.top(task), end = bands.bottom(task); y < end; ++y) {
        convolve(plan, input.window(y), block_taps, block_bias, row.get());
        block.write_row(out, y, row.get());
      }
    }
  });
}

// Both gradients slide over the padded output gradient, with the taps flipped.
void depthwise_backward(View grad, View x, const Views& weights,
                        const std::vector<Index>& dilations, bool identity, bool direct_sums,
                        View grad_x, const Views& grad_weights, const Views& grad_biases,
                        int threads) {
  const DepthwisePlan plan(x, weights, dilations);
  const Bands bands(x, plan, direct_sums, threads);
  const bool for_parameters = !grad_weights.empty();
  const Index width = x.size[3], entries = for_parameters ? plan.taps + 1 : 0;
  const auto taps = grad_x ? merge_taps(plan, weights, identity, true, threads) : nullptr;
  const auto partial = scratch<Vec>(bands.tasks * entries);
  parallel_for(bands.tasks, threads, [&](Index first, Index last) {
    auto spectral = bands.spectral_band(plan, for_parameters);
    PaddedBand padded_grad(grad, plan, bands);
    const auto row = scratch<Vec>(width);
    for (Index task = first; task < last; ++task) {
      const ChannelBlock block = bands.block(task);
      Vec* sums = partial.get() + task * entries;
      const Vec* block_taps = grad_x ? &taps[block.channel / kLanes * plan.taps] : nullptr;
      if (spectral && spectral->run(grad, block, bands.top(task), bands.bottom(task), block_taps,
                                    Vec{}, grad_x, for_parameters ? x : View{}, sums)) {
        continue;
      }
      std::fill_n(sums, entries, Vec{});
      padded_grad.start(block, bands.top(task));
      for (Index y = bands.top(task), end = bands.bottom(task); y < end; ++y) {
        const Window window = padded_grad.window(y);
        if (grad_x) {
          convolve(plan, window, block_taps, Vec{}, row.get());
          block.write_row(grad_x, y, row.get());
        }
        if (for_parameters) {
          block.read_row(x, y, row.get());
          for (const Stencil& pass : plan.passes) correlate_row(window, pass, row.get(), sums);
          sums[plan.taps] += std::accumulate(window.centre, window.centre + width, Vec{});
        }
      }
    }
  });
  if (for_parameters) {
    write_parameter_gradients(plan, bands, partial.get(), grad_weights, grad_biases, threads);
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
