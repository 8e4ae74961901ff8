// A plan's steps that pool and resize maps. Python works out which pixels each output reads.
#include "parallel.h"
#include "steps.h"
#include "vec.h"

namespace uavkernels::UAVKERNELS_ISA {
namespace {

// Folds `count` runs of floats that lie `step` apart into one, and scales it.
template <bool Maximum>
inline void fold(const float* from, Index step, Index count, float scale, float* to, Index length) {
  if (count == 2 && length % kLanes == 0) {  // The usual case needs no inner loop.
    for (Index c = 0; c < length; c += kLanes) {
      const Vec a = load(from + c, kLanes), b = load(from + step + c, kLanes);
      store(to + c, Maximum ? maximum(a, b) : (a + b) * scale, kLanes);
    }
    return;
  }
  for (Index c = 0; c < length; c += kLanes) {
    const int lanes = lanes_from(c, length);
    Vec value = load(from + c, lanes);
    for (Index i = 1; i < count; ++i) {
      const Vec next = load(from + i * step + c, lanes);
      value = Maximum ? maximum(value, next) : value + next;
    }
    store(to + c, Maximum ? value : value * scale, lanes);
  }
}

// Pools down the window's rows into one line, and then along that line.
template <bool Maximum>
void pool_rows(const View out, const View x, const Index* rows, Index first, Index last) {
  const Index channels = x.size[1], *columns = rows + 2 * out.size[2];
  const auto line = scratch<float>(x.size[3] * channels);
  const Index joined = x.stride[3] == channels ? x.size[3] : 1;
  for (Index y = first; y < last; ++y) {
    const Index top = rows[2 * y], height = rows[2 * y + 1] - top;
    for (Index i = 0; i < x.size[3]; i += joined) {
      fold<Maximum>(x.at(0, 0, top, i), x.stride[2], height, 1.0f / height, &line[i * channels],
                    joined * channels);
    }
    for (Index i = 0; i < out.size[3]; ++i) {
      const Index left = columns[2 * i], width = columns[2 * i + 1] - left;
      fold<Maximum>(&line[left * channels], channels, width, 1.0f / width, out.at(0, 0, y, i),
                    channels);
    }
  }
}

inline void blend(const float* a, const float* b, float share, float* to, Index length) {
  for (Index c = 0; c < length; c += kLanes) {
    const int lanes = lanes_from(c, length);
    store(to + c, (1 - share) * load(a + c, lanes) + share * load(b + c, lanes), lanes);
  }
}

}  // namespace

void steps::pool(const Call& call) {
  const auto pool = call.integers[0] ? pool_rows<true> : pool_rows<false>;
  parallel_for(call.operands[0].size[2], call.threads, [&](Index first, Index last) {
    pool(call.operands[0], call.operands[1], &call.integers[1], first, last);
  });
}

void steps::bilinear(const Call& call) {
  parallel_for(call.operands[0].size[2], call.threads, [&](Index first, Index last) {
    const View out = call.operands[0], x = call.operands[1];
    const Index channels = x.size[1], height = out.size[2];
    const auto line = scratch<float>(x.size[3] * channels);
    for (Index y = first; y < last; ++y) {
      const Index top = call.integers[y], bottom = std::min(top + 1, x.size[2] - 1);
      for (Index i = 0; i < x.size[3]; ++i) {
        blend(x.at(0, 0, top, i), x.at(0, 0, bottom, i), call.reals[y], &line[i * channels],
              channels);
      }
      for (Index i = 0; i < out.size[3]; ++i) {
        const Index left = call.integers[height + i], right = std::min(left + 1, x.size[3] - 1);
        blend(&line[left * channels], &line[right * channels], call.reals[height + i],
              out.at(0, 0, y, i), channels);
      }
    }
  });
}

}  // namespace uavkernels::UAVKERNELS_ISA
