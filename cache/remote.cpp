#include "cache/remote.hpp"

#include <fmt/format.h>

#include <utility>

#include "cache/encoding.hpp"

namespace kiln::cache {

std::optional<Entry> Remote::find(const Key& key) {
  const std::optional<std::string> bytes = ask({"GET", "kiln:" + key.id()});
  if (!bytes) return std::nullopt;
  try {
    Entry entry = decode(*bytes);
    if (entry.key != key) throw FormatError("it holds the entry " + entry.key.id());
    return entry;
  } catch (const FormatError& error) {
    warn_once(fmt::format("entry {} is damaged: {}", key.id(), error.what()),
              "such entries are not used");
    return std::nullopt;
  }
}

void Remote::put(const Entry& entry) { ask({"SET", "kiln:" + entry.key.id(), encode(entry)}); }

std::optional<std::string> Remote::ask(std::vector<std::string> command) {
  if (is_abandoned_) return std::nullopt;
  try {
    return redis::execute(server_, std::move(command));
  } catch (const redis::Refusal& refusal) {
    // A replica, or a server that is full, still has entries to give.
    warn_once(refusal.what(), "kernels still run");
  } catch (const std::exception& error) {
    is_abandoned_ = true;
    warn_once(error.what(), "going on without it");
  }
  return std::nullopt;
}

void Remote::warn_once(std::string_view fault, std::string_view consequence) {
  if (has_warned_.exchange(true)) return;
  warn_(fmt::format("the remote cache at {} (KILN_REMOTE_CACHE) failed: {}; {}", server_.name(),
                    fault, consequence));
}

}  // namespace kiln::cache
