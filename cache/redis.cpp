#include "cache/redis.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <hiredis/hiredis.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <csignal>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "kiln/detail/text.hpp"

namespace kiln::cache::redis {
namespace {

constexpr auto nowhere = std::string_view::npos;

[[noreturn]] void refuse_url(std::string_view problem) {
  throw Error(fmt::format(
      "KILN_REMOTE_CACHE must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?timeout_ms=N], "
      "but {}",
      problem));
}

int number_in(std::string_view text, int lowest, int highest, std::string_view problem,
              int base = 10) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base);
  if (error != std::errc{} || end != text.end() || value < lowest || value > highest) {
    refuse_url(problem);
  }
  return value;
}

std::string unescape(std::string_view text) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      plain += text[i];
      continue;
    }
    constexpr std::string_view problem = "a '%' in it is not followed by two hexadecimal digits";
    if (i + 2 >= text.size()) refuse_url(problem);
    plain += static_cast<char>(number_in(text.substr(i + 1, 2), 0, 255, problem, 16));
    i += 2;
  }
  return plain;
}

/// Removes the last `separator` and what follows it, and returns the latter.
std::optional<std::string_view> take_tail(std::string_view& text, char separator) {
  const std::size_t at = text.rfind(separator);
  if (at == nowhere) return std::nullopt;
  return std::exchange(text, text.substr(0, at)).substr(at + 1);
}

/// What the caller and its worker share. Either may be the last to let go of it.
struct Exchange {
  std::promise<std::optional<std::string>> reply;
  /// A second descriptor of the socket, with which a caller that gives up stops the worker.
  std::atomic<int> socket = -1;

  /// Keeps the descriptor's number, which the caller may have read already.
  void watch(int connection) {
    if (socket < 0) {
      socket = ::fcntl(connection, F_DUPFD_CLOEXEC, 0);
    } else {
      ::dup3(connection, socket, O_CLOEXEC);
    }
  }

  ~Exchange() {
    if (socket >= 0) ::close(socket);
  }
};

/// A node of a cluster has answered "MOVED SLOT HOST:PORT" or "ASK SLOT HOST:PORT".
class Redirection : public Refusal {
 public:
  using Refusal::Refusal;

  /// Empty for the host that answered.
  std::string host;
  int port = 0;
  /// The slot is migrating, and its next node serves it only after ASKING.
  bool is_ask = false;
};

void throw_if_redirection(std::string_view reply, const std::string& message) {
  Redirection redirection(message);
  redirection.is_ask = reply.starts_with("ASK ");
  if (!redirection.is_ask && !reply.starts_with("MOVED ")) return;
  std::string_view host = take_tail(reply, ' ').value_or("");
  const std::string_view port = take_tail(host, ':').value_or("");
  std::from_chars(port.begin(), port.end(), redirection.port);
  if (redirection.port < 1 || redirection.port > 65535) return;
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host != "?") redirection.host = host;
  throw redirection;
}

template <typename Failure>
std::optional<std::string> send(redisContext& context, const std::vector<std::string>& command) {
  std::vector<const char*> words;
  std::vector<std::size_t> lengths;
  for (const std::string& word : command) {
    words.push_back(word.data());
    lengths.push_back(word.size());
  }
  const std::unique_ptr<void, decltype(&freeReplyObject)> owner(
      redisCommandArgv(&context, static_cast<int>(words.size()), words.data(), lengths.data()),
      freeReplyObject);
  if (!owner) throw Error(detail::printable(context.errstr));
  const auto& reply = *static_cast<const redisReply*>(owner.get());
  if (reply.type == REDIS_REPLY_NIL) return std::nullopt;
  if (reply.type == REDIS_REPLY_STRING || reply.type == REDIS_REPLY_STATUS) {
    return std::string(reply.str, reply.len);
  }
  if (reply.type != REDIS_REPLY_ERROR) throw Error("its reply to " + command[0] + " is no string");
  // A server that does not know a command repeats its arguments, after the first comma.
  const std::string_view text(reply.str, reply.len);
  const std::string message =
      fmt::format("it refused {}: {}", command[0],
                  detail::printable(text.substr(0, std::min(text.find(','), 200UL))));
  // A server that wants a login refuses every command alike.
  if (text.starts_with("NOAUTH")) throw Error(message);
  throw_if_redirection(text, message);
  throw Failure(message);
}

std::optional<std::string> converse(const Server& server, const std::vector<std::string>& command,
                                    bool is_ask, Exchange& exchange) {
  // Later than the caller's deadline, which is the one that the user hears of.
  const timeval limit{.tv_sec = server.timeout.count() / 1000 + 2, .tv_usec = 0};
  const std::unique_ptr<redisContext, decltype(&redisFree)> context(
      redisConnectWithTimeout(server.host.c_str(), server.port, limit), redisFree);
  if (!context) throw std::bad_alloc();
  if (context->err != 0) throw Error(detail::printable(context->errstr));
  ::fcntl(context->fd, F_SETFD, FD_CLOEXEC);
  exchange.watch(context->fd);
  redisSetTimeout(context.get(), limit);
  if (!server.user.empty()) {
    send<Error>(*context, {"AUTH", server.user, server.password});
  } else if (!server.password.empty()) {
    send<Error>(*context, {"AUTH", server.password});
  }
  if (!server.database.empty()) send<Error>(*context, {"SELECT", server.database});
  if (is_ask) send<Refusal>(*context, {"ASKING"});
  return send<Refusal>(*context, command);
}

std::optional<std::string> follow_redirections(Server node, const std::vector<std::string>& command,
                                               Exchange& exchange) {
  constexpr int most_redirections = 5;
  bool is_ask = false;
  for (int redirections = 0;; ++redirections) {
    try {
      return converse(node, command, is_ask, exchange);
    } catch (const Redirection& redirection) {
      if (redirections == most_redirections) throw;
      if (!redirection.host.empty()) node.host = redirection.host;
      node.port = redirection.port;
      is_ask = redirection.is_ask;
    } catch (const Error& error) {
      if (redirections == 0) throw;
      // The cluster's other nodes still serve their keys.
      throw Refusal(fmt::format("its node {}: {}", node.name(), error.what()));
    }
  }
}

}  // namespace

Server Server::parse(std::string_view url) {
  constexpr std::string_view scheme = "redis://";
  if (url.starts_with("rediss://")) refuse_url("it asks for TLS, which Kiln lacks; use a tunnel");
  if (!url.starts_with(scheme)) refuse_url("it starts otherwise");
  std::string_view login = url.substr(scheme.size());
  Server server;
  std::optional<std::string_view> place = take_tail(login, '@');
  if (!place) place = std::exchange(login, {});
  const std::size_t colon = login.find(':');
  if (colon != nowhere) server.user = unescape(login.substr(0, colon));
  server.password = unescape(colon != nowhere ? login.substr(colon + 1) : login);

  if (const auto query = take_tail(*place, '?')) {
    constexpr std::string_view name = "timeout_ms=";
    if (!query->starts_with(name)) refuse_url("it has an unknown setting");
    server.timeout = std::chrono::milliseconds(number_in(query->substr(name.size()), 1, 3'600'000,
                                                         "its timeout is not from 1 to 3600000"));
  }
  if (const auto database = take_tail(*place, '/'); database && !database->empty()) {
    // A connection starts in database 0, and SELECT needs a permission of its own.
    const int number = number_in(*database, 0, 1 << 30, "its database is no number");
    if (number != 0) server.database = std::to_string(number);
  }
  if (const auto port = place->ends_with(']') ? std::nullopt : take_tail(*place, ':')) {
    server.port = number_in(*port, 1, 65535, "its port is not from 1 to 65535");
  }
  const bool is_bracketed = place->starts_with('[') && place->ends_with(']');
  server.host = is_bracketed ? place->substr(1, place->size() - 2) : *place;
  if (server.host.empty()) refuse_url("it names no host");
  // Such a host would bring the password into messages.
  if (!is_bracketed && server.host.find_first_of(":%") != nowhere) {
    refuse_url("its host holds ':' or '%'; end the login with a plain '@', and put IPv6 in [ ]");
  }
  return server;
}

std::string Server::name() const {
  const std::string shown = detail::printable(host);
  return fmt::format("{}:{}", host.find(':') == nowhere ? shown : "[" + shown + "]", port);
}

// hiredis bounds each read but not their sum, cannot bound the lookup of a name, and lets a closed
// socket raise SIGPIPE in its host. A thread of its own, with no signals, answers all three.
std::optional<std::string> execute(const Server& server, std::vector<std::string> command) {
  const auto exchange = std::make_shared<Exchange>();
  std::future<std::optional<std::string>> reply = exchange->reply.get_future();
  std::thread worker([server, command = std::move(command), exchange] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    try {
      exchange->reply.set_value(follow_redirections(server, command, *exchange));
    } catch (...) {
      exchange->reply.set_exception(std::current_exception());
    }
  });
  if (reply.wait_for(server.timeout) == std::future_status::ready) {
    worker.join();
    return reply.get();
  }
  worker.detach();
  ::shutdown(exchange->socket, SHUT_RDWR);
  throw Error(fmt::format("it did not answer within {} ms", server.timeout.count()));
}

}  // namespace kiln::cache::redis
