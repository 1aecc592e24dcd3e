#include "src/runtime/cpu/thread.hpp"

#include <pthread.h>

#include <csignal>
#include <cstddef>

namespace kiln::runtime::cpu {

bool start_thread(void* (*routine)(void*), void* argument) {
  constexpr std::size_t stack_size = std::size_t{8} << 20;
  // The host's signals belong on the host's threads, but a fault must reach its crash handler.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread{};
  const bool has_started = pthread_create(&thread, &attributes, routine, argument) == 0;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return has_started;
}

}  // namespace kiln::runtime::cpu
