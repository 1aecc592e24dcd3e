#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

namespace kiln::test {

inline bool other_threads_sleep() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (task.path().filename() == std::to_string(gettid())) continue;
    std::string stat;
    // The state follows the thread's name, which is in parentheses. One that has ended has none.
    if (std::getline(std::ifstream(task.path() / "stat"), stat) &&
        stat.at(stat.rfind(')') + 2) != 'S') {
      return false;
    }
  }
  return true;
}

/// fork(), for a process that may have threads. Unlike glibc's allocator, that of GCC 12's
/// AddressSanitizer stays locked in the child if another thread was inside it, as one that starts
/// is. So that build first lets the other threads fall asleep. The others fork at once.
inline pid_t fork_child() {
#ifdef __SANITIZE_ADDRESS__
  // Twice, since one thread can wake another in the middle of a look.
  for (int looks = 0; looks < 2; looks = other_threads_sleep() ? looks + 1 : 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
#endif
  return fork();
}

/// Runs `body` in a child process. Catch cannot report from there, so `body` returns its verdict.
template <typename Body>
pid_t spawn(const Body& body) {
  const pid_t child = fork_child();
  if (child != 0) return child;
  try {
    _exit(body() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

inline bool succeeds(pid_t child) {
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

/// A child that hangs counts as one that failed.
template <typename Predicate>
bool holds_in_a_child(const Predicate& predicate) {
  return succeeds(spawn([&] {
    alarm(30);
    return predicate();
  }));
}

}  // namespace kiln::test
