// Weighted bilinear sampling. Each item is taken by some lanes of a warp, side by side along its
// channels.
#include "cuda/pack.cuh"

namespace uavkernels::cuda {
namespace {

constexpr int kWarp = 32;
// Outside any map, and still a 32-bit integer beside a pixel's own place.
constexpr float kFar = 1e9f;

struct Inputs {
  Matrix value, positions, weights, levels;
  Sampling sizes;
};

struct Gradients {
  float *positions, *weights, *value;
  int* targets;
  float* factors;
};

// `cell` is the floor, so a whole pixel takes the right-sided derivative.
struct Coordinate {
  int cell;
  float fraction;

  __device__ Coordinate(float position, int own, int side, bool relative) {
    if (!relative) position *= side;
    // This also keeps the product and the difference apart. Fused, they would round a pixel's
    // centre into another cell than the reference does.
    if (!(fabsf(position) < kFar)) position = -kFar;
    if (!relative) position -= 0.5f;
    const float whole = floorf(position);
    cell = static_cast<int>(whole) + (relative ? own : 0);
    fraction = position - whole;
  }
};

// One point of one item. Its corners are top left, top right, bottom left and bottom right.
struct Sample {
  int tokens[4];  // Among the whole batch's, or -1 off the map.
  float across, down, weight;
  int height, width;

  __device__ Sample(const Inputs& in, int row, int head, int point) {
    const Sampling& s = in.sizes;
    const int* level = row_of<int>(in.levels, point);
    height = level[1], width = level[2];
    const float* position = row_of<float>(in.positions, row) + 2 * (head * s.points + point);
    const int query = s.relative ? row % s.queries : 0;
    const Coordinate x(position[0], query % width, width, s.relative);
    const Coordinate y(position[1], query / width, height, s.relative);
    across = x.fraction, down = y.fraction;
    weight = in.weights.data ? row_of<float>(in.weights, row)[head * s.weights_step + point] : 1;
    const int first = row / s.queries * s.tokens + level[0];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int top = y.cell + corner / 2, left = x.cell + corner % 2;
      const bool on_map = top >= 0 && top < height && left >= 0 && left < width;
      tokens[corner] = on_map ? first + top * width + left : -1;
    }
  }

  __device__ float factor(int corner) const {
    return weight * ((corner / 2 ? down : 1 - down) * (corner % 2 ? across : 1 - across));
  }

  template <typename Element, int kWidth>
  __device__ Pack<kWidth> load(Matrix value, int corner, int column) const {
    return Pack<kWidth>::load(row_of<Element>(value, tokens[corner]) + column, tokens[corner] >= 0);
  }
};

template <typename Element, int kWidth>
__global__ void __launch_bounds__(kThreads) sample_kernel(Inputs in, Matrix add_to, Matrix out) {
  const Sampling& s = in.sizes;
  const int item = blockIdx.x * blockDim.y + threadIdx.y;
  if (item >= s.items) return;
  const int row = item / s.heads, head = item % s.heads;
  for (int channel = threadIdx.x * kWidth; channel < s.width; channel += blockDim.x * kWidth) {
    const int column = head * s.width + channel;
    auto total = Pack<kWidth>::load(row_of<Element>(add_to, row) + column, add_to.data != nullptr);
#pragma unroll 2
    for (int point = 0; point < s.points; ++point) {
      const Sample sample(in, row, head, point);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        total.add(sample.factor(corner), sample.load<Element, kWidth>(in.value, corner, column));
      }
    }
    total.store(row_of<Element>(out, row) + column);
  }
}

// Adjacent lanes add to adjacent addresses, four at a time where the GPU can.
template <typename Element, int kWidth>
__device__ void scatter(const Sample& sample, const Element* upstream, Sampling s, int head,
                        float* grad_value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  constexpr int kAtOnce = kWidth;
#else
  constexpr int kAtOnce = 1;
#endif
  for (int channel = threadIdx.x * kAtOnce; channel < s.width; channel += blockDim.x * kAtOnce) {
    const auto gradient = Pack<kAtOnce>::load(upstream + channel);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (sample.tokens[corner] < 0) continue;
      const Index target = sample.tokens[corner] * s.heads + head;
      Pack<kAtOnce> term;
      term.add(sample.factor(corner), gradient);
      using Added = std::conditional_t<kAtOnce == 4, float4, float>;
      Added added;
      term.store(reinterpret_cast<float*>(&added));
      atomicAdd(reinterpret_cast<Added*>(grad_value + target * s.width + channel), added);
    }
  }
}

// Here the lanes take one point of one item.
template <typename Element, int kWidth>
__global__ void __launch_bounds__(kThreads)
    differentiate_kernel(Inputs in, Matrix grad, Gradients out) {
  const Sampling& s = in.sizes;
  const int item = blockIdx.x / s.points * blockDim.y + threadIdx.y, point = blockIdx.x % s.points;
  // Lanes past the end still take part in their warp's shuffles.
  const bool present = item < s.items;
  const int row = present ? item / s.heads : 0, head = item % s.heads;
  const Sample sample(in, row, head, point);
  const Element* upstream = row_of<Element>(grad, row) + head * s.width;

  float dots[4] = {};
  for (int channel = threadIdx.x * kWidth; channel < s.width; channel += blockDim.x * kWidth) {
    const auto gradient = Pack<kWidth>::load(upstream + channel);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int column = head * s.width + channel;
      dots[corner] += gradient.dot(sample.load<Element, kWidth>(in.value, corner, column));
    }
  }
  if (present && out.value) scatter<Element, kWidth>(sample, upstream, s, head, out.value);

  const float x = sample.across, y = sample.down;
  const float top = (1 - x) * dots[0] + x * dots[1], bottom = (1 - x) * dots[2] + x * dots[3];
  float by_weight = (1 - y) * top + y * bottom, by_y = bottom - top;
  float by_x = (1 - y) * (dots[1] - dots[0]) + y * (dots[3] - dots[2]);
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    by_weight += __shfl_xor_sync(~0u, by_weight, distance);
    by_x += __shfl_xor_sync(~0u, by_x, distance);
    by_y += __shfl_xor_sync(~0u, by_y, distance);
  }
  if (!present || threadIdx.x != 0) return;

  const Index index = static_cast<Index>(item) * s.points + point;
  out.positions[2 * index] = sample.weight * by_x * (s.relative ? 1 : sample.width);
  out.positions[2 * index + 1] = sample.weight * by_y * (s.relative ? 1 : sample.height);
  out.weights[index] = by_weight;
  if (!out.targets) return;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int token = sample.tokens[corner];
    out.targets[4 * index + corner] = token < 0 ? -1 : token * s.heads + head;
    out.factors[4 * index + corner] = sample.factor(corner);
  }
}

}  // namespace

void sample(Target target, Matrix value, Matrix positions, Matrix weights, Matrix levels,
            Sampling s, Matrix add_to, Matrix out) {
  with_elements<8>(target, [&](auto element, auto width) {
    const int lanes = lanes_for(s.width / width, kWarp);
    launch(target, sample_kernel<decltype(element), decltype(width)::value>,
           ceil_div(s.items, kThreads / lanes), lanes, Inputs{value, positions, weights, levels, s},
           add_to, out);
  });
}

void differentiate_samples(Target target, Matrix value, Matrix positions, Matrix weights,
                           Matrix levels, Sampling s, Matrix grad, Matrix grad_positions,
                           Matrix grad_weights, Matrix grad_value, Matrix targets, Matrix factors) {
  const auto floats = [](Matrix matrix) { return static_cast<float*>(matrix.data); };
  const Gradients out{floats(grad_positions), floats(grad_weights), floats(grad_value),
                      static_cast<int*>(targets.data), floats(factors)};
  with_elements<4>(target, [&](auto element, auto width) {
    const int lanes = lanes_for(s.width / width, kWarp);
    launch(target, differentiate_kernel<decltype(element), decltype(width)::value>,
           static_cast<Index>(ceil_div(s.items, kThreads / lanes)) * s.points, lanes,
           Inputs{value, positions, weights, levels, s}, grad, out);
  });
}

}  // namespace uavkernels::cuda
