#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "ir/lowering/lowering.hpp"
#include "kiln/error.hpp"

namespace kiln::ir::lowering {
namespace {

bool takes_number(const syntax::Parameter& parameter) {
  const std::string_view type = parameter.type.text;
  return !parameter.axes && !type.empty() && type != "tensor" && type != "fn";
}

void check_qualifiers(const syntax::Parameter& parameter) {
  const Location where = parameter.name.location;
  if (parameter.is_constant || parameter.is_each)
    fail(where, "only a kernel's parameter can be 'const' or 'each'");
  if (parameter.is_written && takes_number(parameter))
    fail(where, "only a tensor can be written; return a new value instead");
  if (parameter.is_optional && parameter.default_value)
    fail(where, "write either '?' or a default");
  if (parameter.axes && parameter.type.text == "tensor")
    fail(where, "a tensor with axes needs a dtype, as in f32[n]", "'tensor' takes any tensor");
  if (parameter.axes && std::ranges::any_of(*parameter.axes, &syntax::Axis::broadcasts))
    fail(where, "only a kernel's parameter can have an axis that repeats", "take it as 'tensor'");
  if (parameter.axes && std::ranges::any_of(*parameter.axes, &syntax::Axis::is_optional))
    fail(where, "only a kernel's parameter can have an optional axis", "leave out the '?'");
}

}  // namespace

Lowering::Operands Lowering::call_overload(const Overloads& overloads, const Call& call) {
  Match match = choose_overload(overloads, call);
  const syntax::Definition& function = *match.function;
  if (std::ranges::count(active_, &function) > 0)
    fail(call.location, fmt::format("'{}' calls itself; write a loop instead", call.name));
  Operands results;
  Call bound{call.name, call.location};
  if (derivative_order_ > 0) match.bound = &bound.arguments;
  try {
    if (lower_with_declared_pass(match, *overloads.module, call)) return {};
    results = inline_inferring_types(overloads, call, std::move(match));
  } catch (const CompileError& error) {
    if (function.name.location.file == call.location.file) throw;
    throw CompileError(fmt::format("{}\nnote: '{}' is called at {}", error.what(), call.name,
                                   call.location.to_string()));
  }
  if (overloads.captured == nullptr)
    offer_approximation(*overloads.module, {function.name.text, call.location, call.arguments},
                        results);
  if (derivative_order_ > 0) declare_partials(function, *overloads.module, bound, results);
  // A mistake in what a caller's function gives is the caller's, and not that of the library.
  if (overloads.captured != nullptr && function.name.location.file != call.location.file)
    return results;
  for (Operand& result : results) result.location = call.location;
  return results;
}

/// A type that is found for one of the function's own values costs only this call again, unless it
/// has added to more than its block.
Lowering::Operands Lowering::inline_inferring_types(const Overloads& overloads, const Call& call,
                                                    Match match) {
  const auto elsewhere = [&] {
    return std::tuple(kernel_.parameters.size(), stage_ == nullptr ? 0 : stage_->reduced.size(),
                      derivative_order_, pass_);
  };
  const auto before = elsewhere();
  const auto position = std::tuple(block_, stage_, untyped_count_, calls_);
  const std::size_t ops = block_->ops.size();
  const std::size_t checks = hoisted_checks_.size();
  const std::size_t blocks = outer_blocks_.size();
  const std::vector<const void*> active = active_;
  std::vector<Field>* bound = match.bound;
  while (true) {
    try {
      return inline_body(std::move(match), call);
    } catch (const Retype& found) {
      const bool is_own = found.origin.first >= std::get<2>(position);
      std::tie(block_, stage_, untyped_count_, calls_) = position;
      if (!is_own || elsewhere() != before) throw;
      inferred_.insert_or_assign(found.origin, found);
    }
    block_->ops.resize(ops);
    hoisted_checks_.resize(checks);
    outer_blocks_.resize(blocks);
    active_ = active;
    restricted_.erase(restricted_.lower_bound({untyped_count_, 0}), restricted_.end());
    match = choose_overload(overloads, call);
    match.bound = bound;
    if (bound != nullptr) bound->clear();
  }
}

// In a grid, a function of the standard module comes with its `_approximate_` twin, if it has one.
void Lowering::offer_approximation(const syntax::Module& module, const Call& call,
                                   Operands& results) {
  if (stage_ == nullptr || stage_->op->code != Opcode::grid || &module != scope_.module().prelude)
    return;
  const std::string name = fmt::format("_approximate_{}", call.name);
  const syntax::Module::Symbol* twin = module.find({name, call.location});
  if (twin == nullptr || twin->functions.empty() || results.size() != 1) return;
  results.push_back(call_overload({twin->functions, &module}, call).at(0));
  results = {apply(info(Opcode::approximable), results, call.location)};
}

/// What the parameter's name stands for, in the callee's scope.
Operand Lowering::parameter_value(const syntax::Parameter& parameter, const Operand* argument) {
  const Location where = parameter.name.location;
  if (argument != nullptr && parameter.default_value && is_left_out(*argument)) argument = nullptr;
  Operand result{Absent{parameter.name.text}, where};
  if (argument != nullptr) result = *argument;
  if (argument == nullptr && parameter.default_value) result = lower(*parameter.default_value);
  if (!takes_number(parameter)) return result;
  const Type type = scope_.type(parameter.type);
  if (!result.is_absent()) return {value_of(result, type, "the argument"), result.location};
  Builder builder = at(where);
  const Value zero = builder.cast(builder.integer(0), type);
  left_out_.insert(zero);
  return {zero, where};
}

/// Names the tensor's sizes, and requires those that have a name or a number already.
void Lowering::bind_axes(const syntax::Parameter& parameter, const Operand& argument,
                         const Call& call) {
  for (std::size_t i = 0; i < parameter.axes->size(); ++i) {
    const syntax::Expression& size = (*parameter.axes)[i].size;
    Value extent = no_value;
    if (argument.tensor() != nullptr) {
      const Parameter& tensor = kernel_.parameters[argument.tensor()->parameter];
      if (tensor.kind == Parameter::Kind::scratch) {
        extent = tensor.extents[i];
      } else if (tensor.axes[i].dimension >= 0) {
        Dimension& dimension = kernel_.dimensions[tensor.axes[i].dimension];
        dimension.is_constant |= (*parameter.axes)[i].is_constant;
        extent = dimension.value;
      } else {
        extent = fixed_size(tensor.axes[i].size, size.location);
      }
    }
    if (names_dimension(size) && !scope_.find(size.name)) {
      define({size.name, size.location},
             {extent == no_value ? at(size.location).integer(0) : extent, size.location});
      continue;
    }
    if (extent == no_value) continue;
    const Operand given = lower(size);
    Value wanted = value_of(given, DType::i64, "a size");
    if (const auto* literal = std::get_if<WideInt>(given.literal()))
      wanted = fixed_size(static_cast<std::int64_t>(*literal), size.location);
    if (wanted != extent) require_extent(argument, i, wanted, extent, call);
  }
}

void Lowering::require_extent(const Operand& tensor, std::size_t axis, Value wanted, Value extent,
                              const Call& call) {
  const int index = tensor.tensor()->parameter;
  const auto is_input = [&](Value size) {
    return fixed_sizes_.contains(size) ||
           std::ranges::count(kernel_.dimensions, size, &Dimension::value) > 0;
  };
  if (fixed_sizes_.contains(wanted) && fixed_sizes_.contains(extent) &&
      fixed_sizes_[wanted] == fixed_sizes_[extent]) {
    return;
  }
  // At the start of the kernel it comes before any store, and outside any grid.
  const bool is_hoisted =
      is_input(wanted) && is_input(extent) && (stage_ != nullptr || block_ == &kernel_.body);
  std::vector<Op> ops;
  Builder builder(kernel_, ops, tensor.location);
  for (Value* size : {&wanted, &extent}) {
    if (fixed_sizes_.contains(*size)) *size = builder.integer(fixed_sizes_[*size]);
  }
  Value holds = builder.apply(Opcode::equal, {extent, wanted});
  if (kernel_.parameters[index].is_optional) {
    const Value is_absent = builder.apply(Opcode::logical_not, {builder.present(index)});
    holds = builder.apply(Opcode::logical_or, {is_absent, holds});
  }
  builder.add(Opcode::require, {holds, wanted, extent}).text =
      fmt::format("'{}' needs size {{}} along axis {} of '{}', but it has {{}}", call.name, axis,
                  kernel_.parameters[index].name);
  std::vector<Op>& into = is_hoisted ? hoisted_checks_ : block_->ops;
  into.insert(into.end(), ops.begin(), ops.end());
}

Value Lowering::fixed_size(std::int64_t size, Location where) {
  return fixed_sizes_.emplace(at(where).integer(size), size).first->first;
}

Lowering::Operands Lowering::inline_body(Match match, const Call& call) {
  const syntax::Definition& function = *match.function;
  for (const syntax::Parameter& parameter : function.parameters) check_qualifiers(parameter);
  active_.push_back(&function);
  ++calls_;
  const ScopeSwap callee(scope_, std::move(match.scope));
  // A tensor that was left out sets no size that another one has.
  for (const bool is_given : {true, false}) {
    for (std::size_t i = 0; i < function.parameters.size(); ++i) {
      const Operand* argument = match.arguments[i];
      if (function.parameters[i].axes && is_given == (argument != nullptr))
        bind_axes(function.parameters[i], is_given ? *argument : Operand(), call);
    }
  }
  for (std::size_t i = 0; i < function.parameters.size(); ++i) {
    const syntax::Parameter& parameter = function.parameters[i];
    const Operand value = parameter_value(parameter, match.arguments[i]);
    if (parameter.is_written && value.tensor() != nullptr)
      require_writable(value.tensor()->parameter, value.location);
    define(parameter.name, value);
    if (match.bound != nullptr) match.bound->push_back({{}, value});
  }
  lower(function.body);
  Operands results = lower_results(match);
  --calls_;
  active_.pop_back();
  return results;
}

Lowering::Operands Lowering::lower_results(const Match& match) {
  const syntax::Definition& function = *match.function;
  if (function.results.empty()) return {};
  if (function.result_types.empty()) {
    return function.results.size() == 1 ? lower_many(function.results[0])
                                        : lower_values(function.results, function.results.size());
  }
  Operands results = lower_values(function.results, function.result_types.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    const syntax::Name& type = function.result_types[i];
    results[i] = {value_of(results[i], scope_.type(type), "the result"), results[i].location};
    if (dtype_named(type.text)) continue;
    // A result is as untyped as the arguments that have its type variable.
    for (std::size_t j = 0; j < function.parameters.size(); ++j) {
      const Operand* argument = match.arguments[j];
      if (function.parameters[j].type.text != type.text || argument == nullptr ||
          argument->literal() != nullptr) {
        continue;
      }
      results[i].untyped = argument->untyped;
      if (argument->untyped.allowed == DTypeSet{}) break;
    }
  }
  return results;
}

void Lowering::check_function(const syntax::Definition& definition) {
  declare_type_variables(definition);
  for (const syntax::Parameter& parameter : definition.parameters) check_qualifiers(parameter);
  if (!std::ranges::all_of(definition.parameters, takes_number)) return;
  Operands arguments;
  for (const syntax::Parameter& parameter : definition.parameters)
    arguments.push_back({kernel_.new_value(scope_.type(parameter.type)), parameter.name.location});
  Match match{&definition, scope_};
  for (const Operand& argument : arguments) match.arguments.push_back(&argument);
  inline_body(std::move(match), {definition.name.text, definition.name.location});
}

}  // namespace kiln::ir::lowering
