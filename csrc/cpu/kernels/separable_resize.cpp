// Resizes a map by any filter that treats rows and columns apart. Its gradient is such a filter
// too.
#include "cpu/kernels.h"
#include "parallel.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// The weighted sum of `taps` runs of floats that lie `step` apart.
inline void mix(const float* from, Index step, const float* weights, Index taps, float* to,
                Index length) {
  for_each_vector(length, [&](Index first, int count) {
    Vec total{};
    for (Index tap = 0; tap < taps; ++tap) {
      total += weights[tap] * load(from + tap * step + first, count);
    }
    store(to + first, total, count);
  });
}

}  // namespace

void separable_resize(View x, const std::vector<Index>& first_rows, View row_weights,
                      const std::vector<Index>& first_columns, View column_weights, View out,
                      int threads) {
  const Index channels = x.size[1], height = out.size[2];
  const Index joined = x.stride[3] == channels ? x.size[3] : 1;  // Pixels that lie end to end.
  parallel_for(out.size[0] * height, threads, [&](Index first, Index last) {
    const auto line = scratch<float>(x.size[3] * channels);
    for (Index row = first; row < last; ++row) {
      const Index image = row / height, y = row % height;
      for (Index i = 0; i < x.size[3]; i += joined) {
        mix(x.at(image, 0, first_rows[y], i), x.stride[2], row_weights.at(0, 0, y),
            row_weights.size[3], &line[i * channels], joined * channels);
      }
      for (Index i = 0; i < out.size[3]; ++i) {
        mix(&line[first_columns[i] * channels], channels, column_weights.at(0, 0, i),
            column_weights.size[3], out.at(image, 0, y, i), channels);
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
