// Runs the kernels that another process asks for, so that an aarch64 build can serve under qemu.
// A call is a line of words on standard input, and its arrays lie in a file that both sides map.
// emulation.py writes the calls.
#include <fcntl.h>
#include <sys/mman.h>

#include <iostream>
#include <tuple>
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/program.h"

using namespace uavkernels;

namespace {

char* memory;

template <typename T>
void read(T& value) {
  std::cin >> value;
}

template <typename T>
T next();

template <typename T>
void read(T*& pointer) {
  const Index offset = next<Index>();
  pointer = offset < 0 ? nullptr : reinterpret_cast<T*>(memory + offset);
}

void read(float& value) { value = std::stod(next<std::string>()); }

template <typename T, std::size_t Count>
void read(std::array<T, Count>& items) {
  next<Index>();  // Every sequence comes after its length.
  for (T& item : items) item = next<T>();
}

template <typename T>
void read(std::vector<T>& items) {
  items.resize(next<Index>());
  for (T& item : items) item = next<T>();
}

void read(View& view) {
  read(view.data);
  read(view.size);
  read(view.stride);
}

template <typename T>
T next() {
  T value{};
  read(value);
  return value;
}

template <typename Result, typename... Arguments>
Index call(Result (*kernel)(Arguments...)) {
  // Braces evaluate from left to right.
  const std::tuple<std::decay_t<Arguments>...> arguments{next<std::decay_t<Arguments>>()...};
  if constexpr (std::is_void_v<Result>) {
    std::apply(kernel, arguments);
    return 0;
  } else {
    return std::apply(kernel, arguments);
  }
}

Program* program;

void add_step(const std::string& kernel, Views operands, std::vector<Index> offsets,
              std::vector<Index> integers, std::vector<float> reals, bool shared) {
  program->add(kernel, operands, offsets, integers, reals, shared);
}

void run_steps(const std::uint8_t* pixels, Index images, Index image_bytes, float* arenas,
               Index arena_count, Index arena_floats, float* results, Index result_floats,
               int threads, Index steps) {
  Program own(instruction_sets()[0]);
  program = &own;
  for (Index step = 0; step < steps; ++step) call(add_step);
  own.run({pixels, images, image_bytes, arenas, arena_count, arena_floats, results, result_floats},
          0, steps, threads);
}

Index serve(const std::string& name) {
  const Kernels& kernels = *instruction_sets()[0].kernels;
#define UAVKERNELS_SERVE(Signature, kernel) \
  if (name == #kernel) return call(kernels.kernel);
  UAVKERNELS_EACH_KERNEL(UAVKERNELS_SERVE)
  if (name == "run_steps") return call(run_steps);
  throw std::invalid_argument("there is no kernel named " + name);
}

}  // namespace

// The arguments are the shared file and its length.
int main(int, char** arguments) {
  memory = static_cast<char*>(mmap(nullptr, std::stoull(arguments[2]), PROT_READ | PROT_WRITE,
                                   MAP_SHARED, open(arguments[1], O_RDWR), 0));
  std::cout << instruction_sets()[0].name << std::endl;
  for (std::string name; std::cin >> name;) std::cout << serve(name) << std::endl;
}
