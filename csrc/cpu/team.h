// Threads that stay in one parallel region for a whole plan, and help its leader with each step.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace uavkernels {

class Team {
 public:
  explicit Team(int size) : parts_(size) {}

  // The team that this thread leads, if any.
  static Team*& led() {
    static thread_local Team* team = nullptr;
    return team;
  }

  int size() const { return static_cast<int>(parts_.size()); }

  // Calls job(part) for each part below `count`, which is at most size(). The leader does any part
  // that its helper has not begun, so a helper that has lost its core holds nobody up.
  template <typename Job>
  void share(int count, const Job& job) {
    if (count == 1) return job(0);
    for (int part = 0; part < count; ++part) {
      parts_[part].job = &job;
      parts_[part].call = [](const void* job, int part) { (*static_cast<const Job*>(job))(part); };
      parts_[part].state.store(kOffered, std::memory_order_release);
    }
    for (int part = 0; part < count; ++part) try_part(part);
    for (int part = 0; part < count; ++part) {
      wait_until([&] { return parts_[part].state.load(std::memory_order_acquire) == kDone; });
    }
    for (int part = 0; part < count; ++part) {
      if (parts_[part].failure) std::rethrow_exception(parts_[part].failure);
    }
  }

  // Does this helper's part of each job, until the team is dismissed.
  void help(int part) {
    while (!dismissed_) wait_until([&] { return try_part(part) || dismissed_; });
  }

  void dismiss() { dismissed_ = true; }

 private:
  enum State { kDone, kOffered, kTaken };

  struct alignas(64) Part {
    std::atomic<State> state{kDone};
    const void* job = nullptr;
    void (*call)(const void*, int) = nullptr;
    std::exception_ptr failure;
  };

  std::vector<Part> parts_;
  std::atomic<bool> dismissed_{false};

  bool try_part(int index) {
    Part& part = parts_[index];
    State offered = kOffered;
    if (part.state.load(std::memory_order_relaxed) != kOffered ||
        !part.state.compare_exchange_strong(offered, kTaken, std::memory_order_acquire)) {
      return false;
    }
    try {
      part.call(part.job, index);
    } catch (...) {
      part.failure = std::current_exception();
    }
    part.state.store(kDone, std::memory_order_release);
    return true;
  }

  // Most waits last microseconds. A longer one offers the core to other threads.
  template <typename Condition>
  static void wait_until(const Condition& condition) {
    constexpr int kSpins = 1000;
    for (int spins = 0; !condition();) {
      if (spins == kSpins) {
        std::this_thread::yield();
        continue;
      }
      ++spins;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }
};

}  // namespace uavkernels
