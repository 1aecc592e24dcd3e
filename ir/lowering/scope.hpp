// The local names of one kernel, or of one inlined call.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "ir/kernel.hpp"
#include "ir/syntax/module.hpp"

namespace kiln::ir::lowering {

struct TensorName {
  int parameter;
};

/// What an expression stands for. A `var` that has no value yet holds monostate.
struct Operand {
  std::variant<std::monostate, Value, syntax::Literal, TensorName> what;
  Location location;

  [[nodiscard]] const Value* value() const { return std::get_if<Value>(&what); }
  [[nodiscard]] const syntax::Literal* literal() const {
    return std::get_if<syntax::Literal>(&what);
  }
};

struct Binding {
  syntax::Name name;
  Operand operand;
  bool is_mutable = false;
  /// A `var` keeps the type that it was declared with or first given.
  std::optional<Type> type;
};

class Scope {
 public:
  explicit Scope(const syntax::Module& module) : module_(&module) {}

  [[nodiscard]] const syntax::Module& module() const { return *module_; }

  /// Refuses a name that is in use.
  void define(Binding binding);
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  Binding& operator[](std::size_t index) { return bindings_[index]; }
  [[nodiscard]] std::size_t size() const { return bindings_.size(); }
  /// Forgets all but the first `count` names.
  void truncate(std::size_t count);
  [[nodiscard]] std::vector<std::string> names() const;

  void define_type(const syntax::Name& name, Type type);
  [[nodiscard]] std::optional<Type> find_type(std::string_view name) const;
  /// Throws if the name is no type.
  [[nodiscard]] Type type(const syntax::Name& name) const;

  /// The variables now in scope that these statements assign, in order of declaration.
  [[nodiscard]] std::vector<std::size_t> assigned_in(const syntax::Statement& statement) const;

 private:
  const syntax::Module* module_;
  std::vector<Binding> bindings_;
  std::unordered_map<std::string_view, std::size_t> positions_;
  std::unordered_map<std::string_view, Type> types_;
};

}  // namespace kiln::ir::lowering
