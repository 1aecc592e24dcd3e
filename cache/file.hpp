// The system's file calls, with ownership and with errors that name operation, path and reason.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/error.hpp"

namespace kiln::cache {

class IoError : public Error {
 public:
  IoError(std::string_view operation, const std::filesystem::path& path, std::string_view reason);
  IoError(std::string_view operation, const std::filesystem::path& path, int error_number);
};

/// Whether an error says only that a file is not there. NFS says ESTALE once a peer removes it.
inline bool means_absent(int error_number) {
  return error_number == ENOENT || error_number == ESTALE;
}

using Time = std::chrono::system_clock::time_point;

Time modification_time(const struct stat& status);

class File {
 public:
  /// Takes the flags of open(2).
  File(std::filesystem::path path, int flags);
  File(File&& other) noexcept;
  ~File();

  /// Opens a file for reading. Gives nothing if it is absent.
  static std::optional<File> find(std::filesystem::path path);

  [[nodiscard]] struct stat status() const;
  /// The whole content. Throws FormatError if there is more of it than `limit`.
  [[nodiscard]] std::string read(std::uint64_t limit) const;
  void write(std::string_view bytes, std::uint64_t offset = 0) const;
  /// Reports the write errors that a file system defers, as NFS and quotas do.
  void sync_and_close();
  /// Sets the modification time to now, where that is allowed.
  void touch() const noexcept;

  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  File() = default;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// A file that is whole and synced under a random name, and that is removed unless it is published.
class PendingFile {
 public:
  PendingFile(std::filesystem::path destination, std::string_view bytes);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  /// The time by the file system's clock, which on a cluster need not be this machine's.
  [[nodiscard]] Time written() const { return written_; }
  /// Atomically replaces the destination.
  void publish();

 private:
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  Time written_;
};

}  // namespace kiln::cache
