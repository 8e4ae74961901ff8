// A plan's executor: a list of kernel calls for one image, replayed on an arena.
#pragma once

#include "cpu/kernels.h"

namespace uavkernels {

// Where one call's images, arenas and results lie. Each image's results are the arena's first
// floats.
struct Batch {
  const std::uint8_t* pixels;
  Index images, image_bytes;
  float* arenas;
  Index arena_count, arena_floats;
  float* results;
  Index result_floats;
};

class Program {
 public:
  explicit Program(const InstructionSet& set) : kernels_(set.kernels) {}

  // An operand with an offset lies in the arena, and its own address is ignored. One whose offset
  // is negative is a constant, or is absent. A step that is not `shared` runs on one thread.
  void add(const std::string& kernel, Views operands, std::vector<Index> offsets,
           std::vector<Index> integers, std::vector<float> reals, bool shared);

  // Runs steps [first, last) on each image. The threads form one team for each arena.
  void run(const Batch& batch, Index first, Index last, int threads) const;

 private:
  struct Step {
    StepKernel* kernel;
    Views operands;
    std::vector<Index> offsets, integers;
    std::vector<float> reals;
    bool shared;
  };

  const Kernels* kernels_;
  std::vector<Step> steps_;

  void run_image(const Batch& batch, Index image, float* arena, Index first, Index last,
                 int threads) const;
};

}  // namespace uavkernels
