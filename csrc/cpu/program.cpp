#include "cpu/program.h"

#include <omp.h>

#include <algorithm>
#include <deque>
#include <stdexcept>

#include "cpu/team.h"

namespace uavkernels {

void Program::add(const std::string& kernel, Views operands, std::vector<Index> offsets,
                  std::vector<Index> integers, std::vector<float> reals, bool shared) {
  StepKernel* found = kernels_->find_step(kernel);
  if (!found) throw std::invalid_argument("a plan has no kernel named " + kernel);
  steps_.push_back({found, std::move(operands), std::move(offsets), std::move(integers),
                    std::move(reals), shared});
}

void Program::run_image(const Batch& batch, Index image, float* arena, Index first, Index last,
                        int threads) const {
  Views operands;
  for (Index index = first; index < last; ++index) {
    const Step& step = steps_[index];
    operands = step.operands;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (step.offsets[i] >= 0) operands[i].data = arena + step.offsets[i];
    }
    step.kernel({operands, step.integers, step.reals, batch.pixels + image * batch.image_bytes,
                 step.shared ? threads : 1});
  }
  std::copy_n(arena, batch.result_floats, batch.results + image * batch.result_floats);
}

void Program::run(const Batch& batch, Index first, Index last, int threads) const {
  // Thread t is member t / count of team t % count. Should OpenMP start fewer threads than it is
  // asked for, the leaders that it does start take on their work.
  const int count = static_cast<int>(std::min<Index>(batch.arena_count, threads));
  std::deque<Team> teams;
  for (int team = 0; team < count; ++team) teams.emplace_back(ceil_div(threads - team, count));
  std::atomic<Index> next_image{0};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    Team& team = teams[thread % count];
    if (thread >= count) {
      team.help(thread / count);
    } else {
      Team::led() = &team;
      try {
        float* arena = batch.arenas + thread * batch.arena_floats;
        for (Index image = next_image++; image < batch.images; image = next_image++) {
          run_image(batch, image, arena, first, last, team.size());
        }
      } catch (...) {  // An exception that left the region would end the process.
#pragma omp critical
        failure = std::current_exception();
      }
      Team::led() = nullptr;
      team.dismiss();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace uavkernels
