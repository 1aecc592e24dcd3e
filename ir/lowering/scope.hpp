// The local names of one kernel, or of one inlined call.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/lowering/operand.hpp"
#include "ir/syntax/module.hpp"

namespace kiln::ir::lowering {

struct Binding {
  syntax::Name name;
  Operand operand;
  bool is_mutable = false;
  /// A `var` keeps the type that it was declared with or first given.
  std::optional<Type> type;
  Untyped untyped;
};

class Scope {
 public:
  /// `outer` holds the names that an anonymous function has captured. Its own may hide them.
  explicit Scope(const syntax::Module& module, std::shared_ptr<const Scope> outer = nullptr)
      : module_(&module), outer_(std::move(outer)) {}

  [[nodiscard]] const syntax::Module& module() const { return *module_; }

  /// Refuses a name that is in use.
  void define(Binding binding);
  /// Among its own names, which alone can be assigned.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  /// Among the captured names too. Null if there is none.
  [[nodiscard]] const Binding* visible(std::string_view name) const;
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
  std::shared_ptr<const Scope> outer_;
  std::vector<Binding> bindings_;
  std::unordered_map<std::string_view, std::size_t> positions_;
  std::unordered_map<std::string_view, Type> types_;
};

/// Puts another scope in the place of the current one, for as long as it lives.
class ScopeSwap {
 public:
  ScopeSwap(Scope& current, Scope other)
      : current_(current), saved_(std::exchange(current, std::move(other))) {}
  ScopeSwap(const ScopeSwap&) = delete;
  ScopeSwap& operator=(const ScopeSwap&) = delete;
  ~ScopeSwap() { current_ = std::move(saved_); }

 private:
  Scope& current_;
  Scope saved_;
};

}  // namespace kiln::ir::lowering
