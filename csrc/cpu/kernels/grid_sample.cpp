// deformable_grid_sample, and the same sampling for the drop-ins.
#include "channel_samplers.h"
#include "parts.h"
#include "places.h"
#include "plane_sampler.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

enum Way { kByChannels, kByBlocks, kByPlanes };

Way fastest_way(const SampledMaps& maps, Index groups) {
  const Index channels = maps.x.channels() / groups;
  const bool are_contiguous = maps.x.has_contiguous_channels() &&
                              maps.samples.has_contiguous_channels() &&
                              (!maps.add_to || maps.add_to.has_contiguous_channels()) &&
                              (!maps.grad_x || maps.grad_x.has_contiguous_channels());
  if (are_contiguous && channels >= 4) return kByChannels;
  // A block takes as long with few channels as with many, and copies pixels that nothing samples.
  const bool copy_pays = channels >= kLanes / 4 + 2 && maps.x.pixels() <= 8 * maps.samples.pixels();
  return copy_pays ? kByBlocks : kByPlanes;
}

std::unique_ptr<Sampler> make_sampler(Way way, const SampledMaps& maps) {
  if (way == kByChannels) return std::make_unique<ChannelSampler>(maps);
  if (way == kByBlocks) return std::make_unique<BlockSampler>(maps);
  return std::make_unique<PlaneSampler>(maps);
}

// Some or all of the channels of one group.
struct Slice {
  Index group;
  Range channels;
};

// Divides each image into tasks. They divide the channels if each task copies the map or adds to
// its gradient (any sample may send gradient to any pixel), and else the samples.
class Tasks {
 public:
  Tasks(const SampledMaps& maps, const Places& places, int threads)
      : maps_(maps),
        places_(places),
        way_(fastest_way(maps, places.groups())),
        threads_(threads),
        parts_(parts_for(maps.x.images(), threads)),
        by_channels_(way_ == kByBlocks || maps.grad_x),
        is_one_sweep_(way_ != kByBlocks && maps.x.has_contiguous_channels()) {
    const Index groups = places.groups(), channels = maps.x.channels() / groups;
    const Index step = is_one_sweep_ ? kCacheLine : way_ == kByBlocks ? kLanes : 1;
    swept_ = is_one_sweep_ ? maps.x.channels() : way_ == kByBlocks ? kLanes : kPlanesAtOnce;
    const Index steps = ceil_div(channels, step);
    cuts_ = by_channels_ ? std::min(steps, parts_for(groups, parts_)) : 1;
    for (Index group = 0; group < groups; ++group) {
      const auto edge = [&](Index cut) {
        return group * channels + std::min(channels, steps * cut / cuts_ * step);
      };
      for (Index cut = 0; cut < cuts_; ++cut) {
        slices_.push_back({group, {edge(cut), edge(cut + 1)}});
      }
    }
  }

  Index slices_in_a_group() const { return cuts_; }
  bool spans_whole_groups() const { return cuts_ == 1 && slices_[0].channels.size() <= swept_; }

  // Calls visit(sampler, span, slice, is_first) for all samples and channels. `is_first` says that
  // the span's channels begin the slice, whose others come later.
  template <typename Visit>
  void for_each_span(const Visit& visit) const {
    parallel_for(maps_.x.images() * parts_, threads_, [&](Index first, Index last) {
      const std::unique_ptr<Sampler> sampler = make_sampler(way_, maps_);
      for (Index task = first; task < last; ++task) {
        Range slices{0, static_cast<Index>(slices_.size())}, samples{0, maps_.samples.pixels()};
        if (by_channels_) {
          slices = part_of(slices.last, task % parts_, 1);
        } else {
          samples = part_of(samples.last, task % parts_, kLanes);
        }
        for_each_sweep(slices, [&](Range swept, Range channels) {
          sweep(*sampler, task / parts_, swept, channels, samples, visit);
        });
      }
    });
  }

 private:
  static constexpr Index kPlanesAtOnce = 5;

  const SampledMaps& maps_;
  const Places& places_;
  Way way_;
  int threads_;
  Index parts_, cuts_, swept_;  // Tasks in an image, slices in a group, channels in a sweep.
  bool by_channels_, is_one_sweep_;
  std::vector<Slice> slices_;

  // One task's share of `all` things, in whole steps.
  Range part_of(Index all, Index part, Index step) const {
    const auto edge = [&](Index i) {
      return std::min(all, ceil_div(all, step) * i / parts_ * step);
    };
    return {edge(part), edge(part + 1)};
  }

  // Follows the map's order in memory: all channels at once if they are contiguous, else a few.
  template <typename Visit>
  void for_each_sweep(Range slices, const Visit& visit) const {
    for (Index i = slices.first; i < slices.last;) {
      const Index end = is_one_sweep_ ? slices.last : i + 1;
      const Range channels{slices_[i].channels.first, slices_[end - 1].channels.last};
      for (Index c = channels.first; c < channels.last; c += swept_) {
        visit(Range{i, end}, Range{c, std::min(c + swept_, channels.last)});
      }
      i = end;
    }
  }

  template <typename Visit>
  void sweep(Sampler& sampler, Index image, Range slices, Range channels, Range samples,
             const Visit& visit) const {
    // The slices take turns at a span, whose floats should stay in the first-level cache.
    constexpr Index kSpanFloats = 4096, kPreparedAtOnce = 64;
    const Index vectors =
        std::clamp<Index>(kSpanFloats / kLanes / channels.size(), 1, Span::kMostVectors);
    const Index pixels = maps_.x.pixels();
    Index prepared = 0;
    const auto prepare = [&](Index needed) {
      const Index end = std::min(pixels, ceil_div(needed, kPreparedAtOnce) * kPreparedAtOnce);
      if (end > prepared) sampler.prepare(image, channels, {std::exchange(prepared, end), end});
    };
    Cells cells[Span::kMostVectors];
    for (Index first = samples.first; first < samples.last; first += vectors * kLanes) {
      const Range spanned{first, std::min(first + vectors * kLanes, samples.last)};
      for (Index i = slices.first; i < slices.last; ++i) {
        const Slice& slice = slices_[i];
        prepare(places_.find_cells(image, slice.group, spanned, cells) + 1);
        const Range own{std::max(channels.first, slice.channels.first),
                        std::min(channels.last, slice.channels.last)};
        visit(sampler, Span{image, own, spanned, cells}, i, own.first == slice.channels.first);
      }
    }
    if (!maps_.grad_x) return;
    prepare(pixels);
    sampler.finish_gradient(image, channels);
  }
};

void sample(View x, View at, View gate, int units, int padding, View add_to, View out,
            int threads) {
  const SampledMaps maps{{x, threads}, {out, threads}, {add_to, threads}, {{}, threads}};
  const Places places(x, at, gate, units, padding, threads);
  Tasks(maps, places, threads).for_each_span([](Sampler& sampler, const Span& span, Index, bool) {
    sampler.sample(span);
  });
  maps.samples.write_back(threads);
}

// Does a span's backward pass, and writes or adds its samples' gradients to `found`.
void differentiate(Sampler& sampler, const Span& span, bool adds, SampleGradient* found) {
  Corners<Vec> dots[Span::kMostVectors];
  sampler.differentiate(span, dots);
  span.for_each_vector([&](Index i, Range) {
    const SampleGradient own = span.cells[i].gradient(dots[i]);
    found[i] = adds ? found[i] + own : own;
  });
}

// For gradients of the places and the gate that several sweeps or tasks add to.
void differentiate_in_shares(const SampledMaps& maps, const Places& places, const Tasks& tasks,
                             const FlatMap& to_places, const FlatMap& to_gate, int threads) {
  const Index samples = maps.samples.pixels(), vectors = ceil_div(samples, kLanes);
  const Index groups = places.groups(), cuts = tasks.slices_in_a_group();
  const auto shares = scratch<SampleGradient>(maps.x.images() * groups * cuts * vectors);
  const auto shares_of = [&](Index image, Index slice, Index sample) {
    return &shares[(image * groups * cuts + slice) * vectors + sample / kLanes];
  };
  tasks.for_each_span([&](Sampler& sampler, const Span& span, Index slice, bool is_first) {
    differentiate(sampler, span, !is_first, shares_of(span.image, slice, span.samples.first));
  });

  const Index spans = ceil_div(samples, Span::kMostSamples);
  parallel_for(maps.x.images() * spans, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index image = task / spans, start = task % spans * Span::kMostSamples;
      const Range spanned{start, std::min(start + Span::kMostSamples, samples)};
      Vec gate_sums[Span::kMostVectors] = {};
      for (Index group = 0; group < groups; ++group) {
        SampleGradient* total = shares_of(image, group * cuts, start);
        for (Index i = 0; i * kLanes < spanned.size(); ++i) {
          for (Index cut = 1; cut < cuts; ++cut) total[i] = total[i] + total[cut * vectors + i];
          gate_sums[i] += total[i].scale;
        }
        places.write_gradient(image, group, spanned, total, to_places);
      }
      for (Index i = 0; to_gate && i < spanned.size(); i += kLanes) {
        to_gate.strand(image, 0, start)
            .write(i, gate_sums[i / kLanes], lanes_from(i, spanned.size()));
      }
    }
  });
}

}  // namespace

void resample_forward(View x, View at, View gate, int units, int padding, View out, int threads) {
  sample(x, at, gate, units, padding, {}, out, threads);
}

void resample_backward(View grad, View x, View at, View gate, int units, int padding, View grad_x,
                       View grad_places, View grad_gate, int threads) {
  const SampledMaps maps{{x, threads}, {grad, threads}, {{}, threads}, {grad_x, threads}};
  const Places places(x, at, gate, units, padding, threads);
  const Tasks tasks(maps, places, threads);
  const FlatMap to_places(grad_places, threads), to_gate(grad_gate, threads);
  if (to_gate || !tasks.spans_whole_groups()) {
    return differentiate_in_shares(maps, places, tasks, to_places, to_gate, threads);
  }
  tasks.for_each_span([&](Sampler& sampler, const Span& span, Index group, bool) {
    SampleGradient found[Span::kMostVectors];
    differentiate(sampler, span, false, found);
    places.write_gradient(span.image, group, span.samples, found, to_places);
  });
}

void grid_sample_forward(View x, View offsets, View gate, View add_to, View out, int threads) {
  sample(x, offsets, gate, kFromOwnPixel, kZeros, add_to, out, threads);
}

void grid_sample_backward(View grad, View x, View offsets, View gate, View grad_x,
                          View grad_offsets, View grad_gate, int threads) {
  resample_backward(grad, x, offsets, gate, kFromOwnPixel, kZeros, grad_x, grad_offsets, grad_gate,
                    threads);
}

}  // namespace uavkernels::UAVKERNELS_ISA
