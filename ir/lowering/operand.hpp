// What an expression stands for while a kernel is lowered. Only a Value is left in the IR.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ir/kernel.hpp"
#include "ir/syntax/module.hpp"

namespace kiln::ir::lowering {

class Scope;
struct Field;

struct TensorName {
  int parameter;
  /// It is an argument for which a declared backward pass has a gradient.
  bool is_linked = false;
};

/// An optional argument that a function's caller has left out.
struct Absent {
  std::string_view name;
};

struct Overloads {
  std::vector<const syntax::Definition*> definitions;
  const syntax::Module* module;
  /// The names that were in scope where an anonymous function was written.
  std::shared_ptr<const Scope> captured;
};

struct Function {
  std::string_view name;
  /// A type stands for the cast to it.
  std::variant<Overloads, const OpcodeInfo*, Type> body;
};

/// Sorted by name.
using Record = std::vector<Field>;

/// Marks a value that is made of literals alone, as `select(c, 1, 2)` and a `var` that starts at 0
/// are. It is an i64 or an f64 until it meets another type. Then the kernel is lowered again, and
/// the value has that type from where it is made.
struct Untyped {
  /// How many such values come before it, and where it is in its file.
  using Origin = std::pair<int, std::uint32_t>;

  Origin origin;
  /// Empty for a value that has its type.
  DTypeSet allowed;
  /// It comes from a loop's i64 index, so the integers that it meets become i64 too.
  bool widens = false;
};

struct Retype {
  Untyped::Origin origin;
  Type type;
  /// False when an integer has only been found to need a fraction.
  bool is_final;
};

using InferredTypes = std::map<Untyped::Origin, Retype>;

/// A `var` that has no value yet holds monostate.
struct Operand {
  std::variant<std::monostate, Value, syntax::Literal, TensorName, Absent,
               std::shared_ptr<const Function>, std::shared_ptr<const Record>>
      what;
  Location location;
  Untyped untyped;

  [[nodiscard]] const Value* value() const { return std::get_if<Value>(&what); }
  [[nodiscard]] const syntax::Literal* literal() const {
    return std::get_if<syntax::Literal>(&what);
  }
  [[nodiscard]] const TensorName* tensor() const { return std::get_if<TensorName>(&what); }
  [[nodiscard]] const Function* function() const { return held<Function>(); }
  [[nodiscard]] const Record* record() const { return held<Record>(); }
  [[nodiscard]] bool is_set() const { return !std::holds_alternative<std::monostate>(what); }
  [[nodiscard]] bool is_absent() const { return std::holds_alternative<Absent>(what); }
  [[nodiscard]] bool is_number() const { return value() != nullptr || literal() != nullptr; }
  [[nodiscard]] Operand at(Location where) const { return {what, where, untyped}; }

  /// Those of a record's fields. Anything else has none.
  [[nodiscard]] std::vector<std::string_view> names() const;
  /// Null if there is none.
  [[nodiscard]] const Operand* field(std::string_view name) const;
  /// The record with each field replaced by `change(field)`.
  template <typename Change>
  [[nodiscard]] Operand map(const Change& change) const;
  /// The same at every depth, with `change(operand, name)` for all that is not a record.
  template <typename Change>
  Operand map_leaves(std::string_view name, const Change& change) const;
  [[nodiscard]] Operand with(std::string_view name, const Operand& replacement) const;

 private:
  template <typename Shared>
  [[nodiscard]] const Shared* held() const {
    const auto* pointer = std::get_if<std::shared_ptr<const Shared>>(&what);
    return pointer == nullptr ? nullptr : pointer->get();
  }
};

struct Field {
  std::string_view name;
  Operand operand;
};

template <typename Change>
Operand Operand::map(const Change& change) const {
  auto fields = std::make_shared<Record>();
  for (const Field& field : *record()) fields->push_back({field.name, change(field)});
  return {std::move(fields), location};
}

template <typename Change>
Operand Operand::map_leaves(std::string_view name, const Change& change) const {
  if (record() == nullptr) return change(*this, name);
  return map([&](const Field& field) { return field.operand.map_leaves(field.name, change); });
}

}  // namespace kiln::ir::lowering
