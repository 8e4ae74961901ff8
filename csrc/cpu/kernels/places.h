// Turns the places at which a map is sampled into its cells, and their gradients back.
#pragma once

#include <new>

#include "bilinear.h"
#include "flat_map.h"

namespace uavkernels::UAVKERNELS_ISA {

// Converts one axis. The steps round as those of torch's grid_sample do, so that a place beside a
// whole pixel lands in the same cell.
class Axis {
 public:
  Axis(Index size, int units, int padding)
      : is_in_pixels_(units == kPixels || units == kFromOwnPixel),
        padding_(padding),
        last_(static_cast<float>(size - 1)),
        start_(units == kEdgeToEdge ? -0.5f : 0.0f),
        span_(units == kEdgeToEdge ? static_cast<float>(size) : last_) {}

  struct Converted {
    Vec pixels, slope;  // The slope is their derivative by the places.
  };

  Converted convert(Vec places) const {
    if (is_in_pixels_) return {places, splat(1)};
    Vec slope = splat(span_ / 2), pixels = multiply_add(places + 1, slope, splat(start_));
    if (padding_ == kReflection && span_ > 0) {
      const float period = 2 * span_;
      const Vec distance = pixels - start_, length = distance < 0 ? -distance : distance;
      const Vec periods = length / period;  // From 2^23 on, it is a whole number already.
      const Vec whole = periods < 0x1p23f ? to_floats(truncate(periods)) : periods;
      const Vec within = multiply_add(whole, splat(-period), length);
      const Vec mirrored = period - within;
      slope = (within > mirrored) ^ (distance < 0) ? -slope : slope;
      pixels = smaller(within, mirrored) + start_;
    }
    if (padding_ != kZeros) {
      slope = (pixels > 0) & (pixels < last_) ? slope : Vec{};
      pixels = smaller(larger(pixels, Vec{}), splat(last_));
    }
    return {pixels, slope};
  }

  Coordinates coordinates(Vec places, IntVec origin) const {
    const Vec pixels = convert(places).pixels;
    Coordinates found(pixels, origin);
    // As in torch, a grid's NaN or infinity that no padding has caught gives a NaN sample.
    if (!is_in_pixels_) found.fraction += pixels - pixels;
    return found;
  }

 private:
  bool is_in_pixels_;
  int padding_;
  float last_, start_, span_;
};

// The x and y channels of one group.
class PairStrand {
 public:
  PairStrand(const FlatMap& map, Index image, Index group, Index first)
      : x_(map.strand(image, 2 * group, first)),
        y_(map.strand(image, 2 * group + 1, first)),
        take_turns_(x_.step == 2 && y_.data == x_.data + 1) {}

  Pairs read(Index i, int count) const {
    x_.prefetch_after(i);
    y_.prefetch_after(i + kLanes / 2);
    if (take_turns_) return load_pairs(x_.data + 2 * i, count);
    return {x_.read(i, count), y_.read(i, count)};
  }

  void write(Index i, Pairs pairs, int count) const {
    if (take_turns_) return store_pairs(x_.data + 2 * i, pairs, count);
    x_.write(i, pairs[0], count);
    y_.write(i, pairs[1], count);
  }

 private:
  Strand x_, y_;
  bool take_turns_;
};

// An (x, y) for each sample of each group of channels, and a gate that the groups share.
class Places {
 public:
  Places(const View& map, const View& places, const View& gate, int units, int padding, int threads)
      : places_(places, threads),
        gate_(gate, threads),
        height_(static_cast<int>(map.size[2])),
        width_(static_cast<int>(map.size[3])),
        is_relative_(units == kFromOwnPixel),
        across_(width_, units, padding),
        down_(height_, units, padding) {}

  Index groups() const { return places_.channels() / 2; }

  // Fills in the cells of these samples, kLanes in each, and returns the last pixel among them.
  __attribute__((flatten, noinline)) Index find_cells(Index image, Index group, Range samples,
                                                      Cells* cells) const {
    const Axis across = across_, down = down_;
    const PairStrand places(places_, image, group, samples.first);
    const Strand gate = gate_strand(image, samples.first);
    const int width = width_, first = static_cast<int>(samples.first);
    const IntVec heights = height_ + IntVec{}, widths = width + IntVec{};
    const bool is_relative = is_relative_;
    IntVec column{}, row{}, last{};
    if (is_relative) column = first % width + kLaneNumbers, row += first / width;
    const auto later = [](IntVec a, IntVec b) { return a > b ? a : b; };
    for_each_vector(samples.size(), [&](Index i, int count) {
      for (int passed = 0; is_relative && passed < kLanes; passed += width) {
        const IntVec is_in_next_row = column >= widths;
        column -= is_in_next_row & widths;
        row -= is_in_next_row;
      }
      const auto [x, y] = places.read(i, count);
      const Cells* found =
          new (cells++) Cells(across.coordinates(x, column), down.coordinates(y, row), heights,
                              widths, gate.read(i, count));
      const Corners<IntVec>& pixels = found->pixels;
      last = later(last, later(later(pixels[0], pixels[1]), later(pixels[2], pixels[3])));
      if (is_relative) column += kLanes;
    });
    return fold_lanes(last, later);
  }

  // From the gradients of these samples, kLanes in each, to that of their places.
  __attribute__((flatten, noinline)) void write_gradient(Index image, Index group, Range samples,
                                                         const SampleGradient* found,
                                                         const FlatMap& grad_places) const {
    const Axis across = across_, down = down_;
    const PairStrand places(places_, image, group, samples.first),
        to(grad_places, image, group, samples.first);
    const Strand gate = gate_strand(image, samples.first);
    for_each_vector(samples.size(), [&](Index i, int count) {
      const auto [x, y] = places.read(i, count);
      const Vec scale = gate.read(i, count);
      to.write(i,
               {scale * found[i / kLanes].x * across.convert(x).slope,
                scale * found[i / kLanes].y * down.convert(y).slope},
               count);
    });
  }

 private:
  FlatMap places_, gate_;
  int height_, width_;
  bool is_relative_;
  Axis across_, down_;

  Strand gate_strand(Index image, Index sample) const {
    static float open = 1;
    return gate_ ? gate_.strand(image, 0, sample) : Strand{&open, 0};
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
