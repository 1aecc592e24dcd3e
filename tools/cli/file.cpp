#include "tools/cli/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "tools/cli/errors.hpp"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(std::string_view operation, const fs::path& path, std::string_view reason) {
  throw Error(fmt::format("cannot {} {}: {}", operation, quote(path.native()), reason));
}

std::string last_reason() { return std::generic_category().message(errno); }

fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / fmt::format(".kiln-{:08x}{:08x}.tmp", random(), random());
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer before it could be refused.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail("open", path_, last_reason());
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("read", path_, "it is not a regular file");
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("read", path_, last_reason());
    if (count == 0) fail("read", path_, "it became shorter while it was open");
    offset += static_cast<std::uint64_t>(count);
    into = into.subspan(static_cast<std::size_t>(count));
  }
}

fs::path writable_destination(const fs::path& path) {
  std::error_code error;
  fs::path destination = fs::weakly_canonical(fs::current_path() / path, error);
  if (error) fail("write", path, error.message());
  if (const fs::file_status status = fs::status(destination, error); fs::exists(status)) {
    if (!fs::is_regular_file(status)) fail("write", path, "it is not a regular file");
    if (access(destination.c_str(), W_OK) != 0) fail("write", path, last_reason());
  }
  if (access((destination.parent_path() / "").c_str(), W_OK | X_OK) != 0) {
    fail("write", path, last_reason());
  }
  return destination;
}

fs::path destination_of(std::string_view option, const fs::path& path, std::string_view kind,
                        bool (*is_kind)(std::string_view)) {
  fs::path destination = writable_destination(path);
  if (!fs::exists(destination)) return destination;
  const InputFile file(destination);
  std::string start(std::min<std::uint64_t>(file.size(), 8192), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.empty() || is_kind(start)) return destination;
  throw UsageError(
      fmt::format("{} would replace {}, which is not {}", option, quote(path.native()), kind));
}

Replacement::Replacement(fs::path destination)
    : destination_(std::move(destination)), temporary_(temporary_beside(destination_)) {
  struct stat existing{};
  const bool replaces = stat(destination_.c_str(), &existing) == 0;
  const mode_t mode = replaces ? existing.st_mode & 0777 : 0666;
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) fail("write", destination_, last_reason());
  // Undoes the umask. A file system without modes refuses, which is no reason to lose the result.
  if (replaces) fchmod(descriptor_, mode);
}

Replacement::~Replacement() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void Replacement::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("write", destination_, last_reason());
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void Replacement::finish() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) {
    fail("write", destination_, last_reason());
  }
}

void Replacement::commit() {
  if (std::rename(temporary_.c_str(), destination_.c_str()) != 0) {
    fail("replace", destination_, last_reason());
  }
  temporary_.clear();
}

void replace_file(const fs::path& destination, std::string_view content) {
  Replacement file(destination);
  file.append(std::as_bytes(std::span(content)));
  file.finish();
  file.commit();
}

}  // namespace kiln::cli
