// multi_kernel_depthwise_conv2d: merge the branches, convolve once, slice the merged gradient.
#include "channel_block.h"
#include "cpu/kernels.h"
#include "depthwise_buffered.h"
#include "depthwise_direct.h"
#include "depthwise_spectral.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Cuts the work into tasks: a band of rows of one channel block of one image.
struct Bands {
  Index height, blocks, rows, per_image, tasks;
  Packing packing;
  std::optional<RowPieces> spectral;

  Bands(const View& map, const DepthwisePlan& plan, Packing packing, bool direct_sums, int threads)
      : height(map.size[2]), blocks(count_blocks(map)), packing(packing) {
    if (!direct_sums) {
      spectral = RowPieces::choose(plan, map.size[3], packing.cost(plan, map) / blocks);
    }
    constexpr Index kCacheBytes = 256 << 10, kLeastRows = 4;
    const Index held =
        spectral ? spectral->length / 2 : packing.vectors_in_row(map.size[3] + 2 * plan.halo_x);
    const Index fitting = kCacheBytes / sizeof(Vec) / held;
    // A band much thinner than its halo would spend its time copying the halo.
    per_image = ceil_div(height, std::max({fitting, 4 * plan.halo_y, Index{kLongestTile}}));
    // A flat block's work goes by its channels, so only whole images are sure to be equal.
    const Index equals = map.size[0] * (packing.flat && map.size[1] % kLanes ? 1 : blocks);
    while (!is_fair(equals * per_image, threads) && per_image < ceil_div(height, kLeastRows)) {
      ++per_image;
    }
    rows = ceil_div(height, per_image);
    tasks = map.size[0] * blocks * per_image;
  }

  // Whether threads that share these equal tasks are idle for at most an eighth of the time.
  static bool is_fair(Index tasks, int threads) {
    return 8 * tasks >= 7 * ceil_div(tasks, threads) * threads;
  }

  Band operator[](Index task) const {
    const Index index = task / blocks % per_image;
    const ChannelBlock block{task / blocks / per_image, task % blocks * kLanes, spectral ? 2 : 0};
    return {block, height * index / per_image, height * (index + 1) / per_image};
  }
};

// A (C, 1, kh, kw) weight as a map of one row, which ChannelBlock can move. It is contiguous.
View as_row(const View& weight) {
  const Index taps = weight.size[2] * weight.size[3];
  return {weight.data, {1, weight.size[0], 1, taps}, {0, taps, 0, 1}};
}

// The table of one channel block after another.
std::unique_ptr<Vec[]> merge_taps(const DepthwisePlan& plan, const Views& weights,
                                  const Views& biases, bool identity, bool flipped, int threads) {
  const Index blocks = ceil_div(weights[0].size[0], kLanes), entries = plan.entries();
  auto merged = scratch<Vec>(blocks * entries);
  parallel_for(blocks, threads, [&](Index first, Index last) {
    std::fill(&merged[0] + first * entries, &merged[0] + last * entries, Vec{});
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const View row = as_row(weights[i]);
      const auto branch = scratch<Vec>(row.size[3]);
      for (Index block = first; block < last; ++block) {
        ChannelBlock{0, block * kLanes}.read_row(row, 0, branch.get());
        plan.for_each_tap(i, weights[i], flipped, [&](Index y, Index x, Index tap) {
          merged[block * entries + tap] += branch[y * weights[i].size[3] + x];
        });
      }
    }
    for (Index block = first; block < last; ++block) {
      Vec* table = &merged[block * entries];
      if (identity) table[plan.centre_tap()] += 1.0f;
      for (const View& bias : biases) {
        table[plan.taps] += ChannelBlock{0, block * kLanes}.read_scalars(bias);
      }
    }
  });
  return merged;
}

// out = map * tables, if there is an `out`. If there is an `other`, each task's table in `sums`
// gets its correlation with the map, and the map's sum.
void run_bands(const DepthwisePlan& plan, const Bands& bands, const View& map, const Vec* tables,
               const View& out, const View& other, Vec* sums, int threads) {
  parallel_for(bands.tasks, threads, [&](Index first, Index last) {
    std::optional<SpectralBand> spectral;
    if (bands.spectral) spectral.emplace(plan.passes[0], *bands.spectral, bands.rows, bool(other));
    BufferedBand buffered(plan, bands.packing, bands.rows, map, out, other);
    for (Index task = first; task < last; ++task) {
      const Band band = bands[task];
      const Vec* taps = out ? tables + band.block.channel / kLanes * plan.entries() : nullptr;
      Vec* own_sums = other ? sums + task * plan.entries() : nullptr;
      if (spectral &&
          spectral->run(map, band.block, band.top, band.bottom, taps, out, other, own_sums)) {
        continue;
      }
      buffered.run(band, bands[std::min(task + 1, last - 1)], taps, own_sums);
    }
  });
}

// Adds up the tasks' gradients (each: flipped taps, then the bias) and deals them to the branches.
void write_parameter_gradients(const DepthwisePlan& plan, const Bands& bands, Vec* partial,
                               const Views& grad_weights, const Views& grad_biases, int threads) {
  const Index entries = plan.entries();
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
  const auto tables = merge_taps(plan, weights, biases, identity, false, threads);
  const Packing packing = Packing::choose(plan, x, out, {});
  if (!packing.flat && convolve_directly(plan, x, tables.get(), out, threads)) return;
  const Bands bands(x, plan, packing, direct_sums, threads);
  run_bands(plan, bands, x, tables.get(), out, {}, nullptr, threads);
}

// Both gradients slide over the padded output gradient, with the taps flipped.
void depthwise_backward(View grad, View x, const Views& weights,
                        const std::vector<Index>& dilations, bool identity, bool direct_sums,
                        View grad_x, const Views& grad_weights, const Views& grad_biases,
                        int threads) {
  const DepthwisePlan plan(x, weights, dilations);
  const View other = grad_weights.empty() ? View{} : x;
  const Bands bands(x, plan, Packing::choose(plan, grad, grad_x, other), direct_sums, threads);
  const auto tables = grad_x ? merge_taps(plan, weights, {}, identity, true, threads) : nullptr;
  const auto sums = scratch<Vec>(other ? bands.tasks * plan.entries() : 0);
  run_bands(plan, bands, grad, tables.get(), grad_x, other, sums.get(), threads);
  if (other) write_parameter_gradients(plan, bands, sums.get(), grad_weights, grad_biases, threads);
}

}  // namespace uavkernels::UAVKERNELS_ISA
