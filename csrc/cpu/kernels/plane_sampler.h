// The sampler whose lanes are samples. It is for few channels or few samples, in any layout.
#pragma once

#include "runs.h"
#include "sampler.h"

namespace uavkernels::UAVKERNELS_ISA {

// The top or the bottom corners of kLanes cells. Each cell's two are reached as a pair of
// neighbouring pixels that both exist, though at the map's edge they may not both be corners.
class Edge {
 public:
  void place(IntVec left, IntVec right, int pixels, bool is_inside) {
    is_inside_ = is_inside;
    starts_ = left;
    if (is_inside) return;
    // With both outside, each lane takes a pair of its own, so that no addition waits for another.
    const IntVec start = left >= 0 ? left : right >= 0 ? right : 2 * kLaneNumbers;
    const IntVec last = std::max(pixels - 2, 0) + IntVec{};
    starts_ = start > last ? last : start;
    is_[0][0] = left == starts_, is_[0][1] = left == starts_ + 1;
    is_[1][0] = right == starts_, is_[1][1] = right == starts_ + 1;
  }

  // Returns the left and the right corners, with zeros outside the map.
  Pairs read(Strand plane) const {
    constexpr auto kHalves = std::make_integer_sequence<int, kHalf>{};
    const Pairs pair = plane.step == 1 ? fetch(plane.data, kHalves) : fetch_apart(plane, kHalves);
    if (is_inside_) return pair;
    return {pick(pair, is_[0][0], is_[0][1]), pick(pair, is_[1][0], is_[1][1])};
  }

  // Turns what the left and right corners get into what the pair's two pixels get.
  Pairs by_pixel(Pairs corners) const {
    if (is_inside_) return corners;
    return {pick(corners, is_[0][0], is_[1][0]), pick(corners, is_[0][1], is_[1][1])};
  }

  Index start(int lane) const { return reinterpret_cast<const int*>(&starts_)[lane]; }

 private:
  static constexpr int kHalf = kLanes / 2;
  using Doubles = double __attribute__((vector_size(sizeof(Vec))));

  IntVec starts_, is_[2][2];  // Whether the left or right corner is the first or second pixel.
  bool is_inside_;            // All the corners are, so the pair is just them.

  static Vec pick(Pairs pair, IntVec first, IntVec second) {
    return Vec((IntVec(pair[0]) & first) | (IntVec(pair[1]) & second));
  }

  template <int... Lane>
  __attribute__((noinline)) Pairs fetch_apart(Strand plane,
                                              std::integer_sequence<int, Lane...>) const {
    const auto each = [&](const float* from) {
      return Vec{from[start(Lane) * plane.step]..., from[start(kHalf + Lane) * plane.step]...};
    };
    return {each(plane.data), each(plane.data + plane.step)};
  }

  // Plain loads beat the gather instructions, which fetch one float at a time.
  template <int... Lane>
  Pairs fetch(const float* plane, std::integer_sequence<int, Lane...>) const {
    const auto pair = [&](int lane) {
      double both;
      std::memcpy(&both, plane + start(lane), sizeof both);
      return both;
    };
    return unzip(Vec(Doubles{pair(Lane)...}), Vec(Doubles{pair(kHalf + Lane)...}));
  }
};

class PlaneSampler : public Sampler {
 public:
  using Sampler::Sampler;

  // A warp moves down the map, and reads each row first at scattered places. So this fetches the
  // rows that come next. If the samples leap, it fetches what they leapt over, but only in a map
  // that fits in the cache and that they cover densely.
  void prepare(Index image, Range channels, Range pixels) override {
    Sampler::prepare(image, channels, pixels);
    constexpr Index kCachedFloats = 1 << 17;
    const Index rows = 2 * maps_.x.width(), all = maps_.x.pixels();
    const bool has_leapt = pixels.size() > 2 * rows + Span::kMostSamples;
    const bool is_covered =
        all * channels.size() <= kCachedFloats && all <= 8 * maps_.samples.pixels();
    if (maps_.x.step() != 1 || (has_leapt && !is_covered)) return;
    const Range fetched{pixels.first + (has_leapt ? 0 : rows), std::min(pixels.last + rows, all)};
    for (Index c = channels.first; c < channels.last; ++c) {
      for (Index i = fetched.first; i < fetched.last; i += kCacheLine) {
        __builtin_prefetch(maps_.x.at(image, c, i), 0, 2);
        if (maps_.grad_x) __builtin_prefetch(maps_.grad_x.at(image, c, i), 1, 2);
      }
    }
  }

  __attribute__((flatten)) void sample(const Span& span) override {
    find_edges(span);
    const Index count = span.samples.size();
    float zero = 0;
    for (Index c = span.channels.first; c < span.channels.last; ++c) {
      const Strand map = plane(maps_.x, span.image, c);
      const Strand out = maps_.samples.strand(span.image, c, span.samples.first);
      const Strand addend =
          maps_.add_to ? maps_.add_to.strand(span.image, c, span.samples.first) : Strand{&zero, 0};
      for (Index i = 0, vector = 0; i < count; i += kLanes, ++vector) {
        const Corners<Vec> v = read_corners(vector, map), &w = span.cells[vector].weights;
        const Vec total = (w[0] * v[0] + w[1] * v[1]) + (w[2] * v[2] + w[3] * v[3]);
        out.prefetch_after(i);
        out.write(i, total + addend.read(i, lanes_from(i, count)), lanes_from(i, count));
      }
    }
  }

  __attribute__((flatten)) void differentiate(const Span& span, Corners<Vec>* dots) override {
    find_edges(span);
    const Index count = span.samples.size();
    for (Index c = span.channels.first; c < span.channels.last; ++c) {
      const Strand map = plane(maps_.x, span.image, c);
      const Strand upstream = maps_.samples.strand(span.image, c, span.samples.first);
      Vec grads[Span::kMostVectors];
      for (Index i = 0, vector = 0; i < count; i += kLanes, ++vector) {
        upstream.prefetch_after(i);
        grads[vector] = upstream.read(i, lanes_from(i, count));
        const Corners<Vec> values = read_corners(vector, map);
#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          const Vec earlier = c == span.channels.first ? Vec{} : dots[vector][corner];
          dots[vector][corner] = earlier + grads[vector] * values[corner];
        }
      }
      if (maps_.grad_x) spread(span, grads, plane(maps_.grad_x, span.image, c));
    }
  }

 private:
  Edge edges_[Span::kMostVectors][2];  // Top and bottom.

  // A lone pixel is its own neighbour.
  static Strand plane(const FlatMap& map, Index image, Index channel) {
    return {map.at(image, channel), map.pixels() > 1 ? map.step() : 0};
  }

  void find_edges(const Span& span) {
    const int pixels = static_cast<int>(maps_.x.pixels());
    span.for_each_vector([&](Index vector, Range) {
      const Corners<IntVec>& corners = span.cells[vector].pixels;
      const auto either = [](IntVec a, IntVec b) { return a | b; };
      const bool is_inside = fold_lanes(corners[0] | corners[3], either) >= 0;
      edges_[vector][0].place(corners[0], corners[1], pixels, is_inside);
      edges_[vector][1].place(corners[2], corners[3], pixels, is_inside);
    });
  }

  Corners<Vec> read_corners(Index vector, Strand map) const {
    const Pairs top = edges_[vector][0].read(map), bottom = edges_[vector][1].read(map);
    return {top[0], top[1], bottom[0], bottom[1]};
  }

  __attribute__((flatten, noinline)) void spread(const Span& span, const Vec* grads,
                                                 Strand to) const {
    using Pair = float __attribute__((vector_size(2 * sizeof(float))));
    alignas(Vec) Pair terms[Span::kMostVectors][2][kLanes];
    span.for_each_vector([&](Index vector, Range) {
      const Corners<Vec>& weights = span.cells[vector].weights;
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        const Pairs by_corner{grads[vector] * weights[2 * side],
                              grads[vector] * weights[2 * side + 1]};
        store_pairs(reinterpret_cast<float*>(terms[vector][side]),
                    edges_[vector][side].by_pixel(by_corner), kLanes);
      }
    });
    // Neighbouring samples' pairs overlap, and a load waits long for a store that it partly covers.
    // So it takes the first lane of each vector, then the second, and so on.
    const Index count = span.samples.size();
    const auto for_each_pair = [&](const auto& add) {
      for (int lane = 0; lane < kLanes; ++lane) {
        for_each_run<4, true>(0, ceil_div(count - lane, kLanes), [&](auto run, Index first) {
          constexpr int kPairs = 2 * decltype(run)::value;
          Index starts[kPairs];  // Read first, as a load may have to wait for a store's address.
#pragma GCC unroll 8
          for (int i = 0; i < kPairs; ++i) starts[i] = edges_[first + i / 2][i % 2].start(lane);
#pragma GCC unroll 8
          for (int i = 0; i < kPairs; ++i) add(starts[i], terms[first + i / 2][i % 2][lane]);
        });
      }
    };
    if (to.step != 1) {
      return for_each_pair([&](Index start, Pair term) {
        to.data[start * to.step] += term[0];
        to.data[(start + 1) * to.step] += term[1];
      });
    }
    for_each_pair([&](Index start, Pair term) {
      Pair total;
      std::memcpy(&total, to.data + start, sizeof total);
      total += term;
      std::memcpy(to.data + start, &total, sizeof total);
    });
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
