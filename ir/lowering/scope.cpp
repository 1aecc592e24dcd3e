#include "ir/lowering/scope.hpp"

#include <fmt/format.h>

#include <set>

namespace kiln::ir::lowering {
namespace {

void collect_targets(const syntax::Statement& statement, std::set<std::string_view>& names) {
  const auto collect = [&](const syntax::Statements& block) {
    for (const syntax::Statement& inner : block) collect_targets(inner, names);
  };
  std::visit(
      [&](const auto& form) {
        if constexpr (requires { form.body; }) collect(form.body);
        if constexpr (requires { form.then; }) {
          collect(form.then);
          collect(form.otherwise);
        }
        if constexpr (requires { form.targets; }) {
          for (const syntax::Expression& target : form.targets) {
            const syntax::Expression* whole = &target;
            while (whole->subject) whole = whole->subject.get();
            names.insert(whole->name);
          }
        }
      },
      statement.form);
}

}  // namespace

void Scope::define(Binding binding) {
  const auto [text, where] = binding.name;
  if (find_type(text)) fail(where, fmt::format("'{}' is the name of a type", text));
  if (const auto earlier = find(text)) {
    fail(where, fmt::format("'{}' is already defined", text),
         fmt::format("it was defined at {}", bindings_[*earlier].name.location.to_string()));
  }
  positions_[text] = bindings_.size();
  bindings_.push_back(std::move(binding));
}

std::optional<std::size_t> Scope::find(std::string_view name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? std::nullopt : std::optional(found->second);
}

const Binding* Scope::visible(std::string_view name) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer_.get()) {
    if (const auto index = scope->find(name)) return &scope->bindings_[*index];
  }
  return nullptr;
}

void Scope::truncate(std::size_t count) {
  for (; bindings_.size() > count; bindings_.pop_back())
    positions_.erase(bindings_.back().name.text);
}

std::vector<std::string> Scope::names() const {
  std::vector<std::string> result = module_->visible_names();
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer_.get()) {
    for (const Binding& binding : scope->bindings_) result.emplace_back(binding.name.text);
  }
  return result;
}

void Scope::define_type(const syntax::Name& name, Type type) {
  if (find_type(name.text)) fail(name.location, fmt::format("'{}' is already a type", name.text));
  types_[name.text] = type;
}

std::optional<Type> Scope::find_type(std::string_view name) const {
  if (const auto found = types_.find(name); found != types_.end()) return found->second;
  return outer_ ? outer_->find_type(name) : dtype_named(name);
}

Type Scope::type(const syntax::Name& name) const {
  if (const auto found = find_type(name.text)) return *found;
  fail(name.location, fmt::format("unknown type '{}'", name.text),
       fmt::format("a type is {}, or a variable declared as in <T: float>", all_dtypes.listing()));
}

std::vector<std::size_t> Scope::assigned_in(const syntax::Statement& statement) const {
  std::set<std::string_view> names;
  collect_targets(statement, names);
  std::set<std::size_t> indices;
  for (const std::string_view name : names) {
    const auto index = find(name);
    if (index && bindings_[*index].is_mutable) indices.insert(*index);
  }
  return {indices.begin(), indices.end()};
}

}  // namespace kiln::ir::lowering
