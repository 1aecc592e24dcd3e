#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
using Listener = Catch::EventListenerBase;
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
using Listener = Catch::TestEventListenerBase;
#endif

#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>

#include "tests/support/skips.hpp"

namespace kiln::test {
namespace {

using Names = std::set<std::string, std::less<>>;

Names required, skipped, left_out;
/// Absent when the command line asked for a listing or for help.
std::optional<Catch::Counts> test_cases;

struct Counter : Listener {
  using Listener::Listener;
  void testRunEnded(const Catch::TestRunStats& run) override { test_cases = run.totals.testCases; }
};

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

bool read_requirements() {
  const char* value = std::getenv("KILN_TEST_REQUIRE");
  std::istringstream list(value != nullptr ? value : "");
  for (std::string need; std::getline(list, need, ',');) {
    if (!Names{"gpu", "llvm", "nvrtc", "peers"}.contains(need)) {
      std::cerr << "KILN_TEST_REQUIRE takes gpu, llvm, nvrtc and peers, but has '" << need << "'\n";
      return false;
    }
    required.insert(need);
  }
  return true;
}

/// Catch2 v2 knows no skips, exits with the number of failures, and passes when nothing matched.
int exit_status(int from_catch) {
  if (!test_cases) return from_catch;
  if (!skipped.empty()) {
    std::cout << "skipped " << skipped.size() << " of " << test_cases->total() << " test cases\n";
  }
  if (from_catch != 0 || test_cases->total() == 0) return EXIT_FAILURE;
  return skipped.size() == test_cases->total() ? KILN_SKIP_STATUS : EXIT_SUCCESS;
}

}  // namespace

CATCH_REGISTER_LISTENER(Counter)

void note_skip(std::string_view reason) {
  const std::string name = Catch::getResultCapture().getCurrentTestName();
  std::cout << "skipped: " << name << ": " << reason << '\n';
  skipped.insert(name);
}

void note_left_out(std::string_view back_end, std::string_view reason) {
  if (!left_out.emplace(back_end).second) return;
  std::cout << "left out: " << back_end << ": " << first_line(reason) << '\n';
}

void fail_if_required(std::string_view need, std::string_view why_missing) {
  if (!required.contains(need)) return;
  throw std::runtime_error("KILN_TEST_REQUIRE asks for " + std::string(need) + ": " +
                           std::string(why_missing));
}

}  // namespace kiln::test

int main(int argc, char** argv) {
  if (!kiln::test::read_requirements()) return EXIT_FAILURE;
  return kiln::test::exit_status(Catch::Session().run(argc, argv));
}
