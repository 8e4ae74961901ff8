// Private bindings. They trust their arguments: uavkernels.ops checks everything first.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <tuple>

#include "cpu/kernels.h"
#include "cpu/program.h"

namespace py = pybind11;
using uavkernels::Index;
using uavkernels::InstructionSet;
using uavkernels::Kernels;
using uavkernels::Program;
using uavkernels::View;

namespace pybind11::detail {

// A View is None or (address, shape, strides), so that nothing links against libtorch.
template <>
struct type_caster<View> {
  PYBIND11_TYPE_CASTER(View, const_name("View"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    using Dimensions = std::array<Index, 4>;
    const auto [address, size, stride] =
        source.cast<std::tuple<std::uintptr_t, Dimensions, Dimensions>>();
    value = {reinterpret_cast<float*>(address), size, stride};
    return true;
  }
};

}  // namespace pybind11::detail

namespace {

template <typename Result, typename... Arguments>
void bind(py::class_<InstructionSet>& type, const char* name,
          Result (*Kernels::*kernel)(Arguments...)) {
  type.def(
      name,
      [kernel](const InstructionSet& set, Arguments... arguments) {
        return (set.kernels->*kernel)(arguments...);
      },
      py::call_guard<py::gil_scoped_release>());
}

// The address of an array, how many rows it has, and their length.
using Rows = std::tuple<std::uintptr_t, Index, Index>;

void run_program(const Program& program, Rows pixels, Rows arenas, Rows results, Index first,
                 Index last, int threads) {
  using std::get;
  program.run({reinterpret_cast<const std::uint8_t*>(get<0>(pixels)), get<1>(pixels),
               get<2>(pixels), reinterpret_cast<float*>(get<0>(arenas)), get<1>(arenas),
               get<2>(arenas), reinterpret_cast<float*>(get<0>(results)), get<2>(results)},
              first, last, threads);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<InstructionSet> type(module, "InstructionSet");
  type.def_readonly("name", &InstructionSet::name);
  type.def_readonly("supported", &InstructionSet::supported);
#define UAVKERNELS_BIND(Signature, name) bind(type, #name, &Kernels::name);
  UAVKERNELS_EACH_KERNEL(UAVKERNELS_BIND)
  module.def("instruction_sets", &uavkernels::instruction_sets);
  py::class_<Program>(module, "Program")
      .def("add", &Program::add)
      .def("run", &run_program, py::call_guard<py::gil_scoped_release>());
  type.def("new_program", [](const InstructionSet& set) { return Program(set); });
}
