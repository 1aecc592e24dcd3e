// tests/cli/remote_test.py has the tests with a real server.
#include <arpa/inet.h>
#include <sys/socket.h>

#include "cache/remote.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::redis_test {
namespace {

using cache::redis::Server;

TEST_CASE("a URL gives the server, the login, the database and the timeout") {
  const Server full = Server::parse("redis://ada:p%40ss:/@[::1]:7000/3?timeout_ms=50");
  CHECK(full.name() == "[::1]:7000");
  CHECK(full.user == "ada");
  CHECK(full.password == "p@ss:/");
  CHECK(full.database == "3");
  CHECK(full.timeout.count() == 50);
  CHECK(Server::parse("redis://cache.example/").name() == "cache.example:6379");
  CHECK(Server::parse("redis://:a@b@cache.example").password == "a@b");
  CHECK(Server::parse("redis://secret@cache.example").password == "secret");
}

TEST_CASE("a wrong URL is refused without its password") {
  const auto [url, problem] = GENERATE(table<std::string, std::string>({
      {"http://:secret@cache.example", "it starts otherwise"},
      {"rediss://:secret@cache.example", "TLS"},
      {"redis://:secret@", "it names no host"},
      {"redis://ada:secret", "its port"},
      {"redis://:secret%40cache.example:6379", "a plain '@'"},
      {"redis://secret%40cache.example", "a plain '@'"},
      {"redis://ada:secret:cache.example:6379", "a plain '@'"},
      {"redis://:secret@cache.example/one", "its database"},
      {"redis://:secret%4@cache.example", "two hexadecimal digits"},
      {"redis://cache.example?password=secret", "an unknown setting"},
  }));
  CHECK_THAT(message_of<Error>([&given = url] { Server::parse(given); }),
             contains("KILN_REMOTE_CACHE") && contains(problem) && !contains("secret"));
}

TEST_CASE("a server that never answers is asked once") {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  REQUIRE((bind(listener, generic, length) == 0 && listen(listener, 8) == 0 &&
           getsockname(listener, generic, &length) == 0));

  std::vector<std::string> warnings;
  cache::Remote remote(
      "redis://127.0.0.1:" + std::to_string(ntohs(address.sin_port)) + "?timeout_ms=200",
      [&](std::string_view warning) { warnings.emplace_back(warning); });
  CHECK_FALSE(remote.find(key_of(1)));
  remote.put(entry_of(key_of(1)));
  CHECK_FALSE(remote.find(key_of(2)));
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], contains("it did not answer within 200 ms"));
  int connections = 0;
  for (int each = 0; (each = accept(listener, nullptr, nullptr)) >= 0; close(each)) ++connections;
  CHECK(connections <= 1);
  close(listener);
}

}  // namespace
}  // namespace kiln::test::redis_test
