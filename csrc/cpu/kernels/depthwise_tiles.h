// The inner loops of depthwise convolution, on buffers that are in cache.
// A tile of vectors and a chunk of taps stay in registers, so each load feeds a chunk of FMAs.
#pragma once

#include "depthwise_plan.h"
#include "runs.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {

constexpr int kLongestTile = 10;
constexpr int kChunk = kRegisters == 32 ? 7 : 4;

// The same value. The compiler would else load it anew for each FMA.
inline Vec in_register(Vec value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// One direction in a patch of vectors.
struct Axis {
  Index count;
  Index before, after;   // How far the map goes on at either end. Beyond that lie zeros.
  Index step, tap_step;  // The floats of padded input from one vector, and one tap, to the next.
  Index plain_step;      // The floats of the plain side from one vector to the next.
};

// The part of a map that is worked on at once. Tiles lie along one axis, and move across it.
struct Patch {
  const float* padded;    // The input under the first vector.
  float* plain;           // The results, or what the input is correlated with. It has no padding.
  int lanes, last_lanes;  // That the plain vectors have: in most tiles, and in the last one across.
  Axis along, across;
  bool tiles_are_columns;
  // Neighbours across may hold different channels. They take turns with this many tables of taps.
  Index tables, table_size;

  Index radius_along(const Stencil& pass) const {
    return tiles_are_columns ? pass.radius_y : pass.radius_x;
  }
};

// The memory that the next patch is read from and written to. The tiles fetch it as they go.
struct NextPatch {
  struct Stream {
    std::uintptr_t address = 0;
    Index step = 0;
  } streams[3];
  int count = 0;

  template <int Vectors>
  void fetch() {
    for (int i = 0; i < count; ++i) {
      auto [address, step] = streams[i];
#pragma GCC unroll 16
      for (int t = 0; t < Vectors; ++t, address += step) {
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      }
      streams[i].address = address;
    }
  }
};

// One pass over a line of tiles that starts at `first` along a patch. All that its tiles share is
// worked out here. A tile's vectors lie `spacing` apart, which is 1 or the dilation.
struct Strip {
  const float* input;  // What the first tile's first vector sees through `first_tap`.
  float* plain;
  // The taps of the kernel's middle line that see the map. Those of one run share their inputs.
  Index first_tap, runs, taps_in_run;
  Index tap_step, tap_input_step;        // From one of those taps to the next.
  Index input_step, plain_step;          // From one vector of a tile to the next.
  Index line_tap_step, line_input_step;  // From one line of the kernel to the next.
  Index radius, dilation, reach;         // Across.

  Strip(const Patch& patch, const Stencil& pass, Index first, Index length, Index spacing)
      : plain(patch.plain + first * patch.along.plain_step),
        tap_step(patch.tiles_are_columns ? pass.columns() : 1),
        tap_input_step(pass.dilation * patch.along.step),
        input_step(spacing * patch.along.step),
        plain_step(spacing * patch.along.plain_step),
        line_tap_step(patch.tiles_are_columns ? 1 : pass.columns()),
        line_input_step(pass.dilation * patch.across.tap_step),
        radius(patch.tiles_are_columns ? pass.radius_x : pass.radius_y),
        dilation(pass.dilation),
        reach(radius * dilation) {
    Index high = patch.radius_along(pass), low = -high;
    while (first + (length - 1) * spacing + low * dilation < -patch.along.before) ++low;
    while (first + high * dilation >= patch.along.count + patch.along.after) --high;
    input = patch.padded + first * patch.along.step + low * tap_input_step;
    first_tap = pass.first_tap + pass.taps() / 2 + low * tap_step;
    runs = spacing == dilation ? 1 : high - low + 1;
    taps_in_run = spacing == dilation ? high - low + 1 : 1;
  }
};

// The work on one tile of a strip, at a place across. In a `Packed` tile the inputs and the taps
// are neighbours in memory, which saves an addition for each load.
template <int Length, bool Packed>
struct Tile {
  const Patch& patch;
  const Strip& strip;
  const Index place;

  // plain = input * taps, plus the table's last entry if it `starts` the sum, and else plus plain.
  void convolve(const Vec* table, bool starts) const {
    Vec sums[Length];
    if (starts) {
#pragma GCC unroll 16
      for (int t = 0; t < Length; ++t) sums[t] = table[patch.table_size - 1];
    } else {
      read_plain(sums);
    }
    for_each_chunk(table, [&](auto chunk, const float* input, const Vec* entries) {
      constexpr int kTaps = decltype(chunk)::value;
      Vec taps[kTaps];
      for_each_entry<kTaps>(entries, [&](int k, Vec value) { taps[k] = value; });
      slide<kTaps>(input, [&](int t, int k, Vec value) { sums[t] += taps[k] * value; });
    });
    for_each_plain([&](int t, float* to, int lanes) { store(to, sums[t], lanes); });
  }

  // table += the correlation of plain with the input
  void correlate(Vec* table) const {
    Vec factors[Length];
    read_plain(factors);
    for_each_chunk(table, [&](auto chunk, const float* input, Vec* entries) {
      constexpr int kTaps = decltype(chunk)::value;
      Vec sums[kTaps] = {};
      slide<kTaps>(input, [&](int t, int k, Vec value) { sums[k] += factors[t] * value; });
      for_each_entry<kTaps>(entries, [&](int k, Vec& total) { total += sums[k]; });
    });
  }

  // Calls visit(vector, address, lanes) for the plain vectors.
  template <typename Visit>
  void for_each_plain(const Visit& visit) const {
    float* at = strip.plain + place * patch.across.plain_step;
    const Index step = strip.plain_step;
    const auto visit_all = [&](int lanes) {
#pragma GCC unroll 16
      for (int t = 0; t < Length; ++t, at = opaque(at + step)) visit(t, at, lanes);
    };
    const int lanes = place + 1 < patch.across.count ? patch.lanes : patch.last_lanes;
    lanes == kLanes ? visit_all(kLanes) : visit_all(lanes);  // Whole vectors need no mask.
  }

  void read_plain(Vec (&to)[Length]) const {
    for_each_plain([&](int t, const float* from, int lanes) { to[t] = load(from, lanes); });
  }

  // Calls visit(chunk, first input, first entry), but not for lines that see only zeros.
  template <typename Entry, typename Visit>
  void for_each_chunk(Entry* table, const Visit& visit) const {
    const Axis& across = patch.across;
    Index low = -strip.radius, lines = 2 * strip.radius + 1;
    for (Index at = place - strip.reach; at < -across.before; at += strip.dilation) ++low, --lines;
    for (Index at = place + strip.reach; at >= across.count + across.after; at -= strip.dilation) {
      --lines;
    }
    const float* input = strip.input + place * across.step + low * strip.line_input_step;
    table += strip.first_tap + low * strip.line_tap_step;
    Index runs = strip.runs;
    do {
      for_each_run<kChunk, false>(0, strip.taps_in_run, [&](auto chunk, Index) {
        const float* line_input = input;
        Entry* entries = table;
        Index left = lines;
        do {
          visit(chunk, line_input, entries);
          line_input += strip.line_input_step, entries += strip.line_tap_step;
        } while (--left > 0);
        input += chunk * strip.tap_input_step, table += chunk * strip.tap_step;
      });
    } while (--runs > 0);
  }

  // Calls visit(tap, entry) for a chunk's entries of a table.
  template <int Taps, typename Entry, typename Visit>
  void for_each_entry(Entry* entry, const Visit& visit) const {
    const Index step = strip.tap_step;
#pragma GCC unroll 8
    for (int k = 0; k < Taps; ++k) {
      visit(k, *entry);
      entry = Packed ? entry + 1 : opaque(entry + step);
    }
  }

  // Calls visit(vector, tap, input) for every pair in the tile and a chunk, loading each input
  // once.
  template <int Taps, typename Visit>
  void slide(const float* input, const Visit& visit) const {
    const Index step = strip.input_step;
#pragma GCC unroll 32
    for (int i = 0; i < Length + Taps - 1; ++i) {
      const Vec value = in_register(load(input, kLanes));
      input = Packed ? input + kLanes : opaque(input + step);
#pragma GCC unroll 8
      for (int k = 0; k < Taps; ++k) {
        if (i - k >= 0 && i - k < Length) visit(i - k, k, value);
      }
    }
  }
};

// Calls visit(tile, start of its table) for each tile of a strip.
template <int Length, bool Packed, typename Visit>
__attribute__((flatten, noinline)) void run_strip(const Patch& patch, const Strip& strip,
                                                  NextPatch& next, const Visit visit) {
  for (Index place = 0, table = 0; place < patch.across.count; ++place) {
    next.fetch<Length>();
    // Opaque, or the compiler works out every chunk's addresses ahead, and has to spill them.
    visit(Tile<Length, Packed>{*opaque(&patch), *opaque(&strip), place}, table * patch.table_size);
    if (++table == patch.tables) table = 0;
  }
}

// Hands `visit` a count from 1 to Most as a compile-time constant.
template <int Most, typename Visit>
inline void with_count(Index count, const Visit& visit) {
  if (count == Most) return visit(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_count<Most - 1>(count, visit);
}

// Covers a patch with nearly equal tiles, since a short tile's sums wait for each other.
template <typename Visit>
inline void for_each_tile(const Patch& patch, const Stencil& pass, NextPatch& next,
                          const Visit& visit) {
  // Vectors that lie one dilation apart share inputs as under a dense kernel. That pays if the
  // kernel and the tiles are long.
  const bool spaced =
      patch.radius_along(pass) > 1 && 2 * patch.along.count >= kLongestTile * pass.dilation;
  const Index spacing = spaced ? pass.dilation : 1;
  const bool packed = spacing == 1 && !patch.tiles_are_columns;
  for (Index offset = 0; offset < spacing; ++offset) {
    const Index count = ceil_div(patch.along.count - offset, spacing);
    const Index strips = ceil_div(count, kLongestTile), least = count / strips;
    for (Index i = 0, first = offset; i < strips; ++i) {
      const Index length = i < count - least * strips ? least + 1 : least;
      const Strip strip(patch, pass, first, length, spacing);
      with_count<kLongestTile>(length, [&](auto constant) {
        constexpr int kLength = decltype(constant)::value;
        constexpr bool kIsCommon = 2 * kLength > kLongestTile;  // Others are compiled only once.
        if (packed) return run_strip<kLength, kIsCommon>(patch, strip, next, visit);
        run_strip<kLength, false>(patch, strip, next, visit);
      });
      first += length * spacing;
    }
  }
  next.count = 0;  // It has all been fetched.
}

// plain = input * the passes' taps + the bias
inline void convolve(const Patch& patch, const DepthwisePlan& plan, const Vec* tables,
                     NextPatch& next) {
  for (const Stencil& pass : plan.passes) {
    const bool starts = pass.first_tap == 0;
    for_each_tile(patch, pass, next,
                  [=](const auto& tile, Index table) { tile.convolve(tables + table, starts); });
  }
}

// The tables' taps += the correlation of plain with the input, and their last entries += the input.
inline void correlate(const Patch& patch, const DepthwisePlan& plan, Vec* tables, NextPatch& next) {
  for (const Stencil& pass : plan.passes) {
    for_each_tile(patch, pass, next,
                  [=](const auto& tile, Index table) { tile.correlate(tables + table); });
  }
  for (Index place = 0, table = 0; place < patch.across.count; ++place) {
    const float* input = patch.padded + place * patch.across.step;
    Vec total{};
    for (Index i = 0; i < patch.along.count; ++i)
      total += load(input + i * patch.along.step, kLanes);
    tables[++table * patch.table_size - 1] += total;
    if (table == patch.tables) table = 0;
  }
}

}  // namespace uavkernels::UAVKERNELS_ISA
