// The one way a tensor reaches C++. Python allocates it and checks its shape.
#pragma once

#include <array>
#include <cstdint>

namespace uavkernels {

using Index = std::int64_t;

// A strided 4-D float32 tensor; feature maps are (batch, channel, row, column).
struct View {
  float* data = nullptr;  // Null for an optional tensor that is absent.
  std::array<Index, 4> size{};
  std::array<Index, 4> stride{};

  explicit operator bool() const { return data != nullptr; }

  float* at(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace uavkernels
