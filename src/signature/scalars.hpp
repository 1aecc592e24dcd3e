// Which values a scalar parameter takes. Whatever the host's type was, only the value is left.
#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "ir/scalar.hpp"
#include "kiln/argument.hpp"

namespace kiln::signature {

bool convert_any_host_scalar(const Value& value, DType dtype, std::uint64_t& bits);

/// Sets `bits` and returns true if `value` is a host number, or a 0-d tensor on the host, that a
/// parameter of type `dtype` takes.
inline bool convert_host_scalar(const Value& value, DType dtype, std::uint64_t& bits) {
  const auto* real = std::get_if<double>(&detail::variant_of(value));
  if (real == nullptr || dtype != DType::f64) return convert_any_host_scalar(value, dtype, bits);
  bits = std::bit_cast<std::uint64_t>(*real);
  return true;
}

/// Whether every value of a 0-d tensor on the device suits the parameter, since none can be seen.
bool accepts_device_scalar(DType tensor, DType parameter);

/// Why one of the two refused, as the words after "argument 'name' ".
std::string scalar_refusal(const Value& value, DType dtype, std::string_view name);

}  // namespace kiln::signature
