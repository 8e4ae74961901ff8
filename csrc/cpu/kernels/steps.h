// The kernels of a plan's steps, for one image. Each comment lists the operands; the integers; and
// the reals. Results come first. Maps are (1, C, H, W) with a channel stride of 1, and "rows" are
// (1, 1, count, length) with a last stride of 1. models/deploy/plan/encoding.py writes these calls.
#pragma once

#include "cpu/kernels.h"

namespace uavkernels::UAVKERNELS_ISA::steps {

// out map, table (3, 256); the image's height and width. Pixels beyond those are black.
StepKernel pixels;

// out rows, x map, packed weights, rows to add before and after the activation; the kernel's size,
// stride, padding and output size as (rows, columns), the activation; scale, shift.
StepKernel convolution, winograd, small_depthwise;

// out, a, b, all of one shape; the operation, the activation.
StepKernel elementwise;

// out map, x map; whether to take the maximum and not the mean, then each output row's first input
// row and the one past its last, then the same for columns.
StepKernel pool;

// out map, x map; the upper input row of each output row, then the left column of each column; the
// share of the next row or column in each.
StepKernel bilinear;

// out map, x map, weight and bias rows; the groups; epsilon.
StepKernel group_norm;

// These take out rows and x rows.
StepKernel layer_norm;  // Also weight and bias rows; nothing; epsilon.
StepKernel softmax;
StepKernel row_sum;  // Nothing; a factor.
StepKernel row_maximum;

// values rows, int64 indices rows, x rows. Of equal values, the first comes first.
StepKernel top_k;

// out rows, x rows, int64 indices as one row.
StepKernel take_rows;

}  // namespace uavkernels::UAVKERNELS_ISA::steps
