// What the ways of sampling some channels of a map, and of taking the gradients, have in common.
#pragma once

#include "bilinear.h"
#include "flat_map.h"
#include "prefetch.h"

namespace uavkernels::UAVKERNELS_ISA {

struct SampledMaps {
  FlatMap x, samples;  // The samples are the output, or in a backward pass its gradient.
  FlatMap add_to, grad_x;
};

// Some consecutive samples of some channels of one group.
struct Span {
  static constexpr Index kMostSamples = 128, kMostVectors = kMostSamples / kLanes;

  Index image;
  Range channels, samples;
  const Cells* cells;  // One for each kLanes samples.

  // Calls visit(vector, samples) for each of those.
  template <typename Visit>
  void for_each_vector(const Visit& visit) const {
    const Index last = samples.last;
    for (Index first = samples.first, vector = 0; first < last; first += kLanes, ++vector) {
      visit(vector, Range{first, std::min(first + kLanes, last)});
    }
  }
};

// A sampler sweeps over the spans of some channels. Before it gets a span, `prepare` has been
// called for all the pixels up to the last that the span touches. So it copies or clears each pixel
// just before its first use, and finds it still in the cache.
class Sampler {
 public:
  explicit Sampler(const SampledMaps& maps) : maps_(maps) {}
  virtual ~Sampler() = default;

  virtual void sample(const Span& span) = 0;
  // Adds to the map's gradient, if that is wanted, and gives the dots for Cells::gradient.
  virtual void differentiate(const Span& span, Corners<Vec>* dots) = 0;
  virtual void finish_gradient(Index /*image*/, Range /*channels*/) {}

  virtual void prepare(Index image, Range channels, Range pixels) {
    const FlatMap& map = maps_.grad_x;
    if (!map) return;
    if (map.step() == 1) {
      for (Index c = channels.first; c < channels.last; ++c)
        clear(map.at(image, c, pixels.first), pixels.size());
    } else if (map.step() == channels.size()) {
      clear(map.at(image, 0, pixels.first), pixels.size() * channels.size());
    } else {
      for (Index i = pixels.first; i < pixels.last; ++i)
        clear(map.at(image, channels.first, i), channels.size());
    }
  }

 protected:
  const SampledMaps& maps_;
};

}  // namespace uavkernels::UAVKERNELS_ISA
