// Files whose every failure is an Error that gives the operation, the path and the reason.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace kiln::cli {

/// An open regular file. It keeps its content when a Replacement takes its name.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> into) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
};

/// The file that writing to `path` would create or replace, after symbolic links. Throws unless a
/// Replacement can be expected to succeed there.
std::filesystem::path writable_destination(const std::filesystem::path& path);

/// The same, but against a slip of the hand it refuses a file that `is_kind` does not take for
/// `kind`, such as "a bundle". That sees the file's start.
std::filesystem::path destination_of(std::string_view option, const std::filesystem::path& path,
                                     std::string_view kind, bool (*is_kind)(std::string_view));

/// A file's next content, under a temporary name beside it. The file is untouched until `commit`.
class Replacement {
 public:
  explicit Replacement(std::filesystem::path destination);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void append(std::span<const std::byte> bytes);
  /// Puts the content on the disk. A full disk shows here at the latest.
  void finish();
  void commit();

 private:
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  int descriptor_;
};

/// A whole Replacement, for a file that is written alone.
void replace_file(const std::filesystem::path& destination, std::string_view content);

}  // namespace kiln::cli
