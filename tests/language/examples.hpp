// Checks calls on every lowering, scheduled IR included, against values that a test works out.
#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <vector>

#include "codegen/compile.hpp"
#include "ir/parse.hpp"
#include "ir/print.hpp"
#include "src/kernels/library.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduled_call.hpp"

namespace kiln::test {

using Values = std::vector<double>;

inline Judge expecting(const std::map<std::string, Values>& expected, double tolerance = 0) {
  return [=](const Arrays& got) {
    for (const auto& [name, values] : expected) {
      const std::string wrong = mismatch(got.at(name), values, tolerance, tolerance);
      if (!wrong.empty()) return fmt::format("{}: {}", name, wrong);
    }
    return std::string();
  };
}

/// The older levels of x86-64 and scheduled IR take one problem in `sampling`.
inline void check_everywhere(const std::map<std::string, Problem>& problems, int sampling = 1) {
  std::vector<Case> cases;
  cases.reserve(problems.size());
  for (const auto& [name, problem] : problems)
    cases.push_back({name, [made = problem](Backend::Kind) { return made; }});
  CHECK(failures_in(cases, sampling) == 0);
}

/// Gives the PTX. Needs NVRTC.
inline std::string compiled_for(const std::string& gpu, const Call& call) {
  const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, gpu);
  const codegen::Target target = codegen::Target::parse(gpu);
  const codegen::Toolchain toolchain{.libnvrtc = Options::from_environment().libnvrtc};
  return codegen::build(generate(scheduled.program(), target).source, target, toolchain, true)
      .assembly;
}

inline ir::Kernel parsed(const std::string& text) {
  return ir::parse_text({"test.kiln", text}, kernels::module_text).back();
}

inline void check_prints_as_itself(const std::string& text) {
  const std::string printed = print_canonical(parsed(text));
  CHECK(print_canonical(parsed(printed)) == printed);
}

/// Of a kernel that only a call refuses, or already the parser.
inline std::string error_of(const std::string& body) {
  const Call call{"kernel k(x: f32[n], y: out f32[n]) {\n" + body + "\n}",
                  {{"x", Array::filled(DType::f32, {4}, 1)}},
                  {{"y", Array::filled(DType::f32, {4}, 0)}}};
  return message_of<CompileError>([&] { run(reference_runtime(), call); });
}

}  // namespace kiln::test
