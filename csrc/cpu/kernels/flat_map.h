// A map as one long row of pixels, which is how the samplers go through it.
#pragma once

#include "cpu/kernels.h"
#include "parallel.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

struct Range {
  Index first, last;

  Index size() const { return last - first; }
};

// One channel of a map, from some pixel on.
struct Strand {
  float* data;
  Index step;

  Vec read(Index pixel, int count) const {
    if (step == 1) return load(data + pixel, count);
    return step == 0 ? splat(*data) : read_apart(data, step, pixel, count);
  }
  void write(Index pixel, Vec values, int count) const {
    if (step == 1) return store(data + pixel, values, count);
    write_apart(data, step, pixel, values, count);
  }
  // The samplers take turns at more strands than the processor follows by itself.
  void prefetch_after(Index pixel) const { __builtin_prefetch(data + (pixel + 256) * step); }

 private:
  // Inlined, their many addresses would take the registers of the usual case.
  __attribute__((noinline)) static Vec read_apart(float* data, Index step, Index pixel, int count) {
    return load_spaced(data + pixel * step, step, count);
  }
  __attribute__((noinline)) static void write_apart(float* data, Index step, Index pixel,
                                                    Vec values, int count) {
    store_spaced(data + pixel * step, step, values, count);
  }
};

class FlatMap {
 public:
  // A map whose rows do not follow each other evenly, such as a crop, is worked on in a copy.
  FlatMap(const View& map, int threads) : given_(map), even_(map) {
    const auto [images, channels, height, width] = map.size;
    if (map && height > 1 && width > 1 && map.stride[2] != width * map.stride[3]) {
      copy_ = scratch<float>(images * channels * height * width);
      even_.data = copy_.get();
      even_.stride = {height * width * channels, 1, width * channels, channels};
      relayout(given_, even_, threads);
    }
    step_ = even_.stride[width == 1 ? 2 : 3];
  }

  // Call it once an output is complete.
  void write_back(int threads) const {
    if (copy_) relayout(even_, given_, threads);
  }

  explicit operator bool() const { return static_cast<bool>(even_); }
  Index images() const { return even_.size[0]; }
  Index channels() const { return even_.size[1]; }
  Index height() const { return even_.size[2]; }
  Index width() const { return even_.size[3]; }
  Index pixels() const { return height() * width(); }
  Index step() const { return step_; }
  bool has_contiguous_channels() const { return even_.stride[1] == 1 && channels() > 1; }

  float* at(Index image, Index channel, Index pixel = 0) const {
    return even_.at(image, channel) + pixel * step_;
  }

  Strand strand(Index image, Index channel, Index pixel) const {
    return {at(image, channel, pixel), step_};
  }

  // These channels and pixels, as a map of one row for ChannelBlock.
  View row(Index image, Range channels, Range pixels) const {
    return {at(image, channels.first, pixels.first),
            {1, channels.size(), 1, pixels.size()},
            {0, even_.stride[1], pixels.size() * step_, step_}};
  }

 private:
  View given_, even_;
  std::unique_ptr<float[]> copy_;
  Index step_;
};

}  // namespace uavkernels::UAVKERNELS_ISA
