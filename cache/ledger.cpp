#include "cache/ledger.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <tuple>
#include <utility>

#include "cache/encoding.hpp"
#include "cache/folder.hpp"

namespace kiln::cache {
namespace {

constexpr std::string_view ledger_magic = "kiln-sum";
constexpr std::size_t ledger_bytes = ledger_magic.size() + sizeof(Usage) + digest_length;

File open_ledger(const std::filesystem::path& folder) {
  create_folder(folder);
  return {ledger_path(folder), O_RDWR | O_CREAT | O_NOFOLLOW};
}

}  // namespace

Ledger::Ledger(const std::filesystem::path& folder) : folder_(folder), file_(open_ledger(folder)) {}

ByteLock Ledger::lock_key(std::string_view id, std::chrono::milliseconds deadline) const {
  // Some network file systems lock only 32-bit offsets. Two keys that share a byte take turns.
  return {file_, 1 + std::stol(std::string(id.substr(0, 7)), nullptr, 16), entry_path(folder_, id),
          deadline};
}

ByteLock Ledger::lock_totals(std::chrono::milliseconds deadline) const {
  return {file_, 0, ledger_path(folder_), deadline};
}

void Ledger::share() const { ::fchmod(file_.descriptor(), 0666); }

std::optional<Usage> Ledger::totals(Time now) const {
  const auto hour_of = [](Time time) { return std::chrono::floor<std::chrono::hours>(time); };
  try {
    const std::string bytes = file_.read(ledger_bytes);
    Decoder decoder(ledger_magic, bytes);
    if (hour_of(modification_time(file_.status())) != hour_of(now)) return std::nullopt;
    return Usage{.entries = decoder.number(), .bytes = decoder.number()};
  } catch (const FormatError&) {
    // Surplus bytes would outlast set_totals, and make every writer scan.
    std::ignore = ::ftruncate(file_.descriptor(), 0);
    return std::nullopt;
  } catch (const IoError&) {
    return std::nullopt;
  }
}

void Ledger::set_totals(Usage usage) const {
  Encoder encoder(ledger_magic);
  encoder.number(usage.entries);
  encoder.number(usage.bytes);
  file_.write(std::move(encoder).seal());
}

}  // namespace kiln::cache
