// Bilinear sampling of contiguous channels, zero outside the map.
#pragma once

#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

// A position on one axis. `cell` is its floor, so a whole pixel takes the right-sided derivative.
struct Coordinate {
  Index cell;
  float fraction;

  // `origin + offset`, added as integers so that a large map costs the offset no precision.
  // NaN, infinite and huge offsets land far outside any map.
  Coordinate(Index origin, float offset) {
    if (!(std::fabs(offset) < 1e15f)) offset = -1e15f;
    const float whole = std::floor(offset);
    cell = origin + static_cast<Index>(whole);
    fraction = offset - whole;
  }
};

struct SampleGradient {
  float scale, x, y;  // Of the factor on the sample, and of its position at a factor of 1.
};

// The four pixels around a position: top left, top right, bottom left, bottom right.
class Cell {
 public:
  Cell(Coordinate x, Coordinate y, Index height, Index width) : x_(x.fraction), y_(y.fraction) {
    const auto within = [](Index i, Index size) { return i >= 0 && i < size; };
    const bool left = within(x.cell, width), right = within(x.cell + 1, width);
    const bool top = within(y.cell, height), bottom = within(y.cell + 1, height);
    inside_ = (top && left) | (top && right) << 1 | (bottom && left) << 2 | (bottom && right) << 3;
    column_ = x.cell;
    row_ = y.cell;
  }

  // Calls visit(corner, offset, weight) for the corners that lie on the map.
  template <typename Visit>
  void for_each_corner(Index row_stride, Index column_stride, const Visit& visit) const {
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      if (!(inside_ >> corner & 1)) continue;
      const int down = corner / 2, across = corner % 2;
      visit(corner, (row_ + down) * row_stride + (column_ + across) * column_stride,
            (down ? y_ : 1 - y_) * (across ? x_ : 1 - x_));
    }
  }

  Vec sample(const float* map, Index row_stride, Index column_stride, int count) const {
    Vec total{};
    for_each_corner(row_stride, column_stride, [&](int, Index offset, float weight) {
      total += weight * load(map + offset, count);
    });
    return total;
  }

  // map += scale * grad, spread over the corners.
  void scatter(const float* grad, float scale, Index channels, float* map, Index row_stride,
               Index column_stride) const {
    for_each_corner(row_stride, column_stride, [&](int, Index offset, float weight) {
      for (Index c = 0; c < channels; c += kLanes) {
        const int count = lanes_from(c, channels);
        float* to = map + offset + c;
        store(to, load(to, count) + scale * weight * load(grad + c, count), count);
      }
    });
  }

  SampleGradient gradient(const float* grad, Index channels, const float* map, Index row_stride,
                          Index column_stride) const {
    if (!inside_) return {};
    Vec dots[4] = {};
    for (Index c = 0; c < channels; c += kLanes) {
      const int count = lanes_from(c, channels);
      const Vec upstream = load(grad + c, count);
      for_each_corner(row_stride, column_stride, [&](int corner, Index offset, float) {
        dots[corner] += upstream * load(map + offset + c, count);
      });
    }
    const Vec top = (1 - x_) * dots[0] + x_ * dots[1], bottom = (1 - x_) * dots[2] + x_ * dots[3];
    return {sum((1 - y_) * top + y_ * bottom),
            sum((1 - y_) * (dots[1] - dots[0]) + y_ * (dots[3] - dots[2])), sum(bottom - top)};
  }

 private:
  float x_, y_;
  int inside_;  // One bit for each corner.
  Index column_, row_;
};

}  // namespace uavkernels::UAVKERNELS_ISA
