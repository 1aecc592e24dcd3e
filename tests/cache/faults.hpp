// Makes the cache library's system calls fail, and its ids collide, for the life of an object.
#pragma once

#include <optional>

namespace kiln::test {

enum class Call { open, fstat, pread, pwrite, fsync, close, rename, unlink, mkdir, fcntl, opendir };

class Fault {
 public:
  /// In place of an error number: the process dies by SIGKILL.
  static constexpr int kills = -1;
  /// The same for SIGSTOP. The call goes ahead when the process does.
  static constexpr int stops = -2;

  /// Fails the calls of one kind with `error_number`: all, or `only` the one counted from 0.
  Fault(Call call, int error_number, std::optional<int> only = std::nullopt);
  Fault(const Fault&) = delete;
  Fault& operator=(const Fault&) = delete;
  ~Fault();

  [[nodiscard]] int strikes() const { return strikes_; }

  /// Counts a call. If it is to fail, sets errno and returns true.
  static bool strike(Call call);

 private:
  Call call_;
  int error_number_;
  std::optional<int> only_;
  int calls_ = 0;
  int strikes_ = 0;
  Fault* outer_;
};

/// As on NFS, a write goes where its process believes the file to end.
class NoAtomicAppend {
 public:
  NoAtomicAppend();
  NoAtomicAppend(const NoAtomicAppend&) = delete;
  NoAtomicAppend& operator=(const NoAtomicAppend&) = delete;
  ~NoAtomicAppend();
};

class EqualIds {
 public:
  EqualIds();
  EqualIds(const EqualIds&) = delete;
  EqualIds& operator=(const EqualIds&) = delete;
  ~EqualIds();
};

}  // namespace kiln::test
