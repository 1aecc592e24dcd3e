#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/derivatives/derivatives.hpp"
#include "ir/derivatives/reverse.hpp"
#include "ir/lowering/literal.hpp"
#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {
namespace {

using derivatives::DeclaredPass;
using derivatives::Reverse;
using derivatives::Setting;
using syntax::Definition;

Overloads derivatives_of(const Definition& function, const syntax::Module& module) {
  Overloads result{.module = &module};
  for (const Definition& declared : module.tree.derivatives) {
    if (is_derivative_of(declared, function)) result.definitions.push_back(&declared);
  }
  return result;
}

const syntax::Parameter* parameter_named(const Overloads& overloads, std::string_view name) {
  for (const Definition* definition : overloads.definitions) {
    for (const syntax::Parameter& parameter : definition->parameters) {
      if (parameter.name.text == name) return &parameter;
    }
  }
  return nullptr;
}

bool stores_to(const Block& block, int tensor) {
  return std::ranges::any_of(block.ops, [&](const Op& outer) {
    return contains(
        outer, [&](const Op& op) { return op.code == Opcode::store && op.parameter == tensor; });
  });
}

}  // namespace

bool is_derivative_of(const Definition& declared, const Definition& function) {
  const auto name_of = [](const syntax::Parameter& parameter) { return parameter.name.text; };
  const auto [own, more] =
      std::ranges::mismatch(function.parameters, declared.parameters, {}, name_of, name_of);
  return declared.name.text == function.name.text && own == function.parameters.end() &&
         std::all_of(more, declared.parameters.end(), [](const syntax::Parameter& parameter) {
           const std::string_view name = parameter.name.text;
           return name == "result" || name == "deterministic" || name.starts_with("grad_");
         });
}

Kernel Lowering::lower_derivative(const Definition& primal, const syntax::Name& name) {
  declare_signature(primal);
  kernel_.name = name.text;
  kernel_.documentation = fmt::format("The gradients of {}.", primal.name.text);
  gradients_.emplace(kernel_);
  derivative_order_ = 1;
  lower_body(primal);
  derive_kernel(kernel_, declarations_, *gradients_);
  return std::move(kernel_);
}

/// A copy of the value whose derivative is `partials` alone.
Operand Lowering::with_partials(const Operand& operand,
                                std::vector<derivatives::Partial> partials) {
  const Value copy =
      at(operand.location).add(Opcode::cast, type_of(operand), {value_of(operand)}).result();
  declarations_.partials[copy] = std::move(partials);
  return {copy, operand.location, operand.untyped};
}

Operand Lowering::lower_detach(const syntax::Expression& call) {
  require_arguments(call, 1);
  return lower(call.operands[0])
      .map_leaves({}, [&](const Operand& leaf, std::string_view /*name*/) {
        const bool may_change = derivative_order_ > 0 && leaf.value() != nullptr;
        return may_change || !leaf.is_number() ? with_partials(leaf, {}) : leaf;
      });
}

/// `call` has one argument for each parameter, as the function has bound it.
void Lowering::declare_partials(const Definition& function, const syntax::Module& module,
                                const Call& call, Operands& results) {
  const Overloads declared = derivatives_of(function, module);
  if (declared.definitions.empty() || (results.empty() && pass_ != nullptr)) return;
  const auto is_number = [](const Field& argument) { return argument.operand.is_number(); };
  if (results.empty()) {
    fail(call.location,
         fmt::format("'{}' declares a backward pass, which cannot run here", call.name),
         "call it outside any stage, in a kernel that is derived as a whole");
  }
  if (results.size() > 1 || !results[0].is_number() ||
      !std::ranges::all_of(call.arguments, is_number)) {
    fail(
        declared.definitions[0]->name.location,
        "a function with a declared derivative takes numbers and gives one, or else has no result");
  }
  if (!derivatives::is_real(kernel_, type_of(results[0]))) return;
  results[0] = with_partials(results[0], {});
  Call own = call;
  if (parameter_named(declared, "result") != nullptr)
    own.arguments.push_back({"result", results[0]});
  Match match = choose_overload(declared, own);
  const Definition& derivative = *match.function;
  // Null for a literal.
  std::vector<const Value*> inputs;
  for (const Field& argument : call.arguments) {
    if (derivatives::is_real(kernel_, type_of(argument.operand)))
      inputs.push_back(argument.operand.value());
  }
  --derivative_order_;
  std::vector<const void*> outer = std::exchange(active_, {});
  const Operands factors = inline_body(std::move(match), own);
  active_ = std::move(outer);
  ++derivative_order_;
  if (factors.size() != inputs.size()) {
    fail(derivative.name.location,
         fmt::format("this derivative must give {}, one for each float parameter, but gives {}",
                     inputs.size(), factors.size()));
  }
  std::vector<derivatives::Partial> partials;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != nullptr) partials.push_back({*inputs[i], value_of(factors[i])});
  }
  declarations_.partials[*results[0].value()] = std::move(partials);
}

bool Lowering::lower_with_declared_pass(Match& match, const syntax::Module& module,
                                        const Call& call) {
  const Definition& function = *match.function;
  if (!gradients_ || stage_ != nullptr || pass_ != nullptr || !function.results.empty())
    return false;
  const Overloads declared = derivatives_of(function, module);
  if (declared.definitions.empty()) return false;
  DeclaredPass pass;
  Call backward = call;
  // The arguments that have a link, marked as such.
  Operands linked(function.parameters.size());
  std::vector<const syntax::Parameter*> gradients;
  for (std::size_t i = 0; i < function.parameters.size(); ++i) {
    const TensorName* tensor =
        match.arguments[i] == nullptr ? nullptr : match.arguments[i]->tensor();
    const syntax::Parameter* gradient =
        parameter_named(declared, fmt::format("grad_{}", function.parameters[i].name.text));
    if (tensor == nullptr || gradient == nullptr || !gradients_->has(tensor->parameter)) continue;
    const int own = gradients_->new_link(tensor->parameter);
    pass.links.push_back({tensor->parameter, own, !gradient->is_written});
    gradients.push_back(gradient);
    backward.arguments.push_back({gradient->name.text, {TensorName{own}, call.location}});
    linked[i] = {TensorName{tensor->parameter, true}, match.arguments[i]->location};
    match.arguments[i] = &linked[i];
  }
  if (parameter_named(declared, "deterministic") != nullptr &&
      std::ranges::count(call.arguments, "deterministic", &Field::name) == 0) {
    backward.arguments.push_back({"deterministic", {gradients_->deterministic(), call.location}});
  }
  pass.first_scratch = static_cast<int>(kernel_.parameters.size());
  const auto is_source = [&](int tensor) { return gradients_->has(tensor); };
  active_before_pass_.clear();
  std::vector<const Block*> around = outer_blocks_;
  around.push_back(block_);
  for (const Block* block : around) {
    const std::vector seeds(active_before_pass_.begin(), active_before_pass_.end());
    active_before_pass_ = active_values(kernel_, declarations_, *block, seeds, is_source);
  }

  Op op{.code = Opcode::branch, .blocks = std::vector<Block>(2), .location = call.location};
  op.operands = {at(call.location).boolean(true)};
  pass_ = &pass;
  Block* outer = std::exchange(block_, op.blocks.data());
  inline_body(std::move(match), call);
  const std::set<int> unlinked = pass.unlinked;
  block_ = &pass.backward;
  const int order = std::exchange(derivative_order_, 0);
  inline_body(choose_overload(declared, backward), backward);
  derivative_order_ = order;
  block_ = outer;
  pass_ = nullptr;
  pass.unlinked = unlinked;

  for (std::size_t i = 0; i < pass.links.size(); ++i) {
    const DeclaredPass::Link& link = pass.links[i];
    const auto& [name, where] = gradients[i]->name;
    if (link.is_result != stores_to(op.blocks[0], link.tensor)) {
      fail(where,
           fmt::format(
               "'{}' must be 'out' if the function only reads that tensor, and not if it writes it",
               name));
    }
    if (!link.is_result && !stores_to(pass.backward, link.gradient))
      fail(where, fmt::format("this derivative never writes '{}'", name));
  }
  drop_ignored_results(pass.backward);
  walk(pass.backward, [&](const Op& inner) {
    const bool is_link =
        std::ranges::count(pass.links, inner.parameter, &DeclaredPass::Link::gradient) > 0;
    if (inner.code != Opcode::store || inner.parameter >= pass.first_scratch || is_link ||
        gradients_->accumulators().contains(inner.parameter)) {
      return;
    }
    fail(inner.location,
         fmt::format("a derivative cannot write '{}'", kernel_.parameters[inner.parameter].name),
         "it holds what the function has left there; write to scratch");
  });
  declarations_.passes.emplace(op.operands[0], std::move(pass));
  block_->ops.push_back(std::move(op));
  return true;
}

/// The call of `arguments[0]` on the others, in a block that yields its result.
Block Lowering::lower_apart(const syntax::Expression& call, const Operands& arguments) {
  Call site{.name = call.operands[0].name, .location = call.location};
  for (const Operand& argument : std::span(arguments).subspan(1))
    site.arguments.push_back({{}, argument});
  Block block;
  Block* outer = std::exchange(block_, &block);
  ++derivative_order_;
  const Operands results = call_value(arguments[0], site);
  --derivative_order_;
  if (results.size() != 1) {
    fail(call.location, fmt::format("'{}' needs a function with one result, but this has {}",
                                    call.name, results.size()));
  }
  require_type(type_of(results[0]), floats, call.name, call.location);
  block.yields = {value_of(results[0])};
  block_ = outer;
  return block;
}

Lowering::Operands Lowering::function_and_arguments(const syntax::Expression& call,
                                                    std::size_t least) {
  require_arguments(call, std::max(least, call.operands.size()));
  Operands arguments;
  for (const syntax::Expression& argument : call.operands) arguments.push_back(lower(argument));
  return arguments;
}

Operand Lowering::lower_derivative_call(const syntax::Expression& call) {
  Operands arguments = function_and_arguments(call, 2);
  Operand& point = arguments[1];
  if (const syntax::Literal* literal = point.literal())
    point =
        as_variable({literal_as(*literal, DType::f64, point.location).to_double(), point.location});
  const Type type = type_of(point);
  require_type(type, floats, "derivative", point.location);
  // The function may capture the same value, which then stays as it is.
  const Value x = at(point.location).add(Opcode::cast, type, {*point.value()}).result();
  point.what = x;
  const Block block = lower_apart(call, arguments);
  Reverse reverse(kernel_, declarations_, nullptr, block, {&x, 1}, Setting::elementwise);
  Emitter out(kernel_, block_->ops, call.location);
  block_->ops.insert(block_->ops.end(), block.ops.begin(), block.ops.end());
  const Value one = reverse.unit(kernel_.type(block.yields[0]), out);
  const derivatives::Adjoints adjoints = reverse.sweep(block, {&one, 1}, block_->ops);
  const Value slope = adjoints.contains(x) ? out.cast(adjoints.at(x), type) : out.number(0, type);
  return {slope, call.location, point.untyped};
}

/// Both `backpropagate(f, seed, ...)` and `wants_gradient(f, ...)`.
Lowering::Operands Lowering::lower_backpropagation(const syntax::Expression& call) {
  const bool only_asks = call.name == "wants_gradient";
  if (pass_ == nullptr || derivative_order_ > 0) {
    if (only_asks) return {known(false, call.location)};
    fail(call.location, "'backpropagate' needs a function's declared derivative",
         "put it under 'if wants_gradient(...)', which is false anywhere else");
  }
  if (stage_ == nullptr && !only_asks) fail(call.location, "'backpropagate' needs a stage");
  Operands arguments = function_and_arguments(call, only_asks ? 1 : 2);
  const Operand seed = only_asks ? Operand{syntax::Literal(1.0), call.location} : arguments[1];
  if (!only_asks) arguments.erase(arguments.begin() + 1);
  Op holder{.blocks = {lower_apart(call, arguments)}};
  const Block& block = holder.blocks[0];
  std::vector<Value> captured = captures_of(holder);
  std::erase_if(captured, [&](Value value) { return !active_before_pass_.contains(value); });

  std::vector<Op> ops = block.ops;
  Emitter out(kernel_, ops, call.location);
  const Value amount = value_of(seed, kernel_.type(block.yields[0]), "the gradient");
  const bool is_in_grid = stage_ != nullptr && stage_->op->code == Opcode::grid;
  gradients_->limit_to(pass_->first_scratch);
  gradients_->take_reached();
  derivatives::Adjoints adjoints = Reverse(kernel_, declarations_, &*gradients_, block, captured,
                                           is_in_grid ? Setting::grid : Setting::each)
                                       .sweep(block, {&amount, 1}, ops);
  const Value index = stage_ == nullptr ? out.integer(0) : stage_->op->blocks[0].arguments[0];
  std::erase_if(adjoints, [&](const auto& entry) {
    return gradients_->add_to_element(entry.first, index, entry.second, false, out);
  });
  gradients_->limit_to(std::nullopt);
  const std::set<int> reached = gradients_->take_reached();
  if (only_asks) {
    if (!adjoints.empty() || reached.empty()) return {known(!adjoints.empty(), call.location)};
    Emitter here(kernel_, block_->ops, call.location);
    Value any = here.boolean(false);
    for (const int tensor : reached) {
      const Value is_wanted = gradients_->is_wanted(tensor, here);
      if (is_wanted == no_value) return {known(true, call.location)};
      any = here.apply(Opcode::logical_or, {any, is_wanted});
    }
    return {{any, call.location}};
  }
  pass_->reached.insert(reached.begin(), reached.end());
  for (const auto& [value, adjoint] : adjoints) {
    const auto [total, is_new] = pass_->totals.try_emplace(value);
    if (is_new) total->second = gradients_->new_total(kernel_.type(adjoint), call.location);
    out.store(total->second, {}, adjoint).is_atomic = true;
  }
  std::ranges::move(ops, std::back_inserter(block_->ops));
  return {};
}

}  // namespace kiln::ir::lowering
