// Dtypes and numbers as people write them, on a command line or in a manifest.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

#include "kiln/argument.hpp"

namespace kiln::signature {

/// Kiln's own names, and those of NumPy and PyTorch, such as "float16" and "torch.bfloat16".
std::optional<DType> read_dtype(std::string_view text);

std::optional<bool> read_flag(std::string_view text);

/// A flag, an integer or a float.
std::optional<Value> read_scalar(std::string_view text);

template <typename Number>
std::optional<Number> read_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return number;
}

bool is_identifier(std::string_view text);

std::string_view trim(std::string_view text);

/// Removes and returns what comes before the first `separator`, or everything, without spaces.
std::string_view take_until(std::string_view& text, std::string_view separator);

}  // namespace kiln::signature
