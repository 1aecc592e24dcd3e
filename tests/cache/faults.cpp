#include "tests/cache/faults.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <cerrno>
#include <csignal>
#include <string>
#include <utility>

#include "cache/key.hpp"

namespace kiln::test {
namespace {

thread_local Fault* innermost = nullptr;
thread_local bool ids_are_equal = false;
thread_local int ignored_flags = 0;

}  // namespace

Fault::Fault(Call call, int error_number, std::optional<int> only)
    : call_(call),
      error_number_(error_number),
      only_(only),
      outer_(std::exchange(innermost, this)) {}

Fault::~Fault() { innermost = outer_; }

bool Fault::strike(Call call) {
  for (Fault* fault = innermost; fault != nullptr; fault = fault->outer_) {
    if (fault->call_ != call) continue;
    const int index = fault->calls_++;
    if (fault->only_.value_or(index) != index) continue;
    if (fault->error_number_ == kills) std::raise(SIGKILL);
    if (fault->error_number_ == stops) {
      std::raise(SIGSTOP);
      continue;
    }
    ++fault->strikes_;
    errno = fault->error_number_;
    return true;
  }
  return false;
}

NoAtomicAppend::NoAtomicAppend() { ignored_flags = O_APPEND; }
NoAtomicAppend::~NoAtomicAppend() { ignored_flags = 0; }

EqualIds::EqualIds() { ids_are_equal = true; }
EqualIds::~EqualIds() { ids_are_equal = false; }

#define WRAP(name, parameters, arguments)                            \
  extern "C" int __real_##name parameters;                           \
  extern "C" int __wrap_##name parameters {                          \
    return Fault::strike(Call::name) ? -1 : __real_##name arguments; \
  }

WRAP(open, (const char* path, int flags, mode_t mode), (path, flags & ~ignored_flags, mode))
WRAP(fstat, (int file, struct stat* status), (file, status))
WRAP(fsync, (int file), (file))
WRAP(rename, (const char* from, const char* to), (from, to))
WRAP(unlink, (const char* path), (path))
WRAP(mkdir, (const char* path, mode_t mode), (path, mode))
WRAP(fcntl, (int file, int command, void* argument), (file, command, argument))

extern "C" {

// Transfers are cut in half, as the system is free to do.
ssize_t __real_pread(int file, void* data, size_t size, off_t offset);
ssize_t __wrap_pread(int file, void* data, size_t size, off_t offset) {
  return Fault::strike(Call::pread) ? -1 : __real_pread(file, data, (size + 1) / 2, offset);
}

ssize_t __real_pwrite(int file, const void* data, size_t size, off_t offset);
ssize_t __wrap_pwrite(int file, const void* data, size_t size, off_t offset) {
  return Fault::strike(Call::pwrite) ? -1 : __real_pwrite(file, data, (size + 1) / 2, offset);
}

// Linux frees the descriptor even when close fails.
int __real_close(int file);
int __wrap_close(int file) {
  const int result = __real_close(file);
  return Fault::strike(Call::close) ? -1 : result;
}

DIR* __real_opendir(const char* path);
DIR* __wrap_opendir(const char* path) {
  return Fault::strike(Call::opendir) ? nullptr : __real_opendir(path);
}

}  // extern "C"

std::string real_id(const cache::Key& key) __asm__("__real__ZNK4kiln5cache3Key2idB5cxx11Ev");
std::string wrapped_id(const cache::Key& key) __asm__("__wrap__ZNK4kiln5cache3Key2idB5cxx11Ev");
std::string wrapped_id(const cache::Key& key) {
  return ids_are_equal ? std::string(cache::digest_length, '0') : real_id(key);
}

}  // namespace kiln::test
