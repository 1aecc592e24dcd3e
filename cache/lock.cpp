#include "cache/lock.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <tuple>
#include <utility>

namespace kiln::cache {

using namespace std::chrono_literals;

// Only this machine's steady clock measures time. The file system's just tells holders apart.
FolderLock::FolderLock(std::filesystem::path path, std::chrono::milliseconds patience,
                       std::chrono::milliseconds deadline)
    : path_(std::move(path)) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  Clock::time_point held_since = start;
  std::optional<std::pair<ino_t, Time>> holder;
  for (auto pause = 500us; !(is_held_ = ::mkdir(path_.c_str(), 0700) == 0) && errno == EEXIST;
       pause = std::min(2 * pause, 20'000us)) {
    struct stat status{};
    ::lstat(path_.c_str(), &status);
    if (const std::pair seen(status.st_ino, modification_time(status)); seen != holder) {
      // No holder leaves such a thing, and no wait would end it.
      std::error_code gone;
      if (S_ISREG(status.st_mode) || (!std::filesystem::is_empty(path_, gone) && !gone)) return;
      holder = seen;
      held_since = Clock::now();
    } else if (Clock::now() - held_since > patience) {
      if (::rmdir(path_.c_str()) != 0 && !means_absent(errno)) return;
    }
    if (Clock::now() - start > deadline) return;
    std::this_thread::sleep_for(pause);
  }
}

FolderLock::~FolderLock() {
  if (is_held_) ::rmdir(path_.c_str());
}

// The blocking call has no timeout short of a signal, and signals belong to the host. So poll.
ByteLock::ByteLock(const File& file, std::int64_t offset, const std::filesystem::path& subject,
                   std::chrono::milliseconds deadline)
    : descriptor_(file.descriptor()), offset_(offset) {
  const auto end = std::chrono::steady_clock::now() + deadline;
  for (auto pause = 50us; !set(F_WRLCK); pause = std::min(2 * pause, 5000us)) {
    if (errno == ENOLCK || errno == ENOSYS || errno == EOPNOTSUPP || errno == EINVAL) {
      substitute_.emplace(subject.native() + ".lock", deadline / 4, deadline);
      return;
    }
    const bool is_busy = errno == EAGAIN || errno == EACCES || errno == EINTR;
    if (!is_busy || std::chrono::steady_clock::now() >= end) return;
    std::this_thread::sleep_for(pause);
  }
}

// Closing the file is not enough: a child that was forked meanwhile keeps it open.
ByteLock::~ByteLock() { std::ignore = set(F_UNLCK); }

bool ByteLock::set(short type) const {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = offset_;
  range.l_len = 1;
  return ::fcntl(descriptor_, F_OFD_SETLK, &range) == 0;
}

}  // namespace kiln::cache
