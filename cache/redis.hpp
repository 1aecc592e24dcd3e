// One command on a Redis server, within a deadline.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/error.hpp"

namespace kiln::cache::redis {

struct Server {
  std::string host;
  int port = 6379;
  std::string user, password;
  std::string database;
  /// For all of one command: finding the host, connecting, logging in, sending and receiving.
  std::chrono::milliseconds timeout = std::chrono::seconds(2);

  /// redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?timeout_ms=N], with %XX for special
  /// characters. Throws Error, whose message never quotes the text, which holds a secret.
  static Server parse(std::string_view url);
  /// "host:port"
  [[nodiscard]] std::string name() const;
};

/// The server is alive, and has answered the command with an error.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// The reply's text, or nothing for nil. Throws Refusal, or Error for any other fault.
std::optional<std::string> execute(const Server& server, std::vector<std::string> command);

}  // namespace kiln::cache::redis
