// Moves rows between a map with any strides and a buffer of one Vec of channels per pixel.
// Kernels compute on such buffers, so that one inner loop serves every memory layout.
#pragma once

#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// Up to kLanes neighbouring channels of one image.
struct ChannelBlock {
  Index image, channel;
  // A block's pixels lie far apart, where the processor does not see the next rows coming.
  Index rows_ahead = 2;

  void read_row(const View& map, Index y, Vec* row) const {
    const int count = lanes_from(channel, map.size[1]);
    const Index width = map.size[3], channel_step = map.stride[1], step = map.stride[3];
    const float* from = map.at(image, channel, y);
    if (channel_step == 1 || count == 1) {
      for (Index x = 0; x < width; ++x) {
        __builtin_prefetch(from + x * step + rows_ahead * map.stride[2], 0, 2);
        row[x] = load(from + x * step, count);
      }
    } else if (channel_step == 0) {
      for (Index x = 0; x < width; ++x) row[x] = splat(from[x * step]);
    } else if (step == 1) {
      for (Index x = 0; x < width; x += kLanes) {
        const int columns = lanes_from(x, width);
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = i < count ? load(from + i * channel_step + x, columns) : Vec{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i < columns) row[x + i] = square[i];
        }
      }
    } else {
      for (Index x = 0; x < width; ++x) {
        Vec pixel{};
        for (int i = 0; i < count; ++i) pixel[i] = from[i * channel_step + x * step];
        row[x] = pixel;
      }
    }
  }

  // Outputs are ours to allocate, so their channels or their columns are contiguous.
  void write_row(const View& map, Index y, const Vec* row) const {
    const int count = lanes_from(channel, map.size[1]);
    const Index width = map.size[3], channel_step = map.stride[1], step = map.stride[3];
    float* to = map.at(image, channel, y);
    if (channel_step == 1 || count == 1) {
      for (Index x = 0; x < width; ++x) {
        __builtin_prefetch(to + x * step + rows_ahead * map.stride[2], 1, 2);
        store(to + x * step, row[x], count);
      }
      return;
    }
    for (Index x = 0; x < width; x += kLanes) {
      const int columns = lanes_from(x, width);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = i < columns ? row[x + i] : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < count) store(to + i * channel_step + x, square[i], columns);
      }
    }
  }

  // From a (B, C, 1, 1) or (1, C, 1, 1) tensor.
  Vec read_scalars(const View& scalars) const {
    Vec value{};
    const float* from = scalars.at(scalars.size[0] == 1 ? 0 : image, channel);
    const int count = lanes_from(channel, scalars.size[1]);
    for (int i = 0; i < count; ++i) value[i] = from[i * scalars.stride[1]];
    return value;
  }
};

// The part [first, last) of a view along one axis.
inline View slice(View view, int axis, Index first, Index last) {
  view.data += first * view.stride[axis];
  view.size[axis] = last - first;
  return view;
}

inline bool has_joined_rows(const View& map) {
  return map.stride[2] == map.size[3] * map.stride[3];
}

// A map with joined rows as one long row. Short rows would leave the transposes half empty.
inline View as_one_row(View map) {
  map.size = {map.size[0], map.size[1], 1, map.size[2] * map.size[3]};
  return map;
}

inline Index count_blocks(const View& map) { return ceil_div(map.size[1], kLanes); }

}  // namespace uavkernels::UAVKERNELS_ISA
