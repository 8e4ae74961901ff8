// The product of a deformable convolution's weight, as it lies, and its samples.
#include "cpu/kernels.h"
#include "parallel.h"
#include "prefetch.h"
#include "small_product.h"

namespace uavkernels::UAVKERNELS_ISA {

void matrix_product(View left, View right, View out, int threads) {
  // A tile is as many vectors of columns as keep its sums in the second-level cache.
  constexpr Index kSums = (256 << 10) / sizeof(Vec), kMostVectors = 128 / kLanes;
  constexpr Index kRows = 12;  // Of the weight, at a time.
  const Index groups = out.size[1], rows = out.size[2], columns = out.size[3];
  const Index depth = right.size[2], vectors = ceil_div(columns, kLanes);
  const Index tile = std::clamp<Index>(kSums / rows / kProductColumns * kProductColumns,
                                       kProductColumns, kMostVectors);
  parallel_for(out.size[0] * groups * vectors, threads, [&](Index first, Index last) {
    const auto buffer = scratch<Vec>((kDepth + rows) * tile);
    const Matrix<Vec> block{buffer.get(), 1, kDepth}, sums{buffer.get() + kDepth * tile, 1, rows};
    for (Index task = first, count; task < last; task += count) {
      const Index image = task / vectors / groups, group = task / vectors % groups;
      const Index start = task % vectors * kLanes;
      count = std::min({tile, last - task, vectors - task % vectors});
      const Index width = std::min(count * kLanes, columns - start);
      const Matrix<float> weights{left.at(image, group), left.stride[2], left.stride[3]};
      std::fill_n(sums.data, rows * count, Vec{});
      for (Index k = 0; k < depth; k += kDepth) {
        const Index terms = std::min(kDepth, depth - k);
        for (Index i = 0; i < terms; ++i) {
          prefetch_rows(right.at(image, group, k + i + kDepth, start), 0, 1, width);
          for_each_vector(width, [&](Index c, int lanes) {
            const float* from = right.at(image, group, k + i, start + c);
            block(i, c / kLanes) = load_spaced(from, right.stride[3], lanes);
          });
        }
        for (Index row = 0; row < rows; row += kRows) {
          if (weights.column_stride ==
              1) {  // Short pieces of long rows, which nothing else fetches.
            const bool is_last = row + kRows >= rows;
            prefetch_rows(is_last ? &weights(0, k + kDepth) : &weights(row + kRows, k),
                          weights.row_stride, kRows, kDepth);
          }
          multiply<true>(weights.from(row, k), block, sums.from(row, 0),
                         std::min(kRows, rows - row), terms, count);
        }
      }
      for (Index row = 0; row < rows; ++row) {
        for_each_vector(width, [&](Index c, int lanes) {
          store(out.at(image, group, row, start + c), sums(row, c / kLanes), lanes);
        });
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
