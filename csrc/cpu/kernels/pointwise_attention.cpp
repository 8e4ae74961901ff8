// fft_channel_attention with one weight per channel, where ifft2(w * fft2(v)) is just w * v.
#include "channel_block.h"
#include "cpu/kernels.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

struct Rows {
  Vec *x, *value, *spare;  // `value` is `x` when the call has no value of its own.
};

// Calls visit(block, y, rows) for every row of every channel block.
template <typename Visit>
void for_each_row(const View& x, const View& value, int threads, const Visit& visit) {
  const Index height = x.size[2], width = x.size[3], blocks = count_blocks(x);
  parallel_for(x.size[0] * height * blocks, threads, [&](Index first, Index last) {
    const auto buffer = scratch<Vec>(3 * width);
    const Rows rows{&buffer[0], &buffer[value ? width : 0], &buffer[2 * width]};
    for (Index task = first; task < last; ++task) {
      // Walk memory in order: across channels if they are interleaved, else down the rows.
      const bool interleaved = x.stride[1] == 1;
      const Index within = task % (height * blocks);
      const Index y = interleaved ? within / blocks : within % height;
      const ChannelBlock block{task / (height * blocks),
                               (interleaved ? within % blocks : within / height) * kLanes};
      block.read_row(x, y, rows.x);
      if (value) block.read_row(value, y, rows.value);
      visit(block, y, rows);
    }
  });
}

inline Vec sign(Vec value) { return value > 0 ? splat(1) : (value < 0 ? splat(-1) : Vec{}); }

}  // namespace

void pointwise_attention_forward(View x, View value, View weight, View alpha, View beta, View out,
                                 int threads) {
  const Index width = x.size[3];
  for_each_row(x, value, threads, [&](ChannelBlock block, Index y, Rows rows) {
    const Vec w = block.read_scalars(weight);
    const Vec a = block.read_scalars(alpha), b = block.read_scalars(beta);
    for (Index i = 0; i < width; ++i) {
      const Vec product = w * rows.value[i];
      rows.x[i] = a * (product < 0 ? -product : product) + b * rows.x[i];
    }
    block.write_row(out, y, rows.x);
  });
}

void pointwise_attention_backward(View grad, View x, View value, View weight, View alpha, View beta,
                                  View grad_x, View grad_value, View, View row_sums, int threads) {
  const Index width = x.size[3];
  for_each_row(x, value, threads, [&](ChannelBlock block, Index y, Rows rows) {
    const Vec w = block.read_scalars(weight);
    const Vec a = block.read_scalars(alpha), b = block.read_scalars(beta);
    Vec* upstream = rows.spare;
    block.read_row(grad, y, upstream);
    Vec signed_sum{}, residual_sum{};
    for (Index i = 0; i < width; ++i) {
      const Vec signed_grad = upstream[i] * sign(w * rows.value[i]);
      signed_sum += signed_grad * rows.value[i];
      residual_sum += upstream[i] * rows.x[i];
      rows.value[i] = a * w * signed_grad;
      upstream[i] = b * upstream[i] + (value ? Vec{} : rows.value[i]);
    }
    const Vec sums[3] = {w * signed_sum, residual_sum, a * signed_sum};
    block.write_row(row_sums, y, sums);
    block.write_row(grad_x, y, upstream);
    if (value) block.write_row(grad_value, y, rows.value);
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
