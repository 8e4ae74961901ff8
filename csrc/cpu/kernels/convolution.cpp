// A dense convolution whose bias and activation are applied on the way to memory.
#include "convolution.h"

#include "parallel.h"
#include "steps.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Of a panel's tile. With one vector, fewer sums would wait for each other.
template <int Vectors>
constexpr int kTile = Vectors == 1 ? 8 : kPixels;

// One panel of output channels.
struct Panel {
  const Vec* weights;
  Index channel;
};

// An output pixel: its number, counted through the batch, and its place.
struct Place {
  Index pixel, image, y, x;

  void advance(Index count, Pair size) {  // At most to the end of its row.
    pixel += count;
    if ((x += count) < size[1]) return;
    x = 0;
    if (++y == size[0]) y = 0, ++image;
  }
};

template <int Pixels, int Vectors>
inline void add_biases(Vec (&sums)[Pixels][Vectors], const Vec* biases) {
#pragma GCC unroll 32
  for (int i = 0; i < Pixels * Vectors; ++i) sums[i / Vectors][i % Vectors] += biases[i % Vectors];
}

// Whole tiles that lie in one row and see no padding. `corner` is the first one's first input.
template <int Vectors, bool Fetch>
__attribute__((flatten, noinline)) void convolve_inside(const Convolution& c, Panel panel,
                                                        const float* corner, Index pixel,
                                                        Index tiles) {
  constexpr int kCount = kTile<Vectors>;
  const Index inputs = c.x.size[1], down = c.x.stride[2], across = c.x.stride[3];
  const Index step = c.stride[1] * across, rows = c.kernel[0];
  // Where pixels lie end to end, a row of taps is one run of terms.
  const Index runs = across == inputs ? 1 : c.kernel[1], run = c.kernel[1] / runs * inputs;
  const Index tile_bytes = kCount * step * sizeof(float),
              bytes_per_term = ceil_div(tile_bytes, run);
  const Index ahead = std::max<Index>(tile_bytes, 1024);
  const bool light = c.epilogue.is_light(panel.channel + Vectors * kLanes);
  const Vec* biases = c.biases + panel.channel / kLanes;
  for (; tiles > 0; --tiles, pixel += kCount, corner += kCount * step) {
    const float* pixels[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) pixels[i] = opaque(i ? pixels[i - 1] + step : corner);
    Vec sums[kCount][Vectors] = {};
    const Vec* taps = panel.weights;
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < runs; ++column, taps += run * Vectors) {
        const Index offset = row * down + column * across;
        const auto upcoming = reinterpret_cast<std::uintptr_t>(corner + offset) + ahead;
        accumulate<Fetch>(sums, pixels, taps, offset, offset + run, {upcoming, bytes_per_term});
      }
    }
    add_biases(sums, biases);
    c.epilogue.write_tile(sums, pixel, kCount, panel.channel, light);
  }
}

// One tile of `count` pixels, which may span rows and see padding. It moves `place` past them.
template <int Vectors>
__attribute__((flatten, noinline)) void convolve_anywhere(const Convolution& c, Panel panel,
                                                          const float* zeros, Place& place,
                                                          Index count) {
  constexpr int kCount = kTile<Vectors>;
  const View& map = c.x;
  const Index inputs = map.size[1], first = place.pixel;
  Index corners[kCount], tops[kCount], lefts[kCount];
  // The taps at which some pixel sees the map, and the columns at which all do.
  Index first_row = c.kernel[0], last_row = 0, first_column = c.kernel[1], last_column = 0;
  Index first_whole = 0, last_whole = c.kernel[1];
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) {
    tops[i] = i < count ? place.y * c.stride[0] - c.padding[0] : map.size[2];
    lefts[i] = place.x * c.stride[1] - c.padding[1];
    corners[i] = place.image * map.stride[0] + tops[i] * map.stride[2] + lefts[i] * map.stride[3];
    if (i >= count) continue;
    first_row = std::min(first_row, std::max<Index>(0, -tops[i]));
    last_row = std::max(last_row, std::min(c.kernel[0], map.size[2] - tops[i]));
    first_column = std::min(first_column, std::max<Index>(0, -lefts[i]));
    last_column = std::max(last_column, std::min(c.kernel[1], map.size[3] - lefts[i]));
    first_whole = std::max(first_whole, -lefts[i]);
    last_whole = std::min(last_whole, map.size[3] - lefts[i]);
    place.advance(1, c.out_size);
  }
  // Where pixels lie end to end, those columns are one run of terms.
  const Index joined = map.stride[3] == inputs ? std::max<Index>(1, last_whole - first_whole) : 1;
  Vec sums[kCount][Vectors] = {};
  for (Index row = first_row; row < last_row; ++row) {
    for (Index column = first_column; column < last_column;) {
      const Vec* taps = panel.weights + (row * c.kernel[1] + column) * inputs * Vectors;
      const Index columns = column == first_whole ? joined : 1;
      const Index offset = row * map.stride[2] + column * map.stride[3];
      const float* pixels[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        // As unsigned numbers, places before the map lie far beyond it.
        const bool inside = (std::size_t(tops[i] + row) < std::size_t(map.size[2])) &
                            (std::size_t(lefts[i] + column) < std::size_t(map.size[3]));
        pixels[i] = inside ? map.data + (corners[i] + offset) : zeros;
      }
      accumulate<false>(sums, pixels, taps, 0, columns * inputs);
      column += columns;
    }
  }
  add_biases(sums, c.biases + panel.channel / kLanes);
  c.epilogue.write_tile(sums, first, count, panel.channel, false);
}

// The output pixels from `place` up to number `last`.
template <int Vectors>
void convolve_pixels(const Convolution& c, Panel panel, const float* zeros, Place place,
                     Index last) {
  constexpr int kCount = kTile<Vectors>;
  // The processor itself sees thin pixels coming.
  const auto inside =
      c.x.size[1] >= 32 ? convolve_inside<Vectors, true> : convolve_inside<Vectors, false>;
  const Index room = c.x.size[3] + c.padding[1] - c.kernel[1];
  const Index inner_end = room < 0 ? 0 : std::min(c.out_size[1], room / c.stride[1] + 1);
  while (place.pixel < last) {
    const Index top = place.y * c.stride[0] - c.padding[0];
    const Index left = place.x * c.stride[1] - c.padding[1];
    const Index tiles = std::min(inner_end - place.x, last - place.pixel) / kCount;
    if (tiles > 0 && top >= 0 && top + c.kernel[0] <= c.x.size[2] && left >= 0) {
      inside(c, panel, c.x.at(place.image, 0, top, left), place.pixel, tiles);
      place.advance(tiles * kCount, c.out_size);
    } else {
      convolve_anywhere<Vectors>(c, panel, zeros, place,
                                 std::min<Index>(kCount, last - place.pixel));
    }
  }
}

// Where the weights outweigh the map, threads share out the output channels and not the pixels.
// Each then uses its weights while they are still in cache from packing. Elsewhere this is zero.
Index outputs_in_share(const View& x, const View& weight, int threads) {
  constexpr Index kCachedFloats = 128 << 10;
  const Index outputs = weight.size[0], depth = weight.size[1] * weight.size[2] * weight.size[3];
  if (x.size[0] * x.size[1] * x.size[2] * x.size[3] > outputs * depth) return 0;
  const Index widest = depth * kPanel > kCachedFloats ? 2 * kLanes : kPanel;
  for (const Index share : {widest, Index{2 * kLanes}}) {
    const Index busiest = std::min(outputs, ceil_div(ceil_div(outputs, share), threads) * share);
    if (4 * outputs >= 3 * busiest * threads) return share;  // Little of their time is idle.
  }
  return 0;
}

// A 1x1 convolution of evenly spaced pixels is that of one long row.
Convolution with_rows_joined(Convolution c) {
  const auto [batch, inputs, height, width] = c.x.size;
  const Index step = c.x.stride[3];
  if (c.kernel == Pair{1, 1} && c.stride == Pair{1, 1} && c.padding == Pair{0, 0} &&
      c.out_size == Pair{height, width} && c.x.stride[2] == width * step &&
      (batch == 1 || c.x.stride[0] == height * width * step)) {
    c.x.size = {1, inputs, 1, batch * height * width};
    c.out_size = {1, batch * height * width};
  }
  return c;
}

}  // namespace

// Winograd's form takes a quarter of the products, but here transforms every weight on each call.
// Its tiles of 4x4 outputs must be more than half full.
bool suits_winograd(const View& weight, Index stride, Index padding, const View& out) {
  constexpr Index kLeastChannels = 24, kLeastPixels = 900;
  const Index area = out.size[2] * out.size[3];
  const Index tiled_area = 16 * ceil_div(out.size[2], 4) * ceil_div(out.size[3], 4);
  return weight.size[2] == 3 && weight.size[3] == 3 && stride == 1 && padding == 1 &&
         std::min(weight.size[0], weight.size[1]) >= kLeastChannels &&
         out.size[0] * area >= kLeastPixels && 2 * area > tiled_area;
}

void convolve_by_panels(const Convolution& given, int threads) {
  const Convolution c = with_rows_joined(given);
  const std::vector<float> zeros(c.x.size[1] * c.kernel[1]);  // A row of the padding.
  const Index outputs = c.epilogue.channels(), panels = ceil_div(outputs, kPanel);
  const Index depth = c.x.size[1] * c.kernel[0] * c.kernel[1];
  const Index pixels = c.x.size[0] * c.out_size[0] * c.out_size[1];
  // A run of pixels stays in cache while every panel is applied to it.
  const Index run = depth > 512 ? 8 * kPixels : 16 * kPixels;
  const Index height = c.out_size[0], width = c.out_size[1];
  parallel_for(ceil_div(pixels, kPixels), threads, [&](Index first, Index last) {
    const Index end = std::min(pixels, last * kPixels);
    for (Index start = first * kPixels; start < end; start += run) {
      const Place place{start, start / width / height, start / width % height, start % width};
      for (Index index = 0; index < panels; ++index) {
        const Panel panel{&c.weights[index * depth * kPanelVectors], index * kPanel};
        with_vectors(vectors_in(index, outputs), [&](auto vectors) {
          convolve_pixels<decltype(vectors)::value>(c, panel, zeros.data(), place,
                                                    std::min(end, start + run));
        });
      }
    }
  });
}

void read_weights(const View& weight, Index first_output, Vec* to, Index step) {
  const auto [outputs, inputs, rows, columns] = weight.size;
  const Index taps = rows * columns;
  // Calls visit(vector) for `count` numbers of each output, a few at a time to stay in cache.
  const auto read = [&](float* from, Index count, Index stride, auto visit) {
    constexpr Index kPiece = 64;
    Vec piece[kPiece];
    for (Index done = 0; done < count; done += kPiece) {
      const View row{from + done * stride,
                     {1, weight.size[0], 1, std::min(kPiece, count - done)},
                     {0, weight.stride[0], 0, stride}};
      ChannelBlock{0, first_output}.read_row(row, 0, piece);
      for (Index i = 0; i < row.size[3]; ++i) visit(piece[i]);
    }
  };
  // Only neighbours in memory transpose quickly. In a contiguous weight those are an input's taps.
  if (taps > 1 && weight.stride[1] == taps && weight.stride[2] == columns &&
      weight.stride[3] == 1) {
    const Index tap_step = inputs * step;
    Index tap = 0;
    return read(weight.data, inputs * taps, 1, [&](Vec value) {
      to[tap * tap_step] = value;
      if (++tap == taps) tap = 0, to += step;
    });
  }
  for (Index y = 0; y < rows; ++y) {
    for (Index x = 0; x < columns; ++x) {
      read(weight.at(0, 0, y, x), inputs, weight.stride[1], [&](Vec value) {
        *to = value;
        to += step;
      });
    }
  }
}

// The biases come first, then one panel of weights after another.
Index pack_convolution(View weight, View bias, bool winograd, View to, int threads) {
  const Index outputs = weight.size[0], panels = ceil_div(outputs, kPanel);
  const Index depth = weight.size[1] * weight.size[2] * weight.size[3];
  const Index panel_size = winograd ? winograd_panel_size(weight.size[1]) : depth * kPanelVectors;
  const Index floats = panels * (kPanelVectors + panel_size) * kLanes;
  if (!to) return floats;

  Vec* biases = reinterpret_cast<Vec*>(to.data);
  for (Index channel = 0; channel < outputs; channel += kLanes) {
    biases[channel / kLanes] = bias ? ChannelBlock{0, channel}.read_scalars(bias) : Vec{};
  }
  Vec* weights = biases + panels * kPanelVectors;
  if (winograd) {
    pack_for_winograd(weight, weights, threads);
    return floats;
  }
  parallel_for(ceil_div(outputs, kLanes), threads, [&](Index first, Index last) {
    for (Index vector = first; vector < last; ++vector) {
      const Index panel = vector / kPanelVectors;
      read_weights(weight, vector * kLanes, weights + panel * panel_size + vector % kPanelVectors,
                   vectors_in(panel, outputs));
    }
  });
  return floats;
}

void fused_convolution(View x, View weight, View bias, Index stride, Index padding, int activation,
                       View out, int threads) {
  const auto [batch, outputs, height, width] = out.size;
  const Index pixels = batch * height * width;
  const bool winograd = suits_winograd(weight, stride, padding, out);
  const Pair out_size{height, width};
  // Packs the weights of output channels [first, last), and computes those.
  const auto convolve = [&](Index first, Index last, int threads) {
    const View own_weight = slice(weight, 0, first, last);
    const View own_bias = bias ? slice(bias, 1, first, last) : View{};
    const auto packed = scratch<Vec>(pack_convolution(own_weight, {}, winograd, {}, 1) / kLanes);
    const View to{reinterpret_cast<float*>(packed.get())};
    pack_convolution(own_weight, own_bias, winograd, to, threads);
    const View rows{out.data, {1, 1, pixels, out.size[1]}, {0, 0, out.size[1], 1}};
    const Convolution c{x,
                        packed.get(),
                        packed.get() + ceil_div(last - first, kPanel) * kPanelVectors,
                        {weight.size[2], weight.size[3]},
                        {stride, stride},
                        {padding, padding},
                        out_size,
                        {slice(rows, 3, first, last), {}, {}, Activation(activation)}};
    (winograd ? convolve_by_winograd : convolve_by_panels)(c, threads);
  };
  const Index share = winograd ? 0 : outputs_in_share(x, weight, threads);
  if (share == 0) return convolve(0, outputs, threads);
  parallel_for(ceil_div(outputs, share), threads, [&](Index first, Index last) {
    for (Index i = first; i < last; ++i) {
      convolve(i * share, std::min(out.size[1], (i + 1) * share), 1);
    }
  });
}

Convolution convolution_of(const Call& call) {
  const Views& v = call.operands;
  const std::vector<Index>& n = call.integers;
  const Vec* packed = reinterpret_cast<const Vec*>(v[2].data);
  return {v[1],
          packed,
          packed + ceil_div(v[0].size[3], kPanel) * kPanelVectors,
          {n[0], n[1]},
          {n[2], n[3]},
          {n[4], n[5]},
          {n[6], n[7]},
          {v[0], v[3], v[4], Activation(n[8]), call.reals[0], call.reals[1]}};
}

void steps::convolution(const Call& call) {
  convolve_by_panels(convolution_of(call), call.threads);
}
void steps::winograd(const Call& call) { convolve_by_winograd(convolution_of(call), call.threads); }

}  // namespace uavkernels::UAVKERNELS_ISA
