// The table of a plan's kernels, with the steps that only call one of the ops' own.
#include "steps.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// out, x, a weight for each dilation, the biases; identity, direct_sums, the dilations.
void depthwise(const Call& call) {
  const Views& v = call.operands;
  const std::vector<Index> dilations(call.integers.begin() + 2, call.integers.end());
  const auto biases = v.begin() + 2 + dilations.size();
  depthwise_forward(v[1], Views(v.begin() + 2, biases), dilations, Views(biases, v.end()),
                    call.integers[0], call.integers[1], v[0], call.threads);
}

// out, softmax, query, key, value; nothing; the scale.
void attention(const Call& call) {
  const Views& v = call.operands;
  attention_forward(v[2], v[3], v[4], call.reals[0], v[0], v[1], call.threads);
}

// out, value, locations, weights; each level's height, width and points.
void deformable_attention(const Call& call) {
  const Views& v = call.operands;
  const std::vector<Index>& n = call.integers;
  std::vector<Level> levels;
  for (std::size_t i = 0; i < n.size(); i += 3) levels.push_back({n[i], n[i + 1], n[i + 2]});
  deformable_attention_forward(v[1], levels, v[2], v[3], v[0], call.threads);
}

// out, x, value, weight, alpha, beta
template <FftAttentionForward* Forward>
void fft_attention(const Call& call) {
  const Views& v = call.operands;
  Forward(v[1], v[2], v[3], v[4], v[5], v[0], call.threads);
}

// out, x, offsets, gate, add_to
void grid_sample(const Call& call) {
  const Views& v = call.operands;
  grid_sample_forward(v[1], v[2], v[3], v[4], v[0], call.threads);
}

}  // namespace

StepKernel* find_step(const std::string& name) {
  constexpr std::pair<const char*, StepKernel*> kSteps[] = {
      {"attention", attention},
      {"bilinear", steps::bilinear},
      {"convolution", steps::convolution},
      {"deformable_attention", deformable_attention},
      {"depthwise", depthwise},
      {"elementwise", steps::elementwise},
      {"grid_sample", grid_sample},
      {"group_norm", steps::group_norm},
      {"layer_norm", steps::layer_norm},
      {"pixels", steps::pixels},
      {"pointwise_attention", fft_attention<pointwise_attention_forward>},
      {"pool", steps::pool},
      {"row_maximum", steps::row_maximum},
      {"row_sum", steps::row_sum},
      {"small_depthwise", steps::small_depthwise},
      {"softmax", steps::softmax},
      {"spectral_attention", fft_attention<spectral_attention_forward>},
      {"take_rows", steps::take_rows},
      {"top_k", steps::top_k},
      {"winograd", steps::winograd},
  };
  for (const auto& [known, kernel] : kSteps) {
    if (name == known) return kernel;
  }
  return nullptr;
}

}  // namespace uavkernels::UAVKERNELS_ISA
