// Depthwise convolution by direct sums, on a copy of a band of rows that has zeros around it.
#pragma once

#include "channel_block.h"
#include "depthwise_packing.h"
#include "depthwise_plan.h"
#include "depthwise_tiles.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {

// Rows [top, bottom) of a block of channels.
struct Band {
  ChannelBlock block;
  Index top, bottom;
};

// One thread's buffers for bands of up to `rows` rows of these maps. It computes
// out = map * taps + bias, if there is an `out`, and sums = the correlation of `other` with the
// map, then the map's sum, if there is an `other`.
class BufferedBand {
 public:
  BufferedBand(const DepthwisePlan& plan, Packing packing, Index rows, const View& map,
               const View& out, const View& other)
      : plan_(plan),
        packing_(packing),
        map_(map),
        out_(out),
        other_(other),
        vectors_(packing.vectors_in_row(map.size[3])),
        margin_(packing.vectors_in_row(plan.halo_x)),
        // Neighbouring rows share the zeros between them. Odd pitches spread over the cache's sets.
        pitch_((vectors_ + margin_) | 1),
        tiles_are_columns_(packing.flat || prefers_columns(plan.passes[0], map.size[2], vectors_)),
        patch_rows_(std::min(rows, rows_in_patch())),
        // Tiles that are rows skip the zeros above and below the map.
        halo_(tiles_are_columns_ ? plan.halo_y : 0),
        padded_rows_(std::min(rows + 2 * plan.halo_y, map.size[2] + 2 * halo_)),
        tables_(packing.channels / std::gcd<Index>(packing.channels, kLanes)),
        padded_(scratch<Vec>(padded_rows_ * pitch_ + margin_)),
        transposed_(scratch<Vec>(patch_rows_ * vectors_)),
        flat_taps_(scratch<Vec>(packing.flat ? tables_ * plan.entries() : 0)),
        flat_sums_(scratch<Vec>(packing.flat ? tables_ * plan.entries() : 0)) {
    // A row of the map overwrites only its own vectors.
    std::fill_n(padded_.get(), margin_, Vec{});
    for (Index y = 0; y < padded_rows_; ++y) {
      std::fill_n(padded_.get() + y * pitch_ + margin_ + vectors_, pitch_ - vectors_, Vec{});
    }
  }

  // `taps` and `sums` are tables of the band's channel block. `next` is fetched ahead.
  void run(const Band& band, const Band& next, const Vec* taps, Vec* sums) {
    if (other_) std::fill_n(sums, plan_.entries(), Vec{});
    if (!packing_.flat) return run_patches(band, next, taps, sums);
    const Index count = lanes_from(band.block.channel, map_.size[1]);
    Band part = band, next_part = band;
    for (Index lane = 0; lane < count; lane += packing_.channels, part = next_part) {
      next_part.block.channel += packing_.channels;
      if (out_) spread_taps(taps, lane);
      if (other_) std::fill_n(&flat_sums_[0], tables_ * plan_.entries(), Vec{});
      const bool is_last = lane + packing_.channels >= count;
      run_patches(part, is_last ? next : next_part, &flat_taps_[0], &flat_sums_[0]);
      if (other_) collect_sums(sums, lane);
    }
  }

 private:
  const DepthwisePlan& plan_;
  const Packing packing_;
  const View map_, out_, other_;
  const Index vectors_, margin_, pitch_;  // Of a padded row, in vectors.
  const bool tiles_are_columns_;
  const Index patch_rows_;
  const Index halo_;  // The rows of zeros that are kept above and below the map.
  const Index padded_rows_;
  const Index tables_;  // After this many vectors of a row, the lanes hold the same channels again.
  const std::unique_ptr<Vec[]> padded_, transposed_, flat_taps_, flat_sums_;

  // Tiles share their inputs best along the kernel's longer side, if the map has room for them.
  static bool prefers_columns(const Stencil& pass, Index rows, Index columns) {
    return std::min(rows, pass.rows()) > 2 * std::min(columns, pass.columns());
  }

  bool is_transposed(const View& map) const { return !packing_.flat && map.stride[1] != 1; }

  // A strip needs several tiles to be worth setting up. Yet what was fetched ahead must stay in
  // cache, where pixels that lie far apart share few sets.
  Index rows_in_patch() const {
    constexpr Index kFloats = 32 << 10, kLeast = 128, kMost = 1024;
    const Index vectors = std::clamp(kFloats / std::max<Index>(1, map_.stride[3]), kLeast, kMost);
    const Index unit = tiles_are_columns_ ? kLongestTile * plan_.passes[0].dilation : 1;
    return unit * ceil_div(vectors, unit * vectors_);
  }

  void run_patches(const Band& band, const Band& next, const Vec* taps, Vec* sums) {
    const Index height = map_.size[2], first_row = std::max(band.top - plan_.halo_y, -halo_);
    const auto padded_row = [&](Index y) { return &padded_[(y - first_row) * pitch_ + margin_]; };
    Index unread = first_row, top = band.top;
    for (Index patches = ceil_div(band.bottom - top, patch_rows_); patches > 0; --patches) {
      const Index rows = ceil_div(band.bottom - top, patches), bottom = top + rows;
      for (const Index end = std::min(bottom + plan_.halo_y, height + halo_); unread < end;) {
        unread += read_padded(band.block, unread, end, padded_row(unread));
      }
      NextPatch ahead = patches > 1 ? next_patch(band.block, unread, bottom)
                                    : next_patch(next.block, next.top, next.top);
      if (out_) {
        convolve(patch_at(padded_row(top), out_, band.block, top, rows), plan_, taps, ahead);
        if (is_transposed(out_)) write_transposed(band.block, top, rows);
      }
      if (other_) {
        if (is_transposed(other_)) read_transposed(other_, band.block, top, rows);
        correlate(patch_at(padded_row(top), other_, band.block, top, rows), plan_, sums, ahead);
      }
      top = bottom;
    }
  }

  // The plain side is the map itself, unless its vectors have to be transposed.
  Patch patch_at(const Vec* padded, const View& map, const ChannelBlock& block, Index top,
                 Index rows) const {
    const Index row = pitch_ * kLanes, beside = packing_.flat ? plan_.halo_x : 0;
    // Columns leave out no taps, or the order of a sum would depend on the bands.
    const Index above = top + halo_, below = map.size[2] - top - rows + halo_;
    Axis down{rows, above, below, row, row, map.stride[2]};
    Axis right{vectors_, beside, beside, kLanes, packing_.channels, kLanes};
    float* plain = map.at(block.image, block.channel, top);
    int lanes = kLanes, last_lanes = kLanes;
    if (packing_.flat) {
      last_lanes = last_flat_lanes();
    } else if (is_transposed(map)) {
      plain = reinterpret_cast<float*>(transposed_.get());
      down.plain_step = vectors_ * kLanes;
    } else {
      right.plain_step = map.stride[3];
      lanes = last_lanes = lanes_from(block.channel, map.size[1]);
    }
    return {reinterpret_cast<const float*>(padded),
            plain,
            lanes,
            last_lanes,
            tiles_are_columns_ ? down : right,
            tiles_are_columns_ ? right : down,
            tiles_are_columns_,
            tables_,
            plan_.entries()};
  }

  int last_flat_lanes() const {
    return lanes_from((vectors_ - 1) * kLanes, map_.size[3] * packing_.channels);
  }

  // It starts at row `unread` of the map, and at row `top` of the others.
  NextPatch next_patch(const ChannelBlock& block, Index unread, Index top) const {
    NextPatch next;
    const auto add = [&](const View& map, Index y) {
      // Planes that are transposed piece by piece are no single stream.
      if (!map || (is_transposed(map) && patch_rows_ < map.size[2])) return;
      const Index step = packing_.flat || is_transposed(map) ? kLanes : map.stride[3];
      next.streams[next.count++] = {
          reinterpret_cast<std::uintptr_t>(map.at(block.image, block.channel, y)),
          step * Index{sizeof(float)}};
    };
    add(map_, unread), add(out_, top), add(other_, top);
    return next;
  }

  // Fills some of the padded rows [y, end), and returns how many.
  Index read_padded(const ChannelBlock& block, Index y, Index end, Vec* to) {
    if (y < 0 || y >= map_.size[2]) {
      std::fill_n(to, vectors_, Vec{});
      return 1;
    }
    const Index rows = std::min({end - y, map_.size[2] - y, patch_rows_});
    if (is_transposed(map_)) {
      read_transposed(map_, block, y, rows);
      const float* from = reinterpret_cast<const float*>(transposed_.get());
      copy_rows(from, vectors_ * kLanes, kLanes, kLanes, kLanes, rows, to);
      return rows;
    }
    const float* from = map_.at(block.image, block.channel, y);
    if (packing_.flat) {
      copy_rows(from, map_.stride[2], kLanes, kLanes, last_flat_lanes(), rows, to);
    } else {
      const int lanes = lanes_from(block.channel, map_.size[1]);
      copy_rows(from, map_.stride[2], map_.stride[3], lanes, lanes, rows, to);
    }
    return rows;
  }

  // A row's vectors lie `step` floats apart and have `lanes`, but for the last.
  __attribute__((noinline)) void copy_rows(const float* from, Index row_step, Index step, int lanes,
                                           int last_lanes, Index rows, Vec* to) const {
    const Index last = vectors_ - 1, pitch = pitch_;
    for (; rows > 0; --rows, from += row_step, to += pitch) {
#pragma GCC unroll 2
      for (Index i = 0; i < last; ++i) to[i] = load(from + i * step, lanes);
      to[last] = load(from + last * step, last_lanes);
    }
  }

  void read_transposed(const View& map, const ChannelBlock& block, Index top, Index rows) {
    const View part = slice(map, 2, top, top + rows);
    if (has_joined_rows(part)) return block.read_row(as_one_row(part), 0, transposed_.get());
    for (Index y = 0; y < rows; ++y) block.read_row(part, y, &transposed_[y * vectors_]);
  }

  void write_transposed(const ChannelBlock& block, Index top, Index rows) const {
    const View part = slice(out_, 2, top, top + rows);
    if (has_joined_rows(part)) return block.write_row(as_one_row(part), 0, transposed_.get());
    for (Index y = 0; y < rows; ++y) block.write_row(part, y, &transposed_[y * vectors_]);
  }

  // Gives each lane of the flat tables the taps of the channel that it holds.
  void spread_taps(const Vec* taps, Index first_lane) {
    const Index entries = plan_.entries();
    if (packing_.channels == 1) {
      for (Index i = 0; i < entries; ++i) flat_taps_[i] = splat(taps[i][first_lane]);
      return;
    }
    for_each_flat_lane([&](Index table, int lane, Index channel) {
      for (Index i = 0; i < entries; ++i) flat_taps_[table + i][lane] = taps[i][channel];
    });
  }

  // Adds each lane of the flat sums to the channel that it holds.
  void collect_sums(Vec* sums, Index first_lane) const {
    const Index entries = plan_.entries();
    if (packing_.channels == 1) {
      for (Index i = 0; i < entries; ++i) sums[i][first_lane] = sum(flat_sums_[i]);
      return;
    }
    for_each_flat_lane([&](Index table, int lane, Index channel) {
      for (Index i = 0; i < entries; ++i) sums[i][channel] += flat_sums_[table + i][lane];
    });
  }

  // Calls visit(start of a table, lane, channel).
  template <typename Visit>
  void for_each_flat_lane(const Visit& visit) const {
    for (Index i = 0; i < tables_ * kLanes; ++i) {
      visit(i / kLanes * plan_.entries(), i % kLanes, i % packing_.channels);
    }
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
