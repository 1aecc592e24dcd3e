#include "cache/store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <system_error>
#include <utility>

#include "cache/encoding.hpp"
#include "cache/eviction.hpp"
#include "cache/file.hpp"
#include "cache/ledger.hpp"
#include "cache/trust.hpp"

namespace kiln::cache {
namespace {

/// Runs `action`, and returns why it failed, or else nothing.
template <typename Action>
std::string fault_of(const Action& action) {
  try {
    action();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

/// One call of Store::get.
class Request {
 public:
  Request(const StoreOptions& options, const Key& key)
      : options_(options), key_(key), id_(key.id()), path_(entry_path(options.folder, id_)) {}

  Lookup serve(const std::function<bool(const Entry&)>& accept,
               const std::function<Entry()>& build) {
    std::optional<Entry> first = read();
    if (first && accept(*first)) return {std::move(*first), true};

    std::optional<Ledger> ledger;
    std::string fault = fault_of([&] { ledger.emplace(options_.folder); });
    if (!ledger) return {build(), false, std::move(fault)};
    if (options_.is_shared) ledger->share();

    const ByteLock lock = ledger->lock_key(id_, options_.lock_deadline);
    std::optional<Entry> second = read();
    if (second && second != first && accept(*second)) return {std::move(*second), true};

    Entry entry = build();
    fault = fault_of([&] { publish(*ledger, encode(entry)); });
    return {std::move(entry), false, std::move(fault)};
  }

  /// Why the last attempt to read the entry failed, or else empty.
  [[nodiscard]] const std::string& read_fault() const { return read_fault_; }

  std::optional<Entry> read() {
    std::optional<Entry> found;
    read_fault_ = fault_of([&] { found = read_or_throw(); });
    return found;
  }

 private:
  [[nodiscard]] std::optional<Entry> read_or_throw() const {
    const std::optional<File> file = File::find(path_);
    if (!file) return std::nullopt;
    // The folder was checked by its name, under which another may have been put since.
    if (!options_.is_shared && !other_writers(file->status()).empty()) return std::nullopt;
    try {
      Entry entry = decode(file->read(max_entry_bytes));
      if (entry.key != key_) return std::nullopt;
      file->touch();
      return entry;
    } catch (const FormatError&) {
      return std::nullopt;
    }
  }

  void publish(const Ledger& ledger, std::string_view bytes) const {
    const Usage incoming{1, bytes.size()};
    const Usage cap{options_.max_entries, options_.max_bytes};
    if (!incoming.fits(cap) || incoming.bytes > max_entry_bytes) {
      throw IoError("store", path_,
                    fmt::format("it has {} bytes, and the limits are {} bytes and {} entries",
                                incoming.bytes, std::min(cap.bytes, max_entry_bytes), cap.entries));
    }
    PendingFile file(path_, bytes);

    // Counting before the rename, and both under one lock, means that the totals are never low.
    const ByteLock lock = ledger.lock_totals(options_.lock_deadline);
    const std::optional<Usage> totals = ledger.totals(file.written());
    const bool has_room = totals && totals->fits(cap - incoming);
    ledger.set_totals(has_room ? *totals + incoming
                               : make_room(options_.folder, incoming, cap, file.written()));
    file.publish();
  }

  const StoreOptions& options_;
  const Key& key_;
  std::string id_;
  std::filesystem::path path_;
  std::string read_fault_;
};

}  // namespace

Store::Store(StoreOptions options) : options_(std::move(options)) {
  // The host may change its working folder later.
  std::error_code error;
  std::filesystem::path absolute = std::filesystem::absolute(options_.folder, error);
  if (!error && !options_.folder.empty()) options_.folder = std::move(absolute);
}

Lookup Store::get(const Key& key, const std::function<bool(const Entry&)>& accept,
                  const std::function<Entry()>& build) {
  const auto build_with_key = [&] {
    Entry entry = build();
    entry.key = key;
    return entry;
  };
  if (options_.folder.empty()) return {build_with_key()};
  if (std::string fault = distrust(); !fault.empty()) {
    warn_once(fault);
    return {build_with_key(), false, std::move(fault)};
  }

  Request request(options_, key);
  Lookup lookup = request.serve(accept, build_with_key);
  const std::string& fault = lookup.fault.empty() ? request.read_fault() : lookup.fault;
  if (!fault.empty()) warn_once(fault);
  return lookup;
}

std::optional<Entry> Store::find(const Key& key, const std::function<bool(const Entry&)>& accept) {
  if (options_.folder.empty()) return std::nullopt;
  if (const std::string fault = distrust(); !fault.empty()) {
    warn_once(fault);
    return std::nullopt;
  }
  Request request(options_, key);
  std::optional<Entry> entry = request.read();
  if (!request.read_fault().empty()) warn_once(request.read_fault());
  return entry && accept(*entry) ? std::move(entry) : std::nullopt;
}

std::string Store::distrust() const {
  return options_.is_shared ? "" : why_untrusted(options_.folder);
}

void Store::warn_once(std::string_view fault) {
  if (!options_.warn || has_warned_.exchange(true)) return;
  options_.warn(
      fmt::format("{}; kernels still run, but may be compiled again by the next process; "
                  "set KILN_CACHE_DIR to use another cache folder",
                  fault));
}

}  // namespace kiln::cache
