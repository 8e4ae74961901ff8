// The depthwise stencil. A thread keeps a strip of one row in registers, for a few channels, so
// every pixel that it loads serves all the taps of a segment.
#include "cuda/pack.cuh"

namespace uavkernels::cuda {
namespace {

constexpr int kStrip = 8;
constexpr int kChannelsInABlock = 32;

// A strip's columns are `step` apart, so `step` strips interleave.
__host__ __device__ int strip_count(Stencil s) {
  return ceil_div(s.width, s.step * kStrip) * (s.step < s.width ? s.step : s.width);
}

__device__ int strip_start(int strip, Stencil s) {
  return strip / s.step * (s.step * kStrip) + strip % s.step;
}

// One row of a map, in this thread's channels. It reads as zeros off the map.
template <typename Element, int kWidth>
struct Row {
  const Element* start;
  Index stride;
  unsigned width;

  __device__ Row(Matrix map, Stencil s, int row, int down, int channel)
      : start(row_of<Element>(map, static_cast<Index>(row + down) * s.width) + channel),
        stride(map.stride) {
    const int y = row % s.height + down;
    width = y >= 0 && y < s.height ? s.width : 0;
  }

  __device__ Pack<kWidth> operator[](int column) const {
    return Pack<kWidth>::load(start + column * stride, static_cast<unsigned>(column) < width);
  }
};

template <typename Element, int kWidth, int kLength>
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(Matrix x, Matrix weights, Matrix starts, Matrix out, Stencil s) {
  const int blocks = ceil_div<int>(s.channels, blockDim.x * kWidth), strips = strip_count(s);
  const int channel = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * kWidth;
  const int first = strip_start(blockIdx.x / blocks % strips, s);
  const int row = blockIdx.x / blocks / strips * blockDim.y + threadIdx.y;
  if (row >= s.rows || channel >= s.channels) return;

  const auto weight = [&](int slot) {
    return Pack<kWidth>::load(row_of<float>(weights, slot) + channel);
  };
  Pack<kWidth> sums[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) sums[i] = weight(s.segments * kLength);
  for (int segment = 0; segment < s.segments; ++segment) {
    const int* start = row_of<int>(starts, segment);
    const Row<Element, kWidth> source(x, s, row, start[0], channel);
    Pack<kWidth> taps[kLength];
#pragma unroll
    for (int tap = 0; tap < kLength; ++tap) taps[tap] = weight(segment * kLength + tap);
#pragma unroll
    for (int i = 0; i < kStrip + kLength - 1; ++i) {
      const Pack<kWidth> pixel = source[first + start[1] + i * s.step];
#pragma unroll
      for (int tap = 0; tap < kLength; ++tap) {
        if (i - tap >= 0 && i - tap < kStrip) sums[i - tap].add(taps[tap], pixel);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    const int column = first + i * s.step;
    const Index pixel = static_cast<Index>(row) * s.width + column;
    if (column < s.width) sums[i].store(row_of<Element>(out, pixel) + channel);
  }
}

template <typename Element, int kWidth, int kLength>
__global__ void __launch_bounds__(kThreads)
    sum_taps_kernel(Matrix x, Matrix grad, Matrix starts, Matrix out, int parts, Stencil s) {
  const int blocks = ceil_div<int>(s.channels, blockDim.x * kWidth), strips = strip_count(s);
  const int channel = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * kWidth;
  const int segment = blockIdx.x / blocks % s.segments, part = blockIdx.x / blocks / s.segments;
  const int down = row_of<int>(starts, segment)[0], across = row_of<int>(starts, segment)[1];

  Pack<kWidth> sums[kLength + 1];  // The last is the bias's.
  for (int tile = part; tile < ceil_div<int>(s.rows, blockDim.y) * strips; tile += parts) {
    const int row = tile / strips * blockDim.y + threadIdx.y, first = strip_start(tile % strips, s);
    if (row >= s.rows || channel >= s.channels) continue;
    const Row<Element, kWidth> source(x, s, row, down, channel), upstream(grad, s, row, 0, channel);
    Pack<kWidth> gradients[kStrip];
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      gradients[i] = upstream[first + i * s.step];
      sums[kLength].add(1.0f, gradients[i]);
    }
#pragma unroll
    for (int i = 0; i < kStrip + kLength - 1; ++i) {
      const Pack<kWidth> pixel = source[first + across + i * s.step];
#pragma unroll
      for (int tap = 0; tap < kLength; ++tap) {
        if (i - tap >= 0 && i - tap < kStrip) sums[tap].add(gradients[i - tap], pixel);
      }
    }
  }

  // The block's rows are added in a fixed order.
  __shared__ Stored<float, kWidth> shared[kLength + 1][kThreads];
#pragma unroll
  for (int tap = 0; tap <= kLength; ++tap) {
    sums[tap].store(shared[tap][threadIdx.y * blockDim.x + threadIdx.x].lanes);
  }
  __syncthreads();
  if (channel >= s.channels) return;
  for (int tap = threadIdx.y; tap < kLength + (segment == 0); tap += blockDim.y) {
    Pack<kWidth> total;
    for (int thread = threadIdx.x; thread < kThreads; thread += blockDim.x) {
      total.add(1.0f, Pack<kWidth>::load(shared[tap][thread].lanes));
    }
    const Index slot = tap < kLength ? segment * kLength + tap : s.segments * kLength;
    total.store(row_of<float>(out, part) + slot * s.channels + channel);
  }
}

// Calls visit(an element, the width and length as Constants, lanes, blocks of channels).
template <typename Visit>
void with_instance(Target target, Stencil s, const Visit& visit) {
  with_elements<4>(target, [&](auto element, auto width) {
    const int lanes = lanes_for(s.channels / width, kChannelsInABlock / width);
    const Index blocks = ceil_div(s.channels, lanes * width);
    if (s.length == 1) return visit(element, width, Constant<1>{}, lanes, blocks);
    if (s.length == 3) return visit(element, width, Constant<3>{}, lanes, blocks);
    if (s.length == 5) return visit(element, width, Constant<5>{}, lanes, blocks);
    if (s.length == 7) return visit(element, width, Constant<7>{}, lanes, blocks);
    throw std::invalid_argument("no stencil has segments of that length");
  });
}

}  // namespace

void convolve(Target target, Matrix x, Matrix weights, Matrix starts, Matrix out, Stencil s) {
  with_instance(target, s, [&](auto element, auto width, auto length, int lanes, Index blocks) {
    launch(target,
           convolve_kernel<decltype(element), decltype(width)::value, decltype(length)::value>,
           blocks * strip_count(s) * ceil_div(s.rows, kThreads / lanes), lanes, x, weights, starts,
           out, s);
  });
}

void sum_taps(Target target, Matrix x, Matrix grad, Matrix starts, Matrix sums, int parts,
              Stencil s) {
  with_instance(target, s, [&](auto element, auto width, auto length, int lanes, Index blocks) {
    launch(target,
           sum_taps_kernel<decltype(element), decltype(width)::value, decltype(length)::value>,
           blocks * s.segments * parts, lanes, x, grad, starts, sums, parts, s);
  });
}

}  // namespace uavkernels::cuda
