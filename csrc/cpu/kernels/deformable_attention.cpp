// multi_scale_deformable_attention
#include "bilinear.h"
#include "cpu/kernels.h"
#include "parallel.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// The level that a sampling point reads.
struct PointLevel {
  Index height, width, first_token;
};

std::vector<PointLevel> levels_by_point(const std::vector<Level>& levels) {
  std::vector<PointLevel> by_point;
  Index first_token = 0;
  for (const auto& [height, width, points] : levels) {
    by_point.insert(by_point.end(), points, {height, width, first_token});
    first_token += height * width;
  }
  return by_point;
}

inline Coordinate to_pixels(float location, Index size) {
  // Rounded before the shift, as in the reference: an FMA would put some pixel centres into the
  // cell on their left, where the derivative differs.
  const volatile float scaled = location * static_cast<float>(size);
  return {0, scaled - 0.5f};
}

inline Cell cell_at(const float* location, const PointLevel& level) {
  return {to_pixels(location[0], level.width), to_pixels(location[1], level.height), level.height,
          level.width};
}

struct Term {
  const float* channels;
  float weight;
};

}  // namespace

void deformable_attention_forward(View value, const std::vector<Level>& levels, View locations,
                                  View weights, View out, int threads) {
  const std::vector<PointLevel> points = levels_by_point(levels);
  const Index queries = out.size[1], heads = out.size[2], channels = out.size[3];
  const Index token_stride = value.stride[1];
  parallel_for(out.size[0] * heads * queries, threads, [&](Index first, Index last) {
    const auto terms = scratch<Term>(4 * points.size());
    for (Index task = first; task < last; ++task) {
      const Index image = task / queries / heads, head = task / queries % heads;
      const Index query = task % queries;
      const float* location = locations.at(image, query, head);
      const float* attention = weights.at(image, query, head);

      // Listing the corners first lets their cache misses overlap.
      Index listed = 0;
      for (std::size_t p = 0; p < points.size(); ++p) {
        const float* map = value.at(image, points[p].first_token, head);
        cell_at(location + 2 * p, points[p])
            .for_each_corner(points[p].width * token_stride, token_stride,
                             [&](int, Index offset, float weight) {
                               __builtin_prefetch(map + offset);
                               terms[listed++] = {map + offset, weight * attention[p]};
                             });
      }
      for (Index c = 0; c < channels; c += kLanes) {
        const int count = lanes_from(c, channels);
        Vec even{}, odd{};
        for (Index i = 0; i < listed; i += 2) {
          even += terms[i].weight * load(terms[i].channels + c, count);
          if (i + 1 < listed) odd += terms[i + 1].weight * load(terms[i + 1].channels + c, count);
        }
        store(out.at(image, query, head, c), even + odd, count);
      }
    }
  });
}

// One task owns one head of one image, so the scatter needs no atomics.
void deformable_attention_backward(View grad, View value, const std::vector<Level>& levels,
                                   View locations, View weights, View grad_value,
                                   View grad_locations, View grad_weights, int threads) {
  const std::vector<PointLevel> points = levels_by_point(levels);
  const Index tokens = value.size[1], heads = value.size[2], channels = value.size[3];
  parallel_for(value.size[0] * tokens, threads, [&](Index first, Index last) {
    std::fill(grad_value.data + first * heads * channels, grad_value.data + last * heads * channels,
              0.0f);
  });
  parallel_for(value.size[0] * heads, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index image = task / heads, head = task % heads;
      for (Index query = 0; query < grad.size[1]; ++query) {
        const float* upstream = grad.at(image, query, head);
        const float* location = locations.at(image, query, head);
        const float* attention = weights.at(image, query, head);
        float* grad_location = grad_locations.at(image, query, head);
        float* grad_attention = grad_weights.at(image, query, head);
        for (std::size_t p = 0; p < points.size(); ++p) {
          const PointLevel& level = points[p];
          const Cell cell = cell_at(location + 2 * p, level);
          const SampleGradient sample =
              cell.gradient(upstream, channels, value.at(image, level.first_token, head),
                            level.width * value.stride[1], value.stride[1]);
          grad_attention[p] = sample.scale;
          grad_location[2 * p] = attention[p] * sample.x * level.width;
          grad_location[2 * p + 1] = attention[p] * sample.y * level.height;
          cell.scatter(upstream, attention[p], channels,
                       grad_value.at(image, level.first_token, head),
                       level.width * grad_value.stride[1], grad_value.stride[1]);
        }
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
