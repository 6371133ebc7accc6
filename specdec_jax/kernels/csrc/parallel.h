// Divides tasks between the calling thread and XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace specdec {

inline std::atomic<int64_t> most_threads{INT64_MAX};

inline int64_t Threads(xla::ffi::ThreadPool& pool) {
  return std::min<int64_t>(pool.num_threads(), most_threads);
}

// A decoder step is dozens of products of tens of microseconds each, and waking a sleeping
// thread takes about as long as one. So a helper that has finished stays for kLinger, watching
// for the caller's next batch, before it hands its thread back to the pool.
class Team : public std::enable_shared_from_this<Team> {
 public:
  using Task = std::function<void(int64_t)>;

  // Runs task(0) .. task(count - 1). The caller works too and waits only for tasks that have
  // begun, so a busy pool slows it but cannot block it.
  static void Run(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
    thread_local const auto team = std::make_shared<Team>();
    team->Lead(pool, count, task);
  }

 private:
  static constexpr std::chrono::microseconds kLinger{100};

  void Lead(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
    task_ = &task, count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    for (int64_t wanted = std::min(count, Threads(pool)) - 1 - helpers_; wanted > 0; --wanted) {
      ++helpers_;
      pool.Schedule([team = shared_from_this()] { team->Help(); });
    }
    Work();
    for (int spins = 0; unfinished_ > 0; ++spins) Pause(spins);
  }

  void Help() {
    using Clock = std::chrono::steady_clock;
    auto leave = Clock::now() + kLinger;
    for (int spins = 0; Clock::now() < leave; ++spins) {
      if (Work()) leave = Clock::now() + kLinger;
      Pause(spins);
    }
    --helpers_;
  }

  // Holding a claim keeps the leader waiting, which keeps task_ and count_ valid.
  bool Work() {
    bool worked = false;
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(count_ - left);
      --unfinished_;
      worked = true;
    }
    return worked;
  }

  // Gives the core away now and then: the thread that we wait for may need this very one.
  static void Pause(int spins) {
    if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  const Task* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, helpers_{0};
};

}  // namespace specdec
