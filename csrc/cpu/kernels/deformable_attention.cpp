// multi_scale_deformable_attention
// One query's samples lie head after head, and the cells of kLanes of them are found at a time.
#include "bilinear.h"
#include "cpu/kernels.h"
#include "parallel.h"
#include "parts.h"
#include "runs.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// The levels that kLanes consecutive samples read.
struct RunLevels {
  IntVec height, width, first_token;
};

// For the samples of one query's `heads` heads.
std::vector<RunLevels> levels_by_run(const std::vector<Level>& levels, Index heads, Index points) {
  std::vector<RunLevels> runs(ceil_div(heads * points, kLanes));
  Index sample = 0;
  for (Index head = 0; head < heads; ++head) {
    Index first_token = 0;
    for (const auto& [height, width, count] : levels) {
      for (const Index end = sample + count; sample < end; ++sample) {
        RunLevels& run = runs[sample / kLanes];
        run.height[sample % kLanes] = static_cast<int>(height);
        run.width[sample % kLanes] = static_cast<int>(width);
        run.first_token[sample % kLanes] = static_cast<int>(first_token);
      }
      first_token += height * width;
    }
  }
  return runs;
}

inline Coordinates to_pixels(Vec locations, IntVec size) {
  // Rounded before the shift, as in the reference: an FMA would put some pixel centres into the
  // cell on their left, where the derivative differs.
  const volatile Vec scaled = locations * to_floats(size);
  return Coordinates(scaled - 0.5f);
}

// Writes `Vectors` vectors of one head's sum over the samples from `first` to `last`. Only the last
// vector may be short, with `count` lanes.
template <int Vectors>
inline void add_up(const Cells* cells, Index first, Index last, const Pixels& map, int count,
                   float* out) {
  Vec sums[Vectors] = {};
  for (std::size_t i = first; i < static_cast<std::size_t>(last); ++i) {
    const Sample sample(cells[i / kLanes], i % kLanes, map);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[v] += sample.read(v * kLanes, v + 1 < Vectors ? kLanes : count);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    store_channels(out + v * kLanes, sums[v], v + 1 < Vectors ? kLanes : count);
  }
}

// Works on some heads of one query at a time.
class Heads {
 public:
  Heads(const View& value, const std::vector<RunLevels>& levels, const View& locations,
        const View& weights)
      : value_(value),
        locations_(locations),
        weights_(weights),
        levels_(levels),
        points_(weights.size[3]),
        channels_(value.size[3]),
        cells_(levels.size()),
        zeros_(channels_),
        unused_(channels_) {}

  __attribute__((flatten, noinline)) void forward(Index image, Index query, const View& out) {
    const Index heads = out.size[2];
    find_cells(image, query, 0, heads * points_);
    for (Index head = 0; head < heads; ++head) {
      const auto add = [&](auto vectors, Index vector, int count) {
        const Pixels map{value_.at(image, 0, head, vector * kLanes), value_.stride[1],
                         zeros_.data()};
        add_up<decltype(vectors)::value>(cells_.data(), head * points_, (head + 1) * points_, map,
                                         count, out.at(image, query, head, vector * kLanes));
      };
      for_each_run<4, true>(0, channels_ / kLanes,
                            [&](auto vectors, Index vector) { add(vectors, vector, kLanes); });
      for_each_channels(channels_ % kLanes, [&](Index, int count) {
        add(std::integral_constant<int, 1>{}, channels_ / kLanes, count);
      });
    }
  }

  __attribute__((flatten, noinline)) void backward(Index image, Index query, Index first_head,
                                                   Index heads, const View& grad,
                                                   const View& grad_value,
                                                   const View& grad_locations,
                                                   const View& grad_weights) {
    const Index points = points_, channels = channels_, samples = heads * points;
    find_cells(image, query, first_head, samples);
    Pixels map{value_.at(image, 0, first_head), value_.stride[1], zeros_.data()};
    Pixels grad_map{grad_value.at(image, 0, first_head), grad_value.stride[1], unused_.data()};
    const float* upstream = grad.at(image, query, first_head);
    for (Index i = 0, point = 0; i < samples; i += kLanes) {
      const int count = lanes_from(i, samples);
      const Cells& cells = cells_[i / kLanes];
      Dots dots;
      for (int lane = 0; lane < count; ++lane) {
        dots.differentiate(cells, lane, upstream, channels, map, grad_map);
        if (++point < points) continue;
        point = 0;  // On to the next head.
        map.first += value_.stride[2], grad_map.first += grad_value.stride[2];
        upstream += grad.stride[2];
      }
      const SampleGradient found = cells.gradient(dots.sums(count));
      const RunLevels& levels = levels_[i / kLanes];
      const Vec scale = load(weights_.at(image, query, first_head) + i, count);
      store(grad_weights.at(image, query, first_head) + i, found.scale, count);
      store_pairs(
          grad_locations.at(image, query, first_head) + 2 * i,
          {scale * found.x * to_floats(levels.width), scale * found.y * to_floats(levels.height)},
          count);
    }
  }

 private:
  View value_, locations_, weights_;
  const std::vector<RunLevels>& levels_;
  Index points_, channels_;
  std::vector<Cells> cells_;
  std::vector<float> zeros_, unused_;

  void find_cells(Index image, Index query, Index first_head, Index samples) {
    const float* locations = locations_.at(image, query, first_head);
    const float* weights = weights_.at(image, query, first_head);
    for_each_vector(samples, [&](Index i, int count) {
      const auto [x, y] = load_pairs(locations + 2 * i, count);
      const auto& [height, width, first_token] = levels_[i / kLanes];
      new (&cells_[i / kLanes]) Cells(to_pixels(x, width), to_pixels(y, height), height, width,
                                      load(weights + i, count), first_token);
    });
  }
};

}  // namespace

void deformable_attention_forward(View value, const std::vector<Level>& levels, View locations,
                                  View weights, View out, int threads) {
  const Index queries = out.size[1];
  const std::vector<RunLevels> runs = levels_by_run(levels, weights.size[2], weights.size[3]);
  parallel_for(out.size[0] * queries, threads, [&](Index first, Index last) {
    Heads heads(value, runs, locations, weights);
    for (Index task = first; task < last; ++task)
      heads.forward(task / queries, task % queries, out);
  });
}

// One task owns some heads of one image, so the scatter needs no atomics.
void deformable_attention_backward(View grad, View value, const std::vector<Level>& levels,
                                   View locations, View weights, View grad_value,
                                   View grad_locations, View grad_weights, int threads) {
  const Index all_heads = value.size[2],
              parts = std::min(all_heads, parts_for(value.size[0], threads));
  const std::vector<RunLevels> runs = levels_by_run(levels, all_heads, weights.size[3]);
  parallel_for(value.size[0] * parts, threads, [&](Index first, Index last) {
    Heads heads(value, runs, locations, weights);
    for (Index task = first; task < last; ++task) {
      const Index image = task / parts, start = all_heads * (task % parts) / parts;
      const Index count = all_heads * (task % parts + 1) / parts - start;
      for (Index token = 0; token < value.size[1]; ++token) {
        clear(grad_value.at(image, token, start), count * value.size[3]);
      }
      for (Index query = 0; query < grad.size[1]; ++query) {
        heads.backward(image, query, start, count, grad, grad_value, grad_locations, grad_weights);
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
