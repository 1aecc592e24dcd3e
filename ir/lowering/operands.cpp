#include <fmt/format.h>

#include "ir/limits.hpp"
#include "ir/lowering/literal.hpp"
#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {

Type Lowering::type_of(const Operand& operand) const {
  if (const Value* value = operand.value()) return kernel_.type(*value);
  if (const syntax::Literal* literal = operand.literal()) return default_dtype(*literal);
  if (const TensorName* tensor = operand.tensor()) {
    const std::string& name = kernel_.parameters[tensor->parameter].name;
    fail(operand.location, fmt::format("'{}' is a tensor, where a value is needed", name),
         fmt::format("read an element with {}[...]", name));
  }
  if (const Function* function = operand.function()) {
    fail(operand.location,
         fmt::format("'{0}' is not a value; call it, as in {0}(x)", function->name));
  }
  refuse(operand, "a value");
}

std::string Lowering::describe(const Operand& operand) const {
  if (operand.tensor() != nullptr) return "tensor";
  if (operand.function() != nullptr) return "fn";
  if (operand.record() != nullptr) return fmt::format("{{{}}}", fmt::join(operand.names(), ", "));
  return operand.is_number() ? kernel_.name_of(type_of(operand)) : "nothing";
}

void Lowering::refuse(const Operand& operand, std::string_view wanted) const {
  if (const auto* absent = std::get_if<Absent>(&operand.what)) {
    fail(operand.location, fmt::format("the call gives no '{}', but it is used here", absent->name),
         fmt::format("guard it with 'if present({})'", absent->name));
  }
  fail(operand.location, fmt::format("expected {}, but this is {}", wanted, describe(operand)));
}

Type Lowering::common_type(std::span<const Operand> operands, std::string_view user) const {
  const Operand* typed = nullptr;
  Type untyped = DType::i64;
  for (const Operand& operand : operands) {
    const Type type = type_of(operand);
    if (operand.literal() != nullptr) {
      if (untyped != DType::f64 && type != DType::i64) untyped = type;
    } else if (typed == nullptr) {
      typed = &operand;
    } else if (type != type_of(*typed)) {
      retype_if_untyped(operand, *typed);
      const std::string first = kernel_.name_of(type_of(*typed));
      fail(
          operand.location,
          fmt::format("'{}' needs one type, but got {} and {}", user, first, kernel_.name_of(type)),
          fmt::format("nothing is converted for you; write {}(...) around this, or cast the other",
                      first));
    }
  }
  return typed == nullptr ? untyped : type_of(*typed);
}

Value Lowering::value_of(const Operand& operand, Type type, std::string_view role) {
  if (const syntax::Literal* literal = operand.literal()) {
    Builder builder = at(operand.location);
    if (!type.is_variable()) {
      return builder.constant(literal_as(*literal, type.dtype, operand.location));
    }
    for (const DType dtype : kernel_.possible_dtypes(type).members()) {
      literal_as(*literal, dtype, operand.location);
    }
    const Scalar wide = literal_as(*literal, default_dtype(*literal), operand.location);
    return builder.cast(builder.constant(wide), type);
  }
  if (const Type actual = type_of(operand); actual != type) {
    retype_if_untyped(operand.untyped, type);
    fail(operand.location,
         fmt::format("{} must be {}, but this is {}", role, kernel_.name_of(type),
                     kernel_.name_of(actual)),
         fmt::format("write {}(...) to convert it", kernel_.name_of(type)));
  }
  return std::get<Value>(operand.what);
}

Value Lowering::integer_of(const Operand& operand, std::string_view role) {
  const Type type = type_of(operand);
  if (!integers.contains(kernel_.possible_dtypes(type))) {
    fail(operand.location,
         fmt::format("{} must be an integer, but this is {}", role, kernel_.name_of(type)));
  }
  return value_of(operand);
}

void Lowering::require_type(Type type, DTypeSet allowed, std::string_view user,
                            Location where) const {
  const DTypeSet possible = kernel_.possible_dtypes(type);
  if (allowed.contains(possible)) return;
  fail(where,
       fmt::format("'{}' takes {}, but got {}", user, allowed.listing(), kernel_.name_of(type)),
       type.is_variable() ? fmt::format("{} may be {}", kernel_.name_of(type), possible.listing())
                          : "");
}

void Lowering::name_value(const Operand& operand, std::string_view name) {
  const Value* value = operand.value();
  if (value != nullptr && kernel_.values[*value].name.empty()) kernel_.values[*value].name = name;
}

void Lowering::define(const syntax::Name& name, const Operand& operand) {
  name_value(operand, name.text);
  scope_.define({name, operand});
}

syntax::Nesting Lowering::enter(Location where) {
  if (++size_ > limits::inlined_size) {
    fail(where, fmt::format("with its calls inlined, the file has more than {} expressions",
                            limits::inlined_size));
  }
  return {depth_, limits::inlined_nesting, where};
}

}  // namespace kiln::ir::lowering
