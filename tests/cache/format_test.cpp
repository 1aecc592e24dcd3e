// Stored bytes are a promise. The digests here come from Python's xxhash package.
#include <string>
#include <string_view>
#include <utility>

#include "cache/encoding.hpp"
#include "cache/entry.hpp"
#include "cache/ledger.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::format_test {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view version_1 =
    "kiln-ent"
    "\1\0\0\0\0\0\0\0"
    "\1\0\0\0\0\0\0\0"
    "\6\0\0\0\0\0\0\0kernel"
    "\4\0\0\0\0\0\0\0lion"
    "\1\0\0\0\0\0\0\0"
    "\11\0\0\0\0\0\0\0toolchain"
    "\7\0\0\0\0\0\0\0LLVM 16"
    "\4\0\0\0\0\0\0\0plan"
    "\0\0\0\0\0\0\0\0"
    "\2\0\0\0\0\0\0\0\0\xff"
    "24ae343e3aefee19f4880fd236fce408"sv;

constexpr std::string_view unsealed = version_1.substr(0, version_1.size() - cache::digest_length);

std::string refusal_of_sealed(std::string_view bytes) {
  return message_of<cache::FormatError>([&] { cache::decode(cache::Encoder(bytes).seal()); });
}

TEST_CASE("version 1 of the entry format keeps its bytes") {
  const cache::Entry entry{
      {{{"kernel", "lion"}}}, {{"toolchain", "LLVM 16"}}, "plan", "", std::string("\0\xff"sv)};
  CHECK(cache::encode(entry) == version_1);
  CHECK(cache::decode(version_1) == entry);
}

TEST_CASE("ids keep their values") {
  CHECK(cache::digest("") == "99aa06d3014798d86001c324468d497f");
  CHECK(cache::Key{{{"kernel", "lion"}}}.id() == "b34cfb6dca803f03fa1ed30c1b8bc21f");
}

TEST_CASE_METHOD(CacheFixture, "the ledger keeps its bytes") {
  cache::Ledger(folder).set_totals({.entries = 3, .bytes = 258});
  CHECK(content_of(folder / "kiln-ledger") ==
        "kiln-sum"
        "\3\0\0\0\0\0\0\0"
        "\2\1\0\0\0\0\0\0"
        "592078698bbf2711d79f5ed49dee14c7"sv);
}

TEST_CASE("an id depends on where each name and value ends") {
  CHECK(cache::Key{{{"", "1"}, {"", "23"}}}.id() != cache::Key{{{"", "12"}, {"", "3"}}}.id());
  CHECK(cache::Key{{{"ab", "c"}}}.id() != cache::Key{{{"a", "bc"}}}.id());
}

TEST_CASE("an entry that is cut anywhere, or has any bit flipped, is refused") {
  for (std::size_t offset = 0; offset < version_1.size(); ++offset) {
    CAPTURE(offset);
    CHECK_THROWS_AS(cache::decode(version_1.substr(0, offset)), cache::FormatError);
    for (int bit = 0; bit < 8; ++bit) {
      std::string bytes(version_1);
      bytes[offset] = static_cast<char>(bytes[offset] ^ (1 << bit));
      CHECK_THROWS_AS(cache::decode(bytes), cache::FormatError);
    }
  }
}

TEST_CASE("a right checksum does not excuse wrong lengths") {
  for (std::size_t length = 8; length < unsealed.size(); ++length) {
    CHECK_THAT(refusal_of_sealed(unsealed.substr(0, length)), contains("a part needs"));
  }
  const std::size_t count_or_length = GENERATE(16, 24);
  CHECK_THAT(refusal_of_sealed(std::string(unsealed).replace(count_or_length, 8, 8, '\xff')),
             contains("a part needs"));
  CHECK(refusal_of_sealed(std::string(unsealed) + "xy") == "it has 2 bytes too many");
}

TEST_CASE_METHOD(CacheFixture, "an entry of a later version is named as such, and is a miss") {
  const std::string later = std::string(unsealed).replace(8, 1, "\2");
  CHECK(refusal_of_sealed(later) == "it has format version 2, and this Kiln reads version 1");

  const cache::Key key = cache::decode(version_1).key;
  cache::create_folder(folder);
  overwrite(folder / "b34cfb6dca803f03fa1ed30c1b8bc21f.kiln-entry", version_1);
  CHECK(get_afresh(key).was_cached);
  overwrite(path_of(key), cache::Encoder(later).seal());
  CHECK_FALSE(get_afresh(key).was_cached);
  CHECK(warnings.empty());
}

}  // namespace
}  // namespace kiln::test::format_test
