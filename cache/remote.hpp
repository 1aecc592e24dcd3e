// The tier that a cluster shares. An entry (entry.hpp) is the value of the Redis key "kiln:ID".
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string_view>

#include "cache/entry.hpp"
#include "cache/redis.hpp"

namespace kiln::cache {

/// Keeps no connection, so any thread or forked child may use it. No fault of the server's is
/// thrown: the first is reported, and a server that is dead or slow is not asked again.
class Remote {
 public:
  using Warn = std::function<void(std::string_view)>;

  /// Throws Error if the URL makes no sense. It does not connect.
  Remote(std::string_view url, Warn warn)
      : server_(redis::Server::parse(url)), warn_(std::move(warn)) {}

  /// The server's entry, if its checksum holds and its whole key equals `key`.
  std::optional<Entry> find(const Key& key);
  void put(const Entry& entry);

 private:
  std::optional<std::string> ask(std::vector<std::string> command);
  void warn_once(std::string_view fault, std::string_view consequence);

  redis::Server server_;
  Warn warn_;
  std::atomic<bool> is_abandoned_ = false, has_warned_ = false;
};

}  // namespace kiln::cache
