// A large kernel by FFTs along the rows and plain sums down the columns: about 110 operations for
// each pixel of a 31x31 kernel, not 961. Unlike a 2-D FFT it works on bands that stay in cache.
#pragma once

#include <optional>

#include "channel_block.h"
#include "depthwise_plan.h"
#include "fft.h"
#include "parallel.h"
#include "runs.h"

namespace uavkernels::UAVKERNELS_ISA {

// Rows are cut into pieces of `columns`, which with their halo fit a transform of `length`.
struct RowPieces {
  Index length, columns;

  // None where the direct sums are the faster, which cost `direct` for a row of a channel block.
  static std::optional<RowPieces> choose(const DepthwisePlan& plan, Index width, Index direct) {
    constexpr Index kLeastTaps = 121, kTransformCost = 80;  // As measured, in FMAs a point.
    const Stencil& pass = plan.passes[0];
    if (plan.passes.size() > 1 || pass.dilation > 1 || pass.taps() < kLeastTaps) return {};
    std::optional<RowPieces> best;
    Index least = direct;
    for (const Index length : {24, 32, 40, 48, 60, 72, 80, 96, 120, 144}) {  // Two passes each.
      // A whole row's two halos are the same zeros.
      const Index columns = width + pass.radius_x <= length ? width : length - 2 * pass.radius_x;
      if (columns < 1) continue;
      const Index cost = ceil_div(width, columns) * length * (2 * pass.rows() + kTransformCost);
      if (cost < least) least = cost, best = {length, columns};
    }
    return best;
  }

  Index bins() const { return length / 2 + 1; }
};

// out[t] = the sum over k of conj(taps[k]) * in[t + k], where `in` is zero outside [first, last).
template <bool Add>
__attribute__((flatten, noinline)) void correlate_bins(const Complex* taps, Index tap_count,
                                                       const Complex* in, Index first, Index last,
                                                       Complex* out, Index count) {
  for_each_run<kRegisters == 32 ? 8 : 5, false>(0, count, [&](auto tile, Index start) {
    constexpr int kTile = decltype(tile)::value;
    Vec re[kTile] = {}, im[kTile] = {};
    const Index end = std::min(tap_count, last - start);
    for (Index k = std::max<Index>(0, first - start - kTile + 1); k < end; ++k) {
      const Vec tap_re = taps[k].re, tap_im = taps[k].im;
      const Complex* values = opaque(in + start + k);
#pragma GCC unroll 8
      for (int t = 0; t < kTile; ++t) {
        re[t] += tap_re * values[t].re;
        im[t] += tap_re * values[t].im;
        re[t] += tap_im * values[t].im;
        im[t] -= tap_im * values[t].re;
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTile; ++t) {
      const Complex sum{re[t], im[t]};
      out[start + t] = Add ? out[start + t] + sum : sum;
    }
  });
}

// One thread's buffers for bands of up to `rows` rows.
class SpectralBand {
 public:
  SpectralBand(const Stencil& pass, RowPieces pieces, Index rows, bool for_taps)
      : pass_(pass),
        pieces_(pieces),
        fft_(pieces.length),
        input_(pieces.bins(), rows + 2 * pass.radius_y),
        taps_(pieces.bins(), pass.rows()),
        other_(pieces.bins(), for_taps ? rows : 0),
        tap_sums_(pieces.bins(), for_taps ? pass.rows() : 0),
        column_(scratch<Complex>(rows + 2 * pass.radius_y)) {}

  // For rows [top, bottom) of a block: out = map * taps + bias, if there is an `out`, and
  // sums = the correlation of `other` with the map, then the map's sum, if there is an `other`.
  // It gives up at a NaN or infinity, which it would spread along whole rows.
  bool run(const View& map, ChannelBlock block, Index top, Index bottom, const Vec* taps,
           const View& out, const View& other, Vec* sums) {
    const Index rows = bottom - top, width = map.size[3], taps_across = pass_.columns();
    const Index above = std::min(top, pass_.radius_y), first = pass_.radius_y - above;
    const Index read = above + std::min(map.size[2], bottom + pass_.radius_y) - top;
    const float scale = 0.25f / pieces_.length;
    if (out) {
      transform(taps_, pass_.rows(), [&](Index y, Vec* row) {
        for (Index x = 0; x < taps_across; ++x) row[x] = scale * taps[y * taps_across + x];
        return Span{0, taps_across};
      });
    }
    if (other) tap_sums_.clear();
    Vec map_sum{};
    std::fill_n(column_.get(), rows + 2 * pass_.radius_y, Complex{});

    for (Index left = 0; left < width; left += pieces_.columns) {
      const Index right = std::min(width, left + pieces_.columns), halo = pass_.radius_x;
      const Index start = std::max<Index>(0, left - halo), end = std::min(width, right + halo);
      const View source = slice(map, 3, start, end);
      transform(input_, read, [&](Index y, Vec* row) {
        block.read_row(source, top - above + y, row + start - left + halo);
        if (other && y >= above && y < above + rows) {
          map_sum += std::accumulate(row + halo, row + halo + right - left, Vec{});
        }
        return Span{start - left + halo, end - left + halo};
      });
      if (other) {
        transform(other_, rows, [&](Index y, Vec* row) {
          block.read_row(slice(other, 3, left, right), top + y, row);
          return Span{0, right - left};
        });
      }
      if (!input_.is_finite(read) || (other && !other_.is_finite(rows))) return false;
      for (Index bin = 0; bin < pieces_.bins(); ++bin) {
        std::copy_n(input_[bin], read, &column_[first]);
        if (other) {
          correlate_bins<true>(other_[bin], rows, column_.get(), first, first + read,
                               tap_sums_[bin], pass_.rows());
        }
        if (out) {
          correlate_bins<false>(taps_[bin], pass_.rows(), column_.get(), first, first + read,
                                input_[bin], rows);
        }
      }
      if (out) {
        transform_back(input_, rows, [&](Index y, Vec* row) {
          for (Index x = 0; x < right - left; ++x) row[x] += taps[pass_.taps()];
          block.write_row(slice(out, 3, left, right), top + y, row);
        });
      }
    }
    if (!other) return true;
    transform_back(tap_sums_, pass_.rows(), [&](Index y, const Vec* row) {
      for (Index x = 0; x < taps_across; ++x) sums[y * taps_across + x] = scale * row[x];
    });
    sums[pass_.taps()] = map_sum;
    return true;
  }

 private:
  struct Span {
    Index first, last;
  };

  // By bin, then by row.
  struct Spectra {
    Index pitch, size;
    std::unique_ptr<Complex[]> values;

    // An odd pitch spreads a row over the cache's sets.
    Spectra(Index bins, Index rows)
        : pitch((rows + 1) | 1), size(bins * pitch), values(scratch<Complex>(size)) {}
    Complex* operator[](Index bin) const { return &values[bin * pitch]; }
    // Bin 0 is a row's sum.
    bool is_finite(Index rows) const {
      Vec total{};
      for (Index y = 0; y < rows; ++y) total += values[y].re;
      return std::isfinite(sum(total));
    }
    void clear() { std::fill_n(values.get(), size, Complex{}); }
  };

  const Stencil pass_;
  const RowPieces pieces_;
  RealFft fft_;
  Spectra input_, taps_, other_, tap_sums_;
  std::unique_ptr<Complex[]> column_;

  // fill(y, row) writes a span of the row, and the rest is zero.
  template <typename Fill>
  void transform(Spectra& to, Index rows, const Fill& fill) {
    for (Index y = 0; y < rows; y += 2) {
      for (int i = 0; i < 2; ++i) {
        Vec* row = fft_.row(i);
        const Span span = y + i < rows ? fill(y + i, row) : Span{};
        std::fill(row, row + span.first, Vec{});
        std::fill(row + span.last, row + pieces_.length, Vec{});
      }
      fft_.forward(to[0] + y, to[0] + y + 1, to.pitch);
    }
  }

  template <typename Use>
  void transform_back(Spectra& from, Index rows, const Use& use) {
    for (Index y = 0; y < rows; y += 2) {
      fft_.backward(from[0] + y, from[0] + std::min(y + 1, rows - 1), from.pitch);
      for (int i = 0; i < 2 && y + i < rows; ++i) use(y + i, fft_.row(i));
    }
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
