// Scheduled IR computes what the reference interpreter does, with no race.
#include <algorithm>
#include <cmath>

#include "tests/scheduled/calls.hpp"
#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduled_call.hpp"

namespace kiln::test::kernels_test {
namespace {

/// Tiles of other sizes round 16-bit intermediates differently.
void check_close(const Arrays& got, const Arrays& expected, bool is_all_f32) {
  for (const auto& [name, array] : expected) {
    double squares = 0;
    for (const double value : array.values) squares += std::isfinite(value) ? value * value : 0;
    const double typical = std::sqrt(squares / static_cast<double>(array.values.size()));
    const double error = is_all_f32 ? 0x1p-18 : 0x1p-6;
    INFO(name);
    CHECK(mismatch(got.at(name), array.values, 2 * error * typical, error) == "");
  }
}

void check_all(const NamedCalls& calls) {
  for (const auto& [name, call] : calls) {
    const Arrays expected = run(reference_runtime(), call);
    const bool is_all_f32 = std::ranges::all_of(
        call.inputs, [](const auto& input) { return input.second.dtype == DType::f32; });
    for (const std::string_view target : {"sm_86", "sm_90a"}) {
      // Its tiles need more shared memory than sm_86 has.
      if (name == "wide_accumulator" && target == "sm_86") continue;
      INFO(name << " on " << target);
      CHECK_NOTHROW(
          check_close(ScheduledCall(kernel_of(reference_runtime(), call), call, target).run(),
                      expected, is_all_f32));
    }
  }
}

TEST_CASE("the library's kernels keep their meaning when scheduled", "[slow]") {
  check_all(library_calls());
}

TEST_CASE("users' kernels keep their meaning when scheduled", "[slow]") {
  check_all(users_calls());
}

}  // namespace
}  // namespace kiln::test::kernels_test
