// The CPU kernels' signatures, and the table of them that each instruction set fills.
#pragma once

#include <string>
#include <vector>

#include "common/view.h"

namespace uavkernels {

using Views = std::vector<View>;
using Level = std::array<Index, 3>;  // Height, width and sampling points of one pyramid level.

// Weights are contiguous and biases (1, C, 1, 1). Absent gradients are not computed.
// `direct_sums` rules out the FFT, whose rounding errors reach beyond a pixel's own window.
using DepthwiseForward = void(View x, const Views& weights, const std::vector<Index>& dilations,
                              const Views& biases, bool identity, bool direct_sums, View out,
                              int threads);
using DepthwiseBackward = void(View grad, View x, const Views& weights,
                               const std::vector<Index>& dilations, bool identity, bool direct_sums,
                               View grad_x, const Views& grad_weights, const Views& grad_biases,
                               int threads);

// `value` is absent when it is x. `weight` is expanded to x's shape, or to (B, C, 1, 1) for the
// pointwise kernels. `row_sums` (B, C, H, 3) receives each row's share of the gradients of alpha,
// beta and a pointwise weight.
using FftAttentionForward = void(View x, View value, View weight, View alpha, View beta, View out,
                                 int threads);
using FftAttentionBackward = void(View grad, View x, View value, View weight, View alpha, View beta,
                                  View grad_x, View grad_value, View grad_weight, View row_sums,
                                  int threads);

// Maps have any strides, and fewer than 2^30 pixels. Gradients are dense.
using GridSampleForward = void(View x, View offsets, View gate, View add_to, View out, int threads);
using GridSampleBackward = void(View grad, View x, View offsets, View gate, View grad_x,
                                View grad_offsets, View grad_gate, int threads);

// The same sampling, to an output of any size. `places` (B, 2, h, w) holds x and y in these units:
// pixels, or -1 to 1 between the map's outer edges or between the centres of its outer pixels.
enum Units { kPixels, kEdgeToEdge, kCentreToCentre, kFromOwnPixel };
enum Padding { kZeros, kBorder, kReflection };
using ResampleForward = void(View x, View places, View gate, int units, int padding, View out,
                             int threads);
using ResampleBackward = void(View grad, View x, View places, View gate, int units, int padding,
                              View grad_x, View grad_places, View grad_gate, int threads);

// The last two axes are the matrices, with any strides. `out` is dense.
using MatrixProduct = void(View left, View right, View out, int threads);

// All are (B, tokens or queries, heads, rest) with a last stride of 1, and fewer than 2^30 tokens.
// In the locations and weights each head directly follows the one before.
using DeformableAttentionForward = void(View value, const std::vector<Level>& levels,
                                        View locations, View weights, View out, int threads);
using DeformableAttentionBackward = void(View grad, View value, const std::vector<Level>& levels,
                                         View locations, View weights, View grad_value,
                                         View grad_locations, View grad_weights, int threads);

// All are (B, tokens, heads, width) with a last stride of 1. `softmax` (B, queries, heads, 2) keeps
// each query's largest score and the inverse of its sum for the backward pass.
using AttentionForward = void(View query, View key, View value, float scale, View out, View softmax,
                              int threads);
using AttentionBackward = void(View grad, View query, View key, View value, View out, View softmax,
                               float scale, View grad_query, View grad_key, View grad_value,
                               int threads);

// x and out have a channel stride of 1, and out is dense. The bias is (1, C, 1, 1) or absent.
enum Activation { kNoActivation, kRelu, kSilu, kGelu, kSigmoid, kTanh, kLogit };
using FusedConvolution = void(View x, View weight, View bias, Index stride, Index padding,
                              int activation, View out, int threads);

// Lays out a weight and bias for a plan's convolution, and returns how many floats that takes.
// Without `to`, it only counts them.
using PackConvolution = Index(View weight, View bias, bool winograd, View to, int threads);

// The gradients of a convolution with a square kernel. Maps have a channel stride of 1, and the
// results are dense and channels-last. For the input's, a stride of 1 needs a padding below the
// kernel's side, and the only other stride is 2, of a 3x3 kernel with a padding of 1.
using ConvolutionInputGradient = void(View grad, View weight, Index stride, Index padding,
                                      View grad_x, int threads);
using ConvolutionWeightGradient = void(View grad, View x, Index stride, Index padding,
                                       View grad_weight, View grad_bias, int threads);

// out = activation(BatchNorm(x)) * scale + shift, where the last two are single numbers or absent.
// Maps have a channel stride of 1, and the rest are (1, n, 1, 1). `moments` keeps each channel's
// mean and inverse deviation, side by side, for the backward pass.
using BatchNormForward = void(View x, View weight, View bias, View running_mean,
                              View running_variance, double momentum, double eps, int activation,
                              View scale, View shift, View out, View moments, int threads);
using BatchNormBackward = void(View grad, View x, View weight, View bias, View moments,
                               int activation, View scale, View grad_x, View grad_weight,
                               View grad_bias, View grad_scale, View grad_shift, int threads);

// Each row of `out` is a weighted sum of neighbouring rows of x, and then each column of columns.
// Along an axis, output i starts at input `firsts[i]`, and has row i of `weights` (1, 1, n, taps).
// Maps have a channel stride of 1.
using SeparableResize = void(View x, const std::vector<Index>& first_rows, View row_weights,
                             const std::vector<Index>& first_columns, View column_weights, View out,
                             int threads);

// In place, on stacks (1, matrices, rows, columns). `least_square` is added to each squared norm.
using Polynomial = std::array<float, 3>;
using NewtonSchulz = void(const Views& stacks, Polynomial terms, int steps, float least_square,
                          int threads);

// One step of a plan. kernels/steps.h says what each kernel's arguments mean.
struct Call {
  const Views& operands;
  const std::vector<Index>& integers;
  const std::vector<float>& reals;
  const std::uint8_t* pixels;
  int threads;
};
using StepKernel = void(const Call& call);
using FindStep = StepKernel*(const std::string& name);  // Null for an unknown name.

using Relayout = void(View from, View to, int threads);

#define UAVKERNELS_EACH_KERNEL(X)                               \
  X(DepthwiseForward, depthwise_forward)                        \
  X(DepthwiseBackward, depthwise_backward)                      \
  X(FftAttentionForward, spectral_attention_forward)            \
  X(FftAttentionBackward, spectral_attention_backward)          \
  X(FftAttentionForward, pointwise_attention_forward)           \
  X(FftAttentionBackward, pointwise_attention_backward)         \
  X(GridSampleForward, grid_sample_forward)                     \
  X(GridSampleBackward, grid_sample_backward)                   \
  X(ResampleForward, resample_forward)                          \
  X(ResampleBackward, resample_backward)                        \
  X(MatrixProduct, matrix_product)                              \
  X(DeformableAttentionForward, deformable_attention_forward)   \
  X(DeformableAttentionBackward, deformable_attention_backward) \
  X(AttentionForward, attention_forward)                        \
  X(AttentionBackward, attention_backward)                      \
  X(FusedConvolution, fused_convolution)                        \
  X(PackConvolution, pack_convolution)                          \
  X(ConvolutionInputGradient, convolution_input_gradient)       \
  X(ConvolutionWeightGradient, convolution_weight_gradient)     \
  X(SeparableResize, separable_resize)                          \
  X(NewtonSchulz, newton_schulz)                                \
  X(BatchNormForward, batch_norm_forward)                       \
  X(BatchNormBackward, batch_norm_backward)                     \
  X(Relayout, relayout)

struct Kernels {
#define UAVKERNELS_FIELD(Signature, name) Signature* name;
  UAVKERNELS_EACH_KERNEL(UAVKERNELS_FIELD)
#undef UAVKERNELS_FIELD
  FindStep* find_step;
};

struct InstructionSet {
  std::string name;
  bool supported;  // By this processor.
  const Kernels* kernels;
};

// Those in this build, fastest first.
std::vector<InstructionSet> instruction_sets();

#ifdef UAVKERNELS_ISA
namespace UAVKERNELS_ISA {
#define UAVKERNELS_DECLARE(Signature, name) Signature name;
UAVKERNELS_EACH_KERNEL(UAVKERNELS_DECLARE)
#undef UAVKERNELS_DECLARE
FindStep find_step;
}  // namespace UAVKERNELS_ISA
#endif

}  // namespace uavkernels
