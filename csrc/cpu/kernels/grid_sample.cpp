// deformable_grid_sample
#include "bilinear.h"
#include "cpu/kernels.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

inline Cell cell_at(const View& offsets, Index image, Index group, Index y, Index x) {
  const float* offset = offsets.at(image, 2 * group, y, x);
  return {{x, offset[0]}, {y, offset[offsets.stride[1]]}, offsets.size[2], offsets.size[3]};
}

inline float gate_at(const View& gate, Index image, Index y, Index x) {
  return gate ? *gate.at(image, 0, y, x) : 1.0f;
}

// Calls visit(image, y, x) for every pixel.
template <typename Visit>
void for_each_pixel(const View& map, int threads, const Visit& visit) {
  const Index height = map.size[2], width = map.size[3];
  parallel_for(map.size[0] * height, threads, [&](Index first, Index last) {
    const Visit local = visit;  // Stores cannot alias a copy, so its captures stay in registers.
    for (Index row = first; row < last; ++row) {
      for (Index x = 0; x < width; ++x) local(row / height, row % height, x);
    }
  });
}

// Any pixel may send gradient to any other, so threads divide the channels and not the pixels.
void scatter_to_input(View grad, View offsets, View gate, View grad_x, int threads) {
  constexpr Index kCacheLine = 64 / sizeof(float);
  const Index height = grad.size[2], width = grad.size[3];
  const Index groups = offsets.size[1] / 2, channels = grad.size[1] / groups;
  const Index planes = grad.size[0] * groups;
  const Index slab = ceil_div(channels, ceil_div(threads, planes) * kCacheLine) * kCacheLine;
  const Index slabs = ceil_div(channels, slab);
  parallel_for(planes * slabs, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index image = task / slabs / groups, group = task / slabs % groups;
      const Index start = task % slabs * slab, count = std::min(slab, channels - start);
      const Index channel = group * channels + start;
      for (Index y = 0; y < height; ++y) {
        for (Index x = 0; x < width; ++x) std::fill_n(grad_x.at(image, channel, y, x), count, 0.f);
      }
      for (Index y = 0; y < height; ++y) {
        for (Index x = 0; x < width; ++x) {
          cell_at(offsets, image, group, y, x)
              .scatter(grad.at(image, channel, y, x), gate_at(gate, image, y, x), count,
                       grad_x.at(image, channel), grad_x.stride[2], grad_x.stride[3]);
        }
      }
    }
  });
}

}  // namespace

void grid_sample_forward(View input, View offsets, View gate, View add_to, View out, int threads) {
  const Index groups = offsets.size[1] / 2, channels = input.size[1] / groups;
  for_each_pixel(input, threads, [=](Index image, Index y, Index x) {
    const float scale = gate_at(gate, image, y, x);
    const float* map = input.at(image);
    const float* addend = add_to ? add_to.at(image, 0, y, x) : nullptr;
    float* result = out.at(image, 0, y, x);
    for (Index group = 0; group < groups; ++group) {
      const Cell cell = cell_at(offsets, image, group, y, x);
      for (Index c = group * channels, end = c + channels; c < end; c += kLanes) {
        const int count = lanes_from(c, end);
        const Vec sample = cell.sample(map + c, input.stride[2], input.stride[3], count);
        store(result + c, scale * sample + (addend ? load(addend + c, count) : Vec{}), count);
      }
    }
  });
}

void grid_sample_backward(View grad, View input, View offsets, View gate, View grad_x,
                          View grad_offsets, View grad_gate, int threads) {
  const Index groups = offsets.size[1] / 2, channels = input.size[1] / groups;
  for_each_pixel(input, threads, [=](Index image, Index y, Index x) {
    const float scale = gate_at(gate, image, y, x);
    float gate_sum = 0;
    for (Index group = 0; group < groups; ++group) {
      const SampleGradient sample =
          cell_at(offsets, image, group, y, x)
              .gradient(grad.at(image, group * channels, y, x), channels,
                        input.at(image, group * channels), input.stride[2], input.stride[3]);
      *grad_offsets.at(image, 2 * group, y, x) = scale * sample.x;
      *grad_offsets.at(image, 2 * group + 1, y, x) = scale * sample.y;
      gate_sum += sample.scale;
    }
    if (grad_gate) *grad_gate.at(image, 0, y, x) = gate_sum;
  });
  scatter_to_input(grad, offsets, gate, grad_x, threads);
}

}  // namespace uavkernels::UAVKERNELS_ISA
