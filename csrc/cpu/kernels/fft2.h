// The transforms along both axes of a map.
#pragma once

#include "fft.h"

namespace uavkernels::UAVKERNELS_ISA {

struct Fft2 {
  Index height, width;
  Fft down, across;

  explicit Fft2(const View& x) : height(x.size[2]), width(x.size[3]), down(height), across(width) {}
  float inverse_scale() const { return 1.0f / static_cast<float>(height * width); }
};

}  // namespace uavkernels::UAVKERNELS_ISA
