// What a test program leaves out, and what KILN_TEST_REQUIRE forbids it to. main.cpp defines these.
#pragma once

#include <string_view>

namespace kiln::test {

/// Counts the running test case as skipped. Tests use SKIP_TEST.
void note_skip(std::string_view reason);

/// Says, once, that the tests which pass did not run on `back_end`.
void note_left_out(std::string_view back_end, std::string_view reason);

/// Throws if KILN_TEST_REQUIRE names `need`, which is "gpu", "nvrtc" or "llvm".
void fail_if_required(std::string_view need, std::string_view why_missing);

}  // namespace kiln::test
