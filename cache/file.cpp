#include "cache/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <system_error>
#include <utility>

#include "cache/encoding.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::cache {
namespace {

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

int open_descriptor(const std::filesystem::path& path, int flags) {
  // The folder keeps entries private, so its owner can share them all with one chmod.
  constexpr mode_t mode = 0644;
  return uninterrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); });
}

// Process ids repeat across containers, and a generator's state repeats across fork.
std::filesystem::path random_sibling(const std::filesystem::path& path) {
  std::uint64_t random = 0;
  if (::getentropy(&random, sizeof random) != 0) throw IoError("name a file for", path, errno);
  return fmt::format("{}.{:016x}.tmp", path.native(), random);
}

// Writing past this limit would kill the host with SIGXFSZ.
bool exceeds_file_size_limit(std::uint64_t bytes) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
}

}  // namespace

IoError::IoError(std::string_view operation, const std::filesystem::path& path,
                 std::string_view reason)
    : Error(
          fmt::format("cannot {} '{}': {}", operation, detail::printable(path.native()), reason)) {}

IoError::IoError(std::string_view operation, const std::filesystem::path& path, int error_number)
    : IoError(operation, path, std::generic_category().message(error_number)) {}

Time modification_time(const struct stat& status) {
  using namespace std::chrono;
  // A file system can hold times that the clock cannot.
  constexpr seconds latest = duration_cast<seconds>(Time::duration::max()) - 1s;
  return Time(std::clamp(seconds(status.st_mtim.tv_sec), 0s, latest)) +
         duration_cast<Time::duration>(nanoseconds(status.st_mtim.tv_nsec));
}

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(open_descriptor(path_, flags)) {
  if (descriptor_ < 0) throw IoError("open", path_, errno);
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::optional<File> File::find(std::filesystem::path path) {
  File file;
  file.path_ = std::move(path);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.descriptor_ = open_descriptor(file.path_, O_RDONLY | O_NONBLOCK);
  if (file.descriptor_ >= 0) return file;
  if (means_absent(errno)) return std::nullopt;
  throw IoError("open", file.path_, errno);
}

struct stat File::status() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) throw IoError("examine", path_, errno);
  return status;
}

std::string File::read(std::uint64_t limit) const {
  const struct stat status = this->status();
  if (!S_ISREG(status.st_mode)) throw IoError("read", path_, "it is not a regular file");
  if (std::cmp_greater(status.st_size, limit)) {
    throw FormatError(fmt::format("it has {} bytes, and the limit is {}", status.st_size, limit));
  }
  std::string bytes(status.st_size, '\0');
  for (off_t done = 0; done < status.st_size;) {
    const ssize_t count = uninterrupted(
        [&] { return ::pread(descriptor_, bytes.data() + done, bytes.size() - done, done); });
    if (count < 0) throw IoError("read", path_, errno);
    if (count == 0) return bytes.substr(0, done);
    done += count;
  }
  return bytes;
}

void File::write(std::string_view bytes, std::uint64_t offset) const {
  if (exceeds_file_size_limit(offset + bytes.size())) throw IoError("write", path_, EFBIG);
  for (off_t done = 0; std::cmp_less(done, bytes.size());) {
    const ssize_t count = uninterrupted([&] {
      return ::pwrite(descriptor_, bytes.data() + done, bytes.size() - done,
                      static_cast<off_t>(offset) + done);
    });
    if (count <= 0) throw IoError("write", path_, count < 0 ? errno : ENOSPC);
    done += count;
  }
}

void File::sync_and_close() {
  // EINVAL means a file system that has no sync. The checksum still catches what a crash tears.
  if (uninterrupted([&] { return ::fsync(descriptor_); }) != 0 && errno != EINVAL) {
    throw IoError("sync", path_, errno);
  }
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) {
    throw IoError("close", path_, errno);
  }
}

void File::touch() const noexcept { ::futimens(descriptor_, nullptr); }

PendingFile::PendingFile(std::filesystem::path destination, std::string_view bytes)
    : destination_(std::move(destination)), temporary_(random_sibling(destination_)) {
  File file(temporary_, O_WRONLY | O_CREAT | O_EXCL);
  try {
    file.write(bytes);
    written_ = modification_time(file.status());
    file.sync_and_close();
  } catch (...) {
    ::unlink(temporary_.c_str());
    throw;
  }
}

PendingFile::~PendingFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void PendingFile::publish() {
  if (::rename(temporary_.c_str(), destination_.c_str()) != 0) {
    throw IoError("rename a file to", destination_, errno);
  }
  temporary_.clear();
}

}  // namespace kiln::cache
