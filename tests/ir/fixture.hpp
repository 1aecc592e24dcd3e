#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "ir/parse.hpp"
#include "ir/passes/passes.hpp"
#include "ir/print.hpp"
#include "ir/specialization.hpp"
#include "ir/verify.hpp"
#include "kiln/error.hpp"
#include "src/kernels/library.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test {

inline ir::Kernel parse(std::string text, std::string file = "test.kiln") {
  return ir::parse_text({std::move(file), std::move(text)}, kernels::module_text).at(0);
}

inline std::string error_in(const std::string& text) {
  return message_of<CompileError>([&] { parse(text); });
}

/// A dense call on the host that gives every argument, with one dtype for every type variable.
inline ir::Specialization plain_call(const ir::Kernel& kernel, DType dtype = DType::f32) {
  ir::Specialization call;
  call.types.assign(kernel.type_variables.size(), dtype);
  call.arguments.assign(kernel.declared_parameters(), {.is_present = true});
  call.dimensions.resize(kernel.dimensions.size());
  return call;
}

/// The lines between the kernel's braces.
inline std::string body_of(const ir::Kernel& kernel) {
  verify(kernel);
  const std::string text = print(kernel);
  return text.substr(text.find('\n'), text.rfind("\n}") - text.find('\n'));
}

inline ir::Kernel tidy(ir::Kernel kernel) { return remove_dead_code(simplify(std::move(kernel))); }

inline std::string repeat(std::string_view text, std::size_t times) {
  std::string result;
  for (std::size_t i = 0; i < times; ++i) result += text;
  return result;
}

/// A line of text, with backquotes around the part that its error must point at.
struct Mistake {
  std::string line;
  std::string message;
  std::string note;
};

/// Requires the whole diagnostic for the mistake, when it is put on line 2.
inline void check_mistake(const Mistake& mistake, std::string_view before = {},
                          std::string_view after = {}) {
  std::string line = mistake.line;
  const std::size_t column = line.find('`');
  const std::size_t width = line.rfind('`') - column - 1;
  std::erase(line, '`');
  std::string expected =
      fmt::format("test.kiln:2:{}: error: {}\n    2 | {}\n      | {}^{}", column + 1,
                  mistake.message, line, repeat(" ", column), repeat("~", width - 1));
  if (!mistake.note.empty()) expected += "\nnote: " + mistake.note;
  INFO(line);
  CHECK(error_in(fmt::format("{}\n{}\n{}", before, line, after)) == expected);
}

}  // namespace kiln::test
