#include "codegen/cpu/element_lock.hpp"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace kiln::codegen::cpu {
namespace {

constexpr std::size_t cache_line_bytes = 64;

struct alignas(cache_line_bytes) Lock {
  std::atomic_flag is_held;
};

std::array<Lock, 64> locks;

std::atomic_flag& lock_of(const void* address) {
  return locks[reinterpret_cast<std::uintptr_t>(address) / cache_line_bytes % locks.size()].is_held;
}

}  // namespace

void lock_element(const void* address) {
  // A forked child has none of the threads that held these.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(nullptr, nullptr, [] {
      for (Lock& lock : locks) lock.is_held.clear();
    });
  });
  while (lock_of(address).test_and_set(std::memory_order_acquire)) sched_yield();
}

void unlock_element(const void* address) { lock_of(address).clear(std::memory_order_release); }

}  // namespace kiln::codegen::cpu
