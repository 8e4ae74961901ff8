// Folds parallel depthwise branches into as few convolutions as cost no extra taps.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"

namespace uavkernels::UAVKERNELS_ISA {

// A kernel's reach, less the taps that can only ever see padding.
struct Stencil {
  Index dilation, radius_y, radius_x;
  Index first_tap = 0;  // Where its taps start among those of all passes.

  Index rows() const { return 2 * radius_y + 1; }
  Index columns() const { return 2 * radius_x + 1; }
  Index taps() const { return rows() * columns(); }
  Index reach_y() const { return radius_y * dilation; }
  Index reach_x() const { return radius_x * dilation; }

  bool covers(const Stencil& other) const {
    return (other.taps() == 1 || other.dilation % dilation == 0) && other.reach_y() <= reach_y() &&
           other.reach_x() <= reach_x();
  }
};

// 3+5+7 becomes one 7x7 pass. 1x31 and 31x1 alone stay two passes, not one of 961 taps.
class DepthwisePlan {
 public:
  std::vector<Stencil> passes;
  Index taps = 0, halo_y = 0, halo_x = 0;

  DepthwisePlan(const View& x, const Views& weights, const std::vector<Index>& dilations)
      : pass_of_(weights.size()) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto radius = [&](int axis) {
        return std::min(weights[i].size[axis] / 2, (x.size[axis] - 1) / dilations[i]);
      };
      const Index radius_y = radius(2), radius_x = radius(3);
      branches_.push_back({radius_y + radius_x > 0 ? dilations[i] : 1, radius_y, radius_x});
    }
    std::vector<std::size_t> largest_first(weights.size());
    std::iota(largest_first.begin(), largest_first.end(), 0);
    std::stable_sort(largest_first.begin(), largest_first.end(),
                     [&](auto a, auto b) { return branches_[a].taps() > branches_[b].taps(); });
    for (const std::size_t i : largest_first) place(i);
  }

  // Calls visit(row, column, tap) for each entry of a branch's weight that can see the map.
  // `flipped` turns each pass by 180 degrees, as the backward pass needs it.
  template <typename Visit>
  void for_each_tap(std::size_t i, const View& weight, bool flipped, const Visit& visit) const {
    const Stencil &branch = branches_[i], &pass = passes[pass_of_[i]];
    const Index step = (flipped ? -1 : 1) * branch.dilation / pass.dilation;
    for (Index y = -branch.radius_y; y <= branch.radius_y; ++y) {
      for (Index x = -branch.radius_x; x <= branch.radius_x; ++x) {
        visit(weight.size[2] / 2 + y, weight.size[3] / 2 + x,
              pass.first_tap + pass.taps() / 2 + step * (y * pass.columns() + x));
      }
    }
  }

  // A table holds a vector for each tap of each pass, and then one for the bias.
  Index entries() const { return taps + 1; }
  Index centre_tap() const { return passes[0].taps() / 2; }

 private:
  std::vector<Stencil> branches_;
  std::vector<std::size_t> pass_of_;

  void place(std::size_t i) {
    const Stencil& branch = branches_[i];
    const auto host = std::find_if(passes.begin(), passes.end(),
                                   [&](const Stencil& pass) { return pass.covers(branch); });
    pass_of_[i] = host - passes.begin();
    if (host != passes.end()) return;
    passes.push_back({branch.dilation, branch.radius_y, branch.radius_x, taps});
    taps += branch.taps();
    halo_y = std::max(halo_y, branch.reach_y());
    halo_x = std::max(halo_x, branch.reach_x());
  }
};

}  // namespace uavkernels::UAVKERNELS_ISA
