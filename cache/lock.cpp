#include "cache/lock.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <utility>

namespace kiln::cache {
namespace {

using namespace std::chrono_literals;

// Only this machine's steady clock measures time. The file system's just shows that a lock changed.
using LockClock = std::chrono::steady_clock;

constexpr std::int64_t pulse_bytes = std::int64_t{1} << 32;

/// The pulse that this process last gave up on, so that a stopped holder costs one wait and not
/// one for each kernel.
std::atomic<std::int64_t> stopped_pulse = -1;

/// Calls `beat` until the thread is destroyed.
std::jthread start_heartbeat(std::chrono::microseconds patience, std::function<void()> beat) {
  try {
    return std::jthread([patience, beat = std::move(beat)](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any timer;
      while (!timer.wait_for(lock, stop, patience / 8, [&] { return stop.stop_requested(); })) {
        beat();
      }
    });
  } catch (const std::system_error&) {
    // A process that is out of threads looks stopped, which costs only duplicate work.
    return {};
  }
}

struct flock lock_range(short type, std::int64_t start, std::int64_t length) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
}

bool set_lock(int descriptor, struct flock range) {
  return ::fcntl(descriptor, F_OFD_SETLK, &range) == 0;
}

std::int64_t first_pulse_byte(std::int64_t offset) { return (offset + 1) * pulse_bytes; }

}  // namespace

FolderLock::FolderLock(std::filesystem::path path, std::chrono::milliseconds patience,
                       std::chrono::milliseconds deadline)
    : path_(std::move(path)) {
  const LockClock::time_point start = LockClock::now();
  LockClock::time_point changed = start;
  std::optional<std::pair<ino_t, Time>> holder;
  for (auto pause = 500us; ::mkdir(path_.c_str(), 0700) != 0;
       pause = std::min(2 * pause, 20'000us)) {
    if (errno != EEXIST) return;
    // No holder leaves a file, and no wait would end it. Listing the folder also makes NFS fetch
    // its attributes again.
    std::error_code gone;
    if (!std::filesystem::is_empty(path_, gone) && !gone) return;
    struct stat status{};
    ::lstat(path_.c_str(), &status);
    if (S_ISREG(status.st_mode)) return;
    if (const std::pair seen(status.st_ino, modification_time(status)); seen != holder) {
      holder = seen;
      changed = LockClock::now();
    } else if (LockClock::now() - changed > patience) {
      if (::rmdir(path_.c_str()) != 0 && !means_absent(errno)) return;
    }
    if (LockClock::now() - start > deadline) return;
    std::this_thread::sleep_for(pause);
  }
  is_held_ = true;
  try {
    folder_.emplace(path_, O_RDONLY | O_DIRECTORY);
  } catch (const IoError&) {
    return;
  }
  heartbeat_ = start_heartbeat(patience, [this] { folder_->touch(); });
}

FolderLock::~FolderLock() {
  if (is_held_ && !was_broken()) ::rmdir(path_.c_str());
}

bool FolderLock::was_broken() const {
  if (!folder_) return false;
  struct stat own{}, present{};
  if (::lstat(path_.c_str(), &present) != 0 || ::fstat(folder_->descriptor(), &own) != 0) {
    return means_absent(errno);
  }
  return own.st_ino != present.st_ino;
}

// The blocking call has no timeout short of a signal, and signals belong to the host. So poll.
ByteLock::ByteLock(const File& file, std::int64_t offset, const std::filesystem::path& subject,
                   std::chrono::milliseconds deadline)
    : descriptor_(file.descriptor()), offset_(offset) {
  const LockClock::time_point start = LockClock::now();
  LockClock::time_point changed = start;
  std::int64_t seen = 0;
  for (auto pause = 50us; !set_lock(descriptor_, lock_range(F_WRLCK, offset_, 1));
       pause = std::min(2 * pause, 5000us)) {
    if (errno == ENOLCK || errno == ENOSYS || errno == EOPNOTSUPP || errno == EINVAL) {
      substitute_.emplace(subject.native() + ".lock", std::min(lock_patience, deadline / 4),
                          deadline);
      return;
    }
    const bool is_busy = errno == EAGAIN || errno == EACCES || errno == EINTR;
    if (!is_busy || LockClock::now() - start >= deadline) return;
    if (const std::int64_t pulse = find_pulse(); pulse != seen) {
      seen = pulse;
      changed = LockClock::now();
    } else if (seen == stopped_pulse || LockClock::now() - changed > lock_patience) {
      if (seen != 0) stopped_pulse = seen;
      return;
    }
    std::this_thread::sleep_for(pause);
  }
  move_pulse();
  heartbeat_ = start_heartbeat(lock_patience, [this] { move_pulse(); });
}

// Closing the file is not enough: a child that was forked meanwhile keeps it open.
ByteLock::~ByteLock() {
  heartbeat_ = {};
  set_lock(descriptor_, lock_range(F_UNLCK, first_pulse_byte(offset_), pulse_bytes));
  set_lock(descriptor_, lock_range(F_UNLCK, offset_, 1));
}

// The clock chooses the byte, so that a waiter sees a change of holders as a beat too.
void ByteLock::move_pulse() {
  const std::int64_t next =
      first_pulse_byte(offset_) + LockClock::now().time_since_epoch() / 1us % pulse_bytes;
  if (next == pulse_ || !set_lock(descriptor_, lock_range(F_WRLCK, next, 1))) return;
  if (pulse_ != 0) set_lock(descriptor_, lock_range(F_UNLCK, pulse_, 1));
  pulse_ = next;
}

std::int64_t ByteLock::find_pulse() const {
  struct flock range = lock_range(F_WRLCK, first_pulse_byte(offset_), pulse_bytes);
  const bool is_found = ::fcntl(descriptor_, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  return is_found ? range.l_start : 0;
}

}  // namespace kiln::cache
