#include "src/signature/scalars.hpp"

#include <fmt/format.h>

#include <bit>
#include <optional>

#include "ir/evaluate.hpp"
#include "src/signature/describe.hpp"

namespace kiln::signature {
namespace {

using ir::Scalar;

const Tensor* tensor_in(const Value& value) {
  const auto* tensor = std::get_if<const Tensor*>(&detail::variant_of(value));
  return tensor != nullptr ? *tensor : nullptr;
}

std::optional<Scalar> read_host_scalar(const Value& value) {
  const detail::Variant& given = detail::variant_of(value);
  if (const auto* x = std::get_if<double>(&given))
    return {{DType::f64, std::bit_cast<std::uint64_t>(*x)}};
  if (const auto* x = std::get_if<std::int64_t>(&given))
    return {{DType::i64, static_cast<std::uint64_t>(*x)}};
  if (const auto* x = std::get_if<std::uint64_t>(&given)) return {{DType::u64, *x}};
  if (const auto* x = std::get_if<bool>(&given)) return {{DType::boolean, *x ? 1U : 0U}};
  const Tensor* tensor = tensor_in(value);
  if (tensor == nullptr || tensor->rank() > 0 || !is_host(tensor->device()) ||
      tensor->data() == nullptr) {
    return std::nullopt;
  }
  return Scalar::load(tensor->dtype(), tensor->data());
}

bool is_right_kind(DType given, DType wanted) {
  if (ir::is_integer(given)) return true;
  return given == DType::boolean ? wanted == DType::boolean : ir::is_float(wanted);
}

std::string kind_of(DType dtype) {
  if (dtype == DType::boolean) return "a bool, or the integer 0 or 1";
  return ir::is_float(dtype) ? "a real scalar" : "an integer";
}

}  // namespace

bool convert_any_host_scalar(const Value& value, DType dtype, std::uint64_t& bits) {
  const std::optional<Scalar> given = read_host_scalar(value);
  if (!given || !is_right_kind(given->dtype, dtype)) return false;
  if (given->dtype == dtype) {
    bits = given->bits;
    return true;
  }
  const Scalar converted = ir::convert(*given, dtype);
  bits = converted.bits;
  if (!ir::is_float(dtype)) return ir::fits(given->to_integer(), dtype);
  return dtype == DType::f64 || ir::is_in_range(given->to_double(), dtype);
}

bool accepts_device_scalar(DType tensor, DType parameter) {
  return is_right_kind(tensor, parameter) &&
         (ir::is_float(parameter) ||
          (ir::fits(ir::lowest(tensor), parameter) && ir::fits(ir::highest(tensor), parameter)));
}

std::string scalar_refusal(const Value& value, DType dtype, std::string_view name) {
  const Tensor* tensor = tensor_in(value);
  std::string wrong_kind = fmt::format("must be {}, but got {}", kind_of(dtype), describe(value));
  if (tensor != nullptr && tensor->rank() > 0) {
    const std::vector<int> zeros(tensor->rank());
    return fmt::format("{}; pass one value, such as {}[{}]", wrong_kind, name,
                       fmt::join(zeros, ", "));
  }
  const std::optional<Scalar> given = read_host_scalar(value);
  if (tensor != nullptr && !given && is_right_kind(tensor->dtype(), dtype)) {
    if (is_host(tensor->device())) return "has no data: its pointer is null";
    return fmt::format(
        "is {0}, but got {1} on the GPU, where its range cannot be checked; make it {0}",
        name_of(dtype), describe(value));
  }
  if (!given && tensor == nullptr) {
    return fmt::format("{}; pass a {} or a 0-d tensor", wrong_kind,
                       dtype == DType::boolean ? "bool" : "number");
  }
  if (!given || !is_right_kind(given->dtype, dtype) || dtype == DType::boolean) return wrong_kind;
  if (ir::is_float(dtype))
    return fmt::format("is {}, which is out of the range of {}", given->to_string(),
                       name_of(dtype));
  return fmt::format("is {}, which is out of the range of {}: {} to {}", given->to_string(),
                     name_of(dtype), ir::lowest(dtype), ir::highest(dtype));
}

}  // namespace kiln::signature
