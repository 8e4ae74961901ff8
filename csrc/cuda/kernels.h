// The CUDA kernels' signatures. Python allocates every matrix and checks every size.
#pragma once

#include <cstdint>

namespace uavkernels::cuda {

using Index = std::int64_t;

enum class Type { kFloat32, kFloat16, kBfloat16 };

struct Target {
  int device;
  void* stream;
  Type type;        // Of the data. Weights, positions and sums are float32.
  bool vectorized;  // Every row and head starts at a multiple of 8 elements.
};

// Its rows are contiguous. Outputs are dense.
struct Matrix {
  void* data;  // Null for an optional one that is absent.
  Index stride;
};

// A map is a matrix of pixels by channels, with the images' rows one after another. Its taps come
// in `segments` horizontal runs of `length`, with `step` columns from one tap to the next.
struct Stencil {
  int rows, height, width, channels, segments, length, step;
};

// `weights` has a row for each tap, then one for the bias. `starts` holds each run's first tap.
void convolve(Target target, Matrix x, Matrix weights, Matrix starts, Matrix out, Stencil stencil);
// `sums` receives the gradient of `weights`, in `parts` that the caller adds up.
void sum_taps(Target target, Matrix x, Matrix grad, Matrix starts, Matrix sums, int parts,
              Stencil stencil);

// An item is one head of one query. uavkernels.ops.sampling describes the matrices.
struct Sampling {
  int items, heads, width, queries, tokens, weights_step, points;
  bool relative;
};

void sample(Target target, Matrix value, Matrix positions, Matrix weights, Matrix levels,
            Sampling sampling, Matrix add_to, Matrix out);
void differentiate_samples(Target target, Matrix value, Matrix positions, Matrix weights,
                           Matrix levels, Sampling sampling, Matrix grad, Matrix grad_positions,
                           Matrix grad_weights, Matrix grad_value, Matrix targets, Matrix factors);

}  // namespace uavkernels::cuda
