// Private bindings. They trust their arguments: uavkernels.ops checks everything first.
#include <pybind11/pybind11.h>

#include <tuple>

#include "cuda/kernels.h"

namespace py = pybind11;
using namespace uavkernels::cuda;

namespace pybind11::detail {

// Reads a struct from a Python tuple of its fields.
template <typename Struct, typename... Fields>
struct struct_caster {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle source, bool) {
    const auto make = [](Fields... fields) { return Struct{fields...}; };
    value = std::apply(make, source.cast<std::tuple<Fields...>>());
    return true;
  }
};

template <>
struct type_caster<Stencil> : struct_caster<Stencil, int, int, int, int, int, int, int> {};
template <>
struct type_caster<Sampling> : struct_caster<Sampling, int, int, int, int, int, int, int, bool> {};

template <>
struct type_caster<Target> {
  PYBIND11_TYPE_CASTER(Target, const_name("tuple"));

  bool load(handle source, bool) {
    const auto [device, stream, type, vectorized] =
        source.cast<std::tuple<int, std::uintptr_t, int, bool>>();
    value = {device, reinterpret_cast<void*>(stream), static_cast<Type>(type), vectorized};
    return true;
  }
};

template <>
struct type_caster<Matrix> {
  PYBIND11_TYPE_CASTER(Matrix, const_name("tuple | None"));

  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
    const auto [address, stride] = source.cast<std::tuple<std::uintptr_t, Index>>();
    value = {reinterpret_cast<void*>(address), stride};
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cuda, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.attr("architectures") = UAVKERNELS_ARCHITECTURES;
  module.def("convolve", &convolve, without_gil);
  module.def("sum_taps", &sum_taps, without_gil);
  module.def("sample", &sample, without_gil);
  module.def("differentiate_samples", &differentiate_samples, without_gil);
}
