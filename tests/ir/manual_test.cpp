#include <fstream>
#include <iterator>

#include "ir/limits.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::manual_test {
namespace {

const std::filesystem::path docs = KILN_DOCS;

std::string text_of(const std::filesystem::path& page) {
  std::ifstream file(page);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

bool shows_as_code(std::string page, std::string_view spelling) {
  // A table cell escapes its bars.
  std::erase(page, '\\');
  const auto ends_with = [&](char next) {
    return page.find(fmt::format("`{}{}", spelling, next)) != std::string::npos;
  };
  return ends_with('`') || ends_with('(') || ends_with(' ');
}

TEST_CASE("the manual has every operation that text can spell") {
  using ir::Opcode;
  const std::string page = text_of(docs / "language.md");
  const std::array wordless{Opcode::constant, Opcode::same_type, Opcode::cast, Opcode::load,
                            Opcode::store};
  for (const ir::OpcodeInfo& row : ir::opcode_table) {
    if (row.notation == ir::Notation::internal || std::ranges::count(wordless, row.code) > 0)
      continue;
    INFO(row.spelling);
    CHECK(shows_as_code(page, row.spelling));
  }
}

TEST_CASE("the manual states the limits that are enforced") {
  using namespace ir::limits;
  const std::string page = text_of(docs / "limits.md");
  for (const std::size_t limit :
       {source_bytes, name_bytes, files, std::size_t{nesting}, std::size_t{inlined_nesting},
        inlined_size, parameters, std::size_t{tile_size}}) {
    CHECK_THAT(page, contains(fmt::format("| {} |", limit)));
  }
}

TEST_CASE("the manual has every setting of a schedule") {
  const std::string page = text_of(docs / "tiles.md");
  for (const std::string_view knob : ir::knob_names) {
    CHECK_THAT(page, contains(fmt::format("| `{}` |", knob)));
  }
}

TEST_CASE("every example of the language in the manual is accepted") {
  constexpr std::string_view fence = "```kiln\n";
  int examples = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(docs)) {
    if (entry.path().extension() != ".md") continue;
    const std::string page = text_of(entry.path());
    for (std::size_t at = 0; (at = page.find(fence, at)) != std::string::npos; ++examples) {
      at += fence.size();
      CHECK_NOTHROW(ir::parse_text({entry.path(), page.substr(at, page.find("```", at) - at)},
                                   kernels::module_text));
    }
  }
  CHECK(examples > 0);
}

}  // namespace
}  // namespace kiln::test::manual_test
