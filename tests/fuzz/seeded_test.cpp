// The fuzz targets under a plain driver, which any compiler builds and which always runs alike.
#include <algorithm>
#include <random>

#include "kiln/detail/text.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::seeded_test {
namespace {

std::string mutate(std::string text, std::mt19937& random) {
  for (auto edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const std::size_t at = random() % text.size();
    const std::size_t length = 1 + random() % 12;
    switch (random() % 5) {
      case 0: text[at] = static_cast<char>(random()); break;
      case 1: text[at] = static_cast<char>(text[at] ^ 1 << random() % 8); break;
      case 2: text.erase(at, length); break;
      case 3: text.insert(at, text.substr(random() % text.size(), length)); break;
      default: text.resize(at);
    }
  }
  return text;
}

TEST_CASE("every reader accepts its seeds, and survives their mutations") {
  for (const fuzz::Target& target : fuzz::targets()) {
    std::mt19937 random(1);
    int refused = 0;
    for (const std::string& seed : target.seeds()) {
      CAPTURE(target.name);
      REQUIRE_NOTHROW(target.read(seed));
      for (auto left = std::min<std::size_t>(500, 100'000 / seed.size()); left > 0; --left) {
        const std::string input = mutate(seed, random);
        INFO(detail::printable(input));
        REQUIRE_NOTHROW(refused += target.accepts(input) ? 0 : 1);
      }
    }
    CHECK(refused > 0);
  }
}

}  // namespace
}  // namespace kiln::test::seeded_test
