#include "tools/cli/comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "ir/scalar.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/cli/errors.hpp"

namespace kiln::cli {
namespace {

double tolerance_of(const Call& call) {
  double tolerance = 0;
  for (const Operand& operand : call.operands) {
    if (!operand.parameter.is_tensor) continue;
    for (const Member& member : operand.members) {
      tolerance = std::max(tolerance, runtime::tile_tolerance(member.type.dtype));
    }
  }
  return tolerance;
}

/// A sum that cancels keeps the error of its terms, so a result's own size is no measure.
double largest_finite(DType dtype, std::span<const std::byte> bytes) {
  double largest = 0;
  for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
    const double size = std::abs(ir::Scalar::load(dtype, &bytes[at]).to_double());
    if (std::isfinite(size)) largest = std::max(largest, size);
  }
  return largest;
}

bool agree(ir::Scalar a, ir::Scalar b, std::optional<double> margin) {
  if (a == b || (std::isnan(a.to_double()) && std::isnan(b.to_double()))) return true;
  const double gap = std::abs(a.to_double() - b.to_double());
  return margin && std::isfinite(gap) &&
         gap <= *margin + runtime::rounding_margin(b.dtype, std::abs(b.to_double()));
}

void compare(const std::string& name, DType dtype, std::span<const std::byte> actual,
             std::span<const std::byte> expected, Comparison& comparison) {
  const std::size_t count = actual.size() / size_of(dtype);
  comparison.elements += count;
  if (count == 0 || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return;
  std::optional<double> margin;
  if (comparison.tolerance > 0 && ir::is_float(dtype)) {
    margin = comparison.tolerance * largest_finite(dtype, expected);
  }
  for (std::size_t i = 0; i < count; ++i) {
    const auto got = ir::Scalar::load(dtype, &actual[i * size_of(dtype)]);
    const auto wanted = ir::Scalar::load(dtype, &expected[i * size_of(dtype)]);
    if (agree(got, wanted, margin) || comparison.differing++ > 0) continue;
    comparison.first_difference = fmt::format("element {} of {} is {}, and {} in the interpreter",
                                              i, quote(name), got.to_string(), wanted.to_string());
  }
}

}  // namespace

Comparison compare_with_interpreter(const Call& call, const PlacedCall& results,
                                    const std::string& kernel, Options options) {
  options.interpret = true;
  const PlacedCall expected(call, Processor(options, "cpu"));
  open_kernel(Runtime(options), kernel)(expected.arguments());

  Comparison comparison{.tolerance = runtime::is_tiled(call.kernel) ? tolerance_of(call) : 0};
  for (const Operand& operand : call.operands) {
    if (!operand.parameter.is_written) continue;
    for (const Member& member : operand.members) {
      compare(operand.name_of(member), member.type.dtype, results.bytes_of(member),
              expected.bytes_of(member), comparison);
    }
  }
  return comparison;
}

}  // namespace kiln::cli
