// Stored bytes are a promise. The digests here come from Python's xxhash package.
#include "cache/bundle.hpp"

#include "cache/encoding.hpp"
#include "tests/cache/faults.hpp"
#include "tests/cache/fixture.hpp"

namespace kiln::test::bundle_test {
namespace {

using namespace std::string_literals;

const std::string version_1 =
    "kiln-bdl"
    "\1\0\0\0\0\0\0\0"
    "\202\0\0\0\0\0\0\0"
    "890abc46d3ded35cd5b8c42d5b6439bb"
    "\1\0\0\0\0\0\0\0"
    "\7\0\0\0\0\0\0\0targets"
    "\5\0\0\0\0\0\0\0sm_80"
    "\4\0\0\0\0\0\0\0lion"
    "\1\0\0\0\0\0\0\0"
    "\1\0\0\0\0\0\0\0"
    "\6\0\0\0\0\0\0\0kernel"
    "\4\0\0\0\0\0\0\0lion"
    "\166\0\0\0\0\0\0\0"
    "12681b0c01a9f59e1fb190fb862488e8"
    "kiln-ent"
    "\1\0\0\0\0\0\0\0"
    "\1\0\0\0\0\0\0\0"
    "\6\0\0\0\0\0\0\0kernel"
    "\4\0\0\0\0\0\0\0lion"
    "\0\0\0\0\0\0\0\0"
    "\0\0\0\0\0\0\0\0"
    "\0\0\0\0\0\0\0\0"
    "\4\0\0\0\0\0\0\0code"
    "436a98ae69158c577683a1e675524675"s;

const cache::Entry sample{.key = {{{"kernel", "lion"}}}, .binary = "code"};

const std::string version_2 =
    "kiln-bdl"
    "\2\0\0\0\0\0\0\0"
    "\202\0\0\0\0\0\0\0"
    "3663ed1b1806dafa7cddebfd6dc3dd61"s +
    version_1.substr(56);

TEST_CASE("version 2 of the bundle format keeps its bytes") {
  CHECK(cache::encode_bundle({{"targets", "sm_80"}}, "lion", {sample}) == version_2);
}

TEST_CASE("each version of the bundle format is read") {
  const cache::Bundle bundle(GENERATE(version_1, version_2));
  CHECK(value_of(bundle.notes(), "targets") == "sm_80");
  CHECK(bundle.manifest() == "lion");
  REQUIRE(bundle.find(sample.key) != nullptr);
  CHECK(bundle.entry(*bundle.find(sample.key)) == sample);
  CHECK(bundle.find(key_of(1)) == nullptr);
}

TEST_CASE("a bundle that is cut or flipped at any offset gives no entry") {
  for (std::size_t offset = 0; offset < version_2.size(); ++offset) {
    std::string flipped = version_2;
    flipped[offset] = static_cast<char>(flipped[offset] ^ 1 << offset % 8);
    for (const std::string& bad : {version_2.substr(0, offset), flipped}) {
      CAPTURE(offset);
      message_of<cache::FormatError>([&] {
        const cache::Bundle bundle(bad);
        CHECK(bundle.is_cut_short() == (bad.size() < version_2.size()));
        return bundle.entry(bundle.items().begin()->second);
      });
    }
  }
}

TEST_CASE("a later version of the bundle format is named") {
  cache::Encoder head("kiln-bdl");
  head.number(3);
  head.number(0);
  CHECK(message_of<cache::VersionError>([&] { cache::Bundle(std::move(head).seal()); }) ==
        "it has format version 3, and this Kiln reads version 2");
}

TEST_CASE("keys with equal ids each get their own entry of a bundle") {
  const EqualIds collide;
  const cache::Bundle bundle(
      cache::encode_bundle({}, "", {entry_of(key_of(1)), entry_of(key_of(2))}));
  for (const cache::Key& key : {key_of(1), key_of(2)})
    CHECK(bundle.entry(*bundle.find(key)) == entry_of(key));
  CHECK(bundle.find(key_of(3)) == nullptr);
}

}  // namespace
}  // namespace kiln::test::bundle_test
