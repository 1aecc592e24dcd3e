// What a call passes to a kernel.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

class Value;

namespace detail {

/// A value that no parameter accepts. A language binding passes it on, so that the error reads like
/// any other: `description` finishes "but got ...", as in `a string "x"`.
struct Unsupported {
  std::string_view description;
};

using Variant =
    std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, const Tensor*,
                 std::span<const Tensor>, std::span<const Value>, Unsupported>;

const Variant& variant_of(const Value& value);

}  // namespace detail

/// A number, a tensor, a list of either, or nothing. Tensors and lists are borrowed, as a
/// string_view borrows a string: they must outlive the call.
class Value {
 public:
  Value() = default;
  Value(std::nullopt_t /*absent*/) {}
  template <std::same_as<bool> T>
  Value(T flag) : variant_(flag) {}
  template <std::signed_integral T>
  Value(T number) : variant_(std::int64_t{number}) {}
  template <std::unsigned_integral T>
    requires(!std::same_as<T, bool>)
  Value(T number) : variant_(std::uint64_t{number}) {}
  template <std::floating_point T>
  Value(T number) : variant_(static_cast<double>(number)) {}
  Value(const Tensor& tensor) : variant_(&tensor) {}
  Value(std::span<const Tensor> tensors) : variant_(tensors) {}
  Value(const std::vector<Tensor>& tensors) : variant_(std::span(tensors)) {}
  Value(std::span<const Value> values) : variant_(values) {}
  Value(const std::vector<Value>& values) : variant_(std::span(values)) {}
  Value(detail::Unsupported other) : variant_(other) {}

 private:
  friend const detail::Variant& detail::variant_of(const Value& value);

  detail::Variant variant_;
};

inline const detail::Variant& detail::variant_of(const Value& value) { return value.variant_; }

/// A value by position, as in `{p, g, m, 1e-4}`, or by name, as in `{p, g, m, {"lr", 1e-4}}`.
struct Argument {
  template <typename T>
    requires std::convertible_to<const T&, Value>
  Argument(const T& positional) : value(positional) {}
  Argument(std::string_view parameter, Value named) : name(parameter), value(named) {}

  std::string_view name;
  Value value;
};

}  // namespace kiln
