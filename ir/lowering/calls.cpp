#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/lowering/lowering.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::ir::lowering {
namespace {

using syntax::Expression;

[[noreturn]] void unknown_function(const Expression& call, const Scope& scope) {
  std::vector<std::string> names = scope.module().visible_names();
  for (const OpcodeInfo& row : opcode_table) {
    if (row.notation == Notation::call) names.emplace_back(row.spelling);
  }
  fail(call.location,
       fmt::format("unknown function '{}'{}", call.name, detail::suggestion(call.name, names)));
}

void require_count(std::string_view name, std::size_t count, std::size_t given, Location where) {
  if (given == count) return;
  fail(where, fmt::format("'{}' takes {} argument{}, but got {}", name, count,
                          count == 1 ? "" : "s", given));
}

[[noreturn]] void refuse_label(std::string_view function, Location where) {
  fail(where, fmt::format("'{}' is built in, and takes no named arguments", function));
}

}  // namespace

void Lowering::require_arguments(const Expression& call, std::size_t count) {
  require_count(call.name, count, call.operands.size(), call.location);
  for (const Expression& argument : call.operands) {
    if (!argument.label.empty()) refuse_label(call.name, argument.location);
  }
}

// The file's own functions come before the built-in ones, so a new built-in breaks no kernel.
std::optional<Function> Lowering::function_named(const syntax::Name& name) const {
  if (const auto type = scope_.find_type(name.text)) return Function{name.text, *type};
  const syntax::Module::Symbol* symbol = scope_.module().find(name);
  if (symbol != nullptr && !symbol->functions.empty()) {
    return Function{name.text, Overloads{symbol->functions, symbol->owner}};
  }
  const OpcodeInfo* builtin = find_opcode(Notation::call, name.text);
  return builtin == nullptr ? std::nullopt : std::optional(Function{name.text, builtin});
}

Operand Lowering::capture(const Expression& expression) {
  size_ += scope_.size();
  Overloads one{{expression.function.get()}, &scope_.module(), std::make_shared<Scope>(scope_)};
  return {std::make_shared<const Function>(Function{"fn", std::move(one)}), expression.location};
}

Lowering::Operands Lowering::lower_call(const Expression& call) {
  // A local name that holds no function hides none, so `let max = max(a, b)` can be followed by
  // more.
  const Binding* local = call.subject ? nullptr : scope_.visible(call.name);
  const bool is_value =
      call.subject ||
      (local != nullptr && (local->operand.is_absent() || local->operand.function() != nullptr));
  std::optional<Function> named;
  if (!is_value) named = function_named({call.name, call.location});
  Operand callee;
  if (!named) {
    if (!is_value) {
      if (std::optional<Operands> results = lower_special_call(call)) return std::move(*results);
      if (local == nullptr && scope_.module().find({call.name, call.location}) == nullptr)
        unknown_function(call, scope_);
    }
    callee = subject_of(call);
  }
  Call site{.name = call.name, .location = call.location};
  site.arguments.reserve(call.operands.size());
  for (const Expression& argument : call.operands)
    site.arguments.push_back({argument.label, lower(argument)});
  return named ? call_function(*named, site) : call_value(callee, site);
}

/// The built-in functions that take more than values.
std::optional<Lowering::Operands> Lowering::lower_special_call(const Expression& call) {
  if (call.name == "bitcast") return Operands{lower_bitcast(call)};
  if (call.name == "row_bounds") return lower_row_bounds(call);
  if (call.name == "gathers" || call.name == "operations") return Operands{lower_work(call)};
  if (call.name == "varies") return Operands{lower_varies(call)};
  if (call.name == "present") return Operands{lower_present(call)};
  if (call.name == "is_expanded") return Operands{lower_is_expanded(call)};
  for (const Opcode query : {Opcode::has_aligned_rows, Opcode::is_column_major}) {
    if (call.name == info(query).spelling) return Operands{lower_layout_query(call, query)};
  }
  if (call.name == "detach") return Operands{lower_detach(call)};
  if (call.name == "derivative") return Operands{lower_derivative_call(call)};
  if (call.name == "backpropagate" || call.name == "wants_gradient")
    return lower_backpropagation(call);
  if (call.name.starts_with("atomic_")) return lower_atomic(call);
  return std::nullopt;
}

Lowering::Operands Lowering::call_value(const Operand& callee, const Call& call) {
  const Function* function = callee.function();
  if (function == nullptr) refuse(callee, "a function");
  // A function may be entered again through a value, as in chain(chain(a, b), c). The limit on
  // nesting ends what never would.
  std::vector<const void*> outer = std::exchange(active_, {});
  Operands results = call_function(*function, call);
  active_ = std::move(outer);
  return results;
}

Lowering::Operands Lowering::call_function(const Function& function, const Call& call) {
  if (const auto* overloads = std::get_if<Overloads>(&function.body))
    return call_overload(*overloads, call);
  Operands arguments;
  for (const Field& argument : call.arguments) {
    if (!argument.name.empty()) refuse_label(function.name, argument.operand.location);
    arguments.push_back(argument.operand);
  }
  if (const auto* type = std::get_if<Type>(&function.body)) {
    require_count(function.name, 1, arguments.size(), call.location);
    return {lower_cast(*type, arguments[0], call.location)};
  }
  const OpcodeInfo& builtin = *std::get<const OpcodeInfo*>(function.body);
  if (builtin.code == Opcode::dot && arguments.size() == 2)
    arguments.push_back({syntax::Literal(WideInt{0}), call.location});
  require_count(function.name, builtin.arity, arguments.size(), call.location);
  if (builtin.nature == Nature::tile || builtin.nature == Nature::target) {
    return {apply_to_tiles(builtin, arguments, call.location)};
  }
  return {apply(builtin, std::move(arguments), call.location)};
}

Operand Lowering::lower_cast(Type to, const Operand& operand, Location where) {
  const DTypeSet possible = kernel_.possible_dtypes(to);
  const bool takes_literal = (type_of(operand) == DType::f64 ? reals : numbers).contains(possible);
  if (operand.literal() != nullptr && takes_literal) return {value_of(operand, to, {}), where};
  return {at(where).cast(value_of(operand), to), where};
}

Operand Lowering::lower_bitcast(const Expression& call) {
  require_arguments(call, 2);
  const Expression& target = call.operands[0];
  if (target.kind != Expression::Kind::name) fail(target.location, "expected a type");
  const Type to = scope_.type({target.name, target.location});
  const Value value = value_of(lower(call.operands[1]));
  const Type from = kernel_.type(value);
  for (const Type type : {from, to}) require_type(type, numbers, "bitcast", call.location);
  const auto dtypes = (kernel_.possible_dtypes(from) | kernel_.possible_dtypes(to)).members();
  for (const DType dtype : dtypes) {
    if (size_of(dtype) == size_of(dtypes.front())) continue;
    fail(call.location, fmt::format("'bitcast' needs types of one size, but got {} and {}",
                                    kernel_.name_of(from), kernel_.name_of(to)));
  }
  return {at(call.location).add(Opcode::bitcast, to, {value}).result(), call.location};
}

Operand Lowering::lower_present(const Expression& call) {
  require_arguments(call, 1);
  const Expression& subject = call.operands[0];
  const Location where = call.location;
  std::optional<Operand> operand;
  if (subject.kind == Expression::Kind::name) operand = lower_name(subject);
  if (subject.kind == Expression::Kind::field) {
    const Operand record = lower(*subject.subject);
    if (record.record() == nullptr) refuse(record, "a record");
    if (record.field(subject.name) == nullptr) return known(false, where);
    operand = *record.field(subject.name);
  }
  if (operand && is_left_out(*operand)) return known(false, where);
  if (pass_ != nullptr && operand && operand->tensor() != nullptr) {
    // Gradients::connect finds the parameter that this scratch stands for.
    const int tensor = operand->tensor()->parameter;
    if (std::ranges::count(pass_->links, tensor, &derivatives::DeclaredPass::Link::gradient) > 0)
      return {at(where).present(tensor), where};
  }
  for (std::size_t i = 0; operand && i < kernel_.parameters.size(); ++i) {
    const Parameter& parameter = kernel_.parameters[i];
    const bool is_it = operand->tensor() != nullptr
                           ? std::cmp_equal(operand->tensor()->parameter, i)
                           : operand->value() != nullptr && *operand->value() == parameter.value;
    if (!is_it || parameter.kind == Parameter::Kind::scratch) continue;
    return {at(where).present(static_cast<int>(i)), where};
  }
  if (operand && (calls_ > 0 || subject.subject)) return known(true, where);
  fail(subject.location, "'present' takes the name of one of the kernel's parameters");
}

Operand Lowering::lower_is_expanded(const Expression& call) {
  require_arguments(call, 2);
  const int index = tensor_of(lower(call.operands[0]), call.operands[0]);
  const Operand given = lower(call.operands[1]);
  const auto* axis = std::get_if<WideInt>(given.literal());
  const Parameter& tensor = kernel_.parameters[index];
  if (axis == nullptr || *axis < 0 || *axis >= std::ssize(tensor.axes) || tensor.is_erased)
    fail(call.location,
         "'is_expanded' takes a parameter, and the literal number of a declared axis");
  Op& op = at(call.location).add(Opcode::is_expanded, DType::boolean);
  op.parameter = index;
  op.literal = Scalar::from_integer(DType::i32, *axis);
  return {op.result(), call.location};
}

Operand Lowering::lower_layout_query(const Expression& call, Opcode query) {
  require_arguments(call, 1);
  const int index = tensor_of(lower(call.operands[0]), call.operands[0]);
  const Parameter& tensor = kernel_.parameters[index];
  if (tensor.axes.empty() || tensor.is_erased)
    fail(call.location, fmt::format("'{}' takes a parameter that has declared axes", call.name));
  Op& op = at(call.location).add(query, DType::boolean);
  op.parameter = index;
  return {op.result(), call.location};
}

bool Lowering::is_left_out(const Operand& operand) const {
  return operand.is_absent() ||
         (operand.value() != nullptr && left_out_.contains(*operand.value()));
}

Operand Lowering::known(bool holds, Location where) {
  const Value value = at(where).boolean(holds);
  known_[value] = holds;
  return {value, where};
}

void Lowering::follow_known(Opcode code, std::span<const Value> operands, Value result) {
  if (code != Opcode::logical_not && code != Opcode::logical_and && code != Opcode::logical_or)
    return;
  const auto count = [&](bool holds) {
    return std::ranges::count_if(operands, [&](Value operand) {
      const auto found = known_.find(operand);
      return found != known_.end() && found->second == holds;
    });
  };
  const bool decides = code == Opcode::logical_or;
  if (count(decides) > 0) {
    known_[result] = code != Opcode::logical_and;
  } else if (count(!decides) == std::ssize(operands)) {
    known_[result] = code == Opcode::logical_and;
  }
}

}  // namespace kiln::ir::lowering
