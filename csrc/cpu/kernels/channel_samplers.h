// The samplers whose lanes are channels.
#pragma once

#include "channel_block.h"
#include "sampler.h"

namespace uavkernels::UAVKERNELS_ISA {

// For maps whose channels are all contiguous.
class ChannelSampler : public Sampler {
 public:
  explicit ChannelSampler(const SampledMaps& maps)
      : Sampler(maps), zeros_(maps.x.channels()), unused_(maps.x.channels()) {}

  __attribute__((flatten)) void sample(const Span& span) override {
    const Pixels map = pixels_of(maps_.x, span, zeros_),
                 out = pixels_of(maps_.samples, span, unused_);
    const Pixels addend =
        maps_.add_to ? pixels_of(maps_.add_to, span, zeros_) : Pixels{map.spare, 0, nullptr};
    const Index channels = span.channels.size(), ahead = kRowsAhead * maps_.x.width();
    const Cells* cells = span.cells;
    span.for_each_vector([&](Index vector, Range samples) {
      for (Index i = samples.first; i < samples.last; ++i) {
        const Sample sample(cells[vector], i - samples.first, map);
        for_each_channels(channels, [&](Index c, int count) {
          if (c % kCacheLine == 0) {
            __builtin_prefetch(map.at(i + ahead) + c, 0, 2);
            __builtin_prefetch(addend.at(i + kPixelsAhead) + c, 0, 2);
            __builtin_prefetch(out.at(i + kPixelsAhead) + c, 1, 2);
          }
          store_channels(out.at(i) + c,
                         load_channels(addend.at(i) + c, count) + sample.read(c, count), count);
        });
      }
    });
  }

  __attribute__((flatten)) void differentiate(const Span& span, Corners<Vec>* sums) override {
    const Pixels map = pixels_of(maps_.x, span, zeros_),
                 grad = pixels_of(maps_.samples, span, zeros_);
    const Pixels grad_map = maps_.grad_x ? pixels_of(maps_.grad_x, span, unused_) : Pixels{};
    const Index channels = span.channels.size(), ahead = kRowsAhead * maps_.x.width();
    span.for_each_vector([&](Index vector, Range samples) {
      Dots dots;
      for (Index i = samples.first; i < samples.last; ++i) {
        for (Index c = 0; c < channels; c += kCacheLine) {
          __builtin_prefetch(map.at(i + ahead) + c, 0, 2);
          __builtin_prefetch(grad.at(i + kPixelsAhead) + c, 0, 2);
        }
        dots.differentiate(span.cells[vector], i - samples.first, grad.at(i), channels, map,
                           grad_map);
      }
      sums[vector] = dots.sums(samples.size());
    });
  }

 private:
  // Offsets are mostly small, but scatter the first reads of a row too much for the processor to
  // see them coming.
  static constexpr Index kRowsAhead = 3;
  static constexpr Index kPixelsAhead = 16;  // In the other maps, at which the groups take turns.

  std::vector<float> zeros_, unused_;

  static Pixels pixels_of(const FlatMap& map, const Span& span, std::vector<float>& spare) {
    return {map.at(span.image, span.channels.first), map.step(), spare.data()};
  }
};

// For many channels in any layout. It copies kLanes of them side by side, and samples the copy.
class BlockSampler : public Sampler {
 public:
  explicit BlockSampler(const SampledMaps& maps)
      : Sampler(maps),
        block_(scratch<Vec>(maps.x.pixels() + 1)),
        grad_block_(maps.grad_x ? scratch<Vec>(maps.x.pixels() + 1) : nullptr) {
    block_[0] = Vec{};
    if (grad_block_) grad_block_[0] = Vec{};
  }

  void prepare(Index image, Range channels, Range pixels) override {
    kBlock.read_row(maps_.x.row(image, channels, pixels), 0, &block_[1 + pixels.first]);
    if (grad_block_) std::fill_n(&grad_block_[1 + pixels.first], pixels.size(), Vec{});
  }

  void sample(const Span& span) override {
    const Pixels map = as_pixels(block_.get());
    const bool adds = static_cast<bool>(maps_.add_to);
    Vec row[Span::kMostSamples];
    if (adds) kBlock.read_row(maps_.add_to.row(span.image, span.channels, span.samples), 0, row);
    for (std::size_t i = 0, count = span.samples.size(); i < count; ++i) {
      const Vec sample = Sample(span.cells[i / kLanes], i % kLanes, map).read(0, kLanes);
      row[i] = adds ? row[i] + sample : sample;
    }
    kBlock.write_row(maps_.samples.row(span.image, span.channels, span.samples), 0, row);
  }

  void differentiate(const Span& span, Corners<Vec>* sums) override {
    Vec row[Span::kMostSamples];
    kBlock.read_row(maps_.samples.row(span.image, span.channels, span.samples), 0, row);
    // A map that is expanded over its channels is read into every lane, also past the last channel.
    const IntVec is_channel = kLaneNumbers < static_cast<int>(span.channels.size());
    for (Index i = 0; span.channels.size() < kLanes && i < span.samples.size(); ++i) {
      row[i] = is_channel ? row[i] : Vec{};
    }
    span.for_each_vector([&](Index vector, Range samples) {
      sums[vector] = differentiate(span.cells[vector], row + vector * kLanes, samples.size());
    });
  }

  void finish_gradient(Index image, Range channels) override {
    kBlock.write_row(maps_.grad_x.row(image, channels, {0, maps_.x.pixels()}), 0, &grad_block_[1]);
  }

 private:
  static constexpr ChannelBlock kBlock{0, 0};

  std::unique_ptr<Vec[]> block_, grad_block_;  // The spare pixel comes first.

  static Pixels as_pixels(Vec* block) {
    if (!block) return {nullptr, kLanes, nullptr};
    return {reinterpret_cast<float*>(block + 1), kLanes, reinterpret_cast<float*>(block)};
  }

  __attribute__((flatten)) Corners<Vec> differentiate(const Cells& cells, const Vec* grads,
                                                      int count) {
    const Pixels map = as_pixels(block_.get()), grad_map = as_pixels(grad_block_.get());
    Dots dots;
    for (int lane = 0; lane < count; ++lane) {
      dots.differentiate(cells, lane, reinterpret_cast<const float*>(grads + lane), kLanes, map,
                         grad_map);
    }
    return dots.sums(count);
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
