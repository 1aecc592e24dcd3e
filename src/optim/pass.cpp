#include "src/optim/pass.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

namespace kiln::optim {
namespace {

using Texts = std::vector<std::string>;

/// Each item starts a line, a level deeper.
std::string indented(const Texts& items, std::string_view separator) {
  std::string lines;
  for (const char letter : fmt::format("\n{}", fmt::join(items, separator)))
    lines += letter == '\n' ? "\n    " : std::string{letter};
  return lines;
}

/// On one line if that is short, and otherwise with a line for each item. Empty ones are left out.
std::string listed(Texts items) {
  std::erase(items, "");
  std::string line = fmt::format("{}", fmt::join(items, ", "));
  return line.size() <= 80 && line.find('\n') == std::string::npos ? line : indented(items, ",\n");
}

std::string call(std::string_view function, Texts arguments) {
  return fmt::format("{}({})", function, listed(std::move(arguments)));
}

std::string named(std::string_view name, std::string_view value) {
  return fmt::format("{} = {}", name, value);
}

std::string record(Texts fields) { return fmt::format("{{{}}}", listed(std::move(fields))); }

/// Either rule may be empty.
std::string chained(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : call("chain", {first, second});
}

/// How many tensors of state come before that index.
std::ptrdiff_t tensors_before(const Layout& layout, std::size_t index) {
  return std::ranges::count(std::span(layout.state).first(index), State::Shape::tensor,
                            &State::shape);
}

std::string state_value(const Layout& layout, const State& state) {
  if (state.shape != State::Shape::tensor) return state.name;
  return fmt::format("{{tensor = {}, slot = {}}}", state.name,
                     tensors_before(layout, &state - layout.state.data()));
}

/// Under optax's names. A function's tensors are left to its own arguments.
Texts state_fields(const Layout& layout, const Part& part) {
  Texts fields;
  for (std::size_t i = part.first_state; i < part.end_state; ++i) {
    const State& state = layout.state[i];
    const bool is_scalar =
        state.shape == State::Shape::scalar || state.shape == State::Shape::member_scalar;
    if (part.node->kind == Node::Kind::function && !is_scalar) continue;
    fields.push_back(named(state.name.substr(part.id.size() + 1), state_value(layout, state)));
  }
  return fields;
}

/// The input by which a group multiplies a part's setting or its update, or else nothing.
std::string scale_of(const Layout& layout, const Part& part, std::string_view what) {
  const auto found = std::ranges::find(layout.inputs, scale_name(part, what), &Input::name);
  return found != layout.inputs.end() && found->is_scale ? found->name : "";
}

/// Its value after `count` steps.
std::string setting_value(const Layout& layout, const Part& part, const std::string& what) {
  const Setting& setting = part.node->settings.at(what);
  if (const auto* flag = std::get_if<bool>(&setting)) return *flag ? "true" : "false";
  std::string value = input_name(part, what);
  if (std::holds_alternative<Supplied>(setting)) value = fmt::format("f64({}[])", value);
  if (const auto* schedule = std::get_if<NodePointer>(&setting)) {
    Texts arguments{"f64(count)"};
    for (const Function::Parameter& parameter : (*schedule)->function.parameters)
      arguments.push_back(fmt::format("{}_{}", value, parameter.name));
    value = call((*schedule)->name, arguments);
  }
  if (const std::string scale = scale_of(layout, part, what); !scale.empty())
    value += " * " + scale;
  if (what == "weight_decay" && part.node->settings.contains("mask"))
    value += " * " + part.name_of("mask");
  return value;
}

/// The argument of that name, or nothing if the part has no setting.
std::string settings_of(const Layout& layout, const Part& part) {
  Texts fields;
  for (const auto& [what, setting] : part.node->settings) {
    if (what != "mask" && !std::holds_alternative<DType>(setting))
      fields.push_back(named(what, setting_value(layout, part, what)));
  }
  return fields.empty() ? "" : "settings = fn(count) => " + record(fields);
}

/// A tensor of a function's state, as `it.read` and `it.write` take it.
std::string moment_of(const Layout& layout, const Part& part, const std::string& name) {
  const State& state = *layout.find_state(part.name_of(name));
  const std::string slot = std::to_string(tensors_before(layout, &state - layout.state.data()));
  if (!layout.usage.has_coded_state || !state.may_be_coded())
    return call("moment", {state.name, slot});
  // A user's state may be one that divides the step.
  const bool may_divide = state.role == State::Role::squares || !part.prefix.empty();
  return call("coded_moment",
              {state.name, slot, state.name + "_scales", may_divide ? "true" : "false"});
}

std::string matrices_of(const Part& part) { return part.name_of("matrix_batch"); }

/// After its pass, for the element `it.i`.
std::string value_of(const Layout& layout, const Part& part, const Sum& sum) {
  const bool is_sharded = layout.usage.is_sharded;
  switch (sum.extent) {
    case Extent::list:
      return is_sharded ? fmt::format("totals{}[{}]", sum.pass, sum.place) : sum.name;
    case Extent::member: return is_sharded ? sum.name + "[0]" : sum.name;
    case Extent::row: return fmt::format("{}_rows[{}.row_of(it.i)]", sum.name, matrices_of(part));
    case Extent::column:
      return fmt::format("{}_columns[{}.column_of(it.i)]", sum.name, matrices_of(part));
    case Extent::factor:
    case Extent::orthogonal: break;
  }
  return sum.name + "_result.at(it.i)";
}

std::string argument_of(const Layout& layout, const Part& part,
                        const Function::Parameter& parameter) {
  const std::string& name = parameter.name;
  switch (parameter.role) {
    case Function::Role::gradient: return "it.gradient";
    case Function::Role::param: return "it.param()";
    case Function::Role::step: return "it.step";
    case Function::Role::size: return "size";
    case Function::Role::state:
      return name == part.idle_state ? call(layout.element(), {"0"})
                                     : call("it.read", {moment_of(layout, part, name)});
    case Function::Role::sum:
      return value_of(layout, part, *std::ranges::find(part.sums, name, [](const Sum& sum) {
                        return sum.term->sum;
                      }));
    case Function::Role::number:
    case Function::Role::flag: break;
  }
  return "it.settings." + name;
}

std::string call_of(const Layout& layout, const Part& part, const std::string& function,
                    std::span<const Function::Parameter> parameters) {
  Texts arguments;
  for (const Function::Parameter& parameter : parameters)
    arguments.push_back(argument_of(layout, part, parameter));
  return call(part.prefix + function, arguments);
}

/// Fits the signature of a rule's function to `elementwise`.
std::string adapter_of(const Layout& layout, const Part& part) {
  const Function& function = part.node->function;
  Texts results{"change"}, body;
  for (const auto& [name, role] : function.parameters) {
    if (role != Function::Role::state) continue;
    results.push_back(fmt::format("next{}", results.size()));
    if (name != part.idle_state)
      body.push_back(call("it.write", {moment_of(layout, part, name), results.back()}));
  }
  body.insert(body.begin(), fmt::format("let {} = {}", fmt::join(results, ", "),
                                        call_of(layout, part, function.name, function.parameters)));
  body.emplace_back("return change");
  return fmt::format("fn(it) {{{}\n}}", indented(body, "\n"));
}

/// The nesting as the update runs it, or as far as it takes to give the terms of one sum.
class Nesting {
 public:
  explicit Nesting(const Layout& layout) : layout_(layout) {}

  /// `end` follows the part, but inside each gate that the part ends with, so that a closed gate
  /// reads no memory.
  [[nodiscard]] std::string whole(const Part& part, const std::string& end = {}) const {
    switch (part.node->kind) {
      case Node::Kind::function: return chained(function(part), end);
      case Node::Kind::clip:
        return chained(call("clip_by_global_norm",
                            {state(part), setting_value(layout_, part, "max_norm"), total(part)}),
                       end);
      case Node::Kind::schedule_free:
        return chained(
            call("schedule_free", {whole(part.inner[0]), state(part), settings_of(layout_, part)}),
            end);
      case Node::Kind::multi_steps: return accumulated(part, whole(part.inner[0], end));
      case Node::Kind::apply_if_finite: return checked(part, whole(part.inner[0], end));
      case Node::Kind::partition: return branches(part.inner, end);
      case Node::Kind::chain:
      case Node::Kind::schedule: break;
    }
    std::string rules;
    for (const Part& inner : part.inner)
      rules = chained(rules, whole(inner, &inner == &part.inner.back() ? end : ""));
    return rules;
  }

  /// Nothing, unless the sum is the part's or that of one inside it.
  [[nodiscard]] std::string up_to(const Sum& sum, const Part& part) const {
    if (std::ranges::count(part.sums, sum.name, &Sum::name) > 0) return terms(sum, part);
    std::string before;
    for (const Part& inner : part.inner) {
      const std::string rule = up_to(sum, inner);
      if (rule.empty()) {
        before = chained(before, whole(inner));
        continue;
      }
      if (part.node->kind == Node::Kind::partition) return either(inner, rule, "no_terms()");
      if (part.node->kind == Node::Kind::multi_steps) return accumulated(part, rule);
      // A check does not change what its inner rule is given, so their sums can share a pass.
      const bool is_gate =
          part.node->kind == Node::Kind::apply_if_finite && part.sums[0].pass < sum.pass;
      return is_gate ? checked(part, rule) : chained(before, rule);
    }
    return {};
  }

 private:
  [[nodiscard]] std::string state(const Part& part) const {
    return record(state_fields(layout_, part));
  }

  [[nodiscard]] std::string total(const Part& part) const {
    return value_of(layout_, part, part.sums[0]);
  }

  [[nodiscard]] Texts counted(const Part& part, const std::string& first) const {
    Texts arguments = state_fields(layout_, part);
    arguments.insert(arguments.begin(), {first, settings_of(layout_, part)});
    return arguments;
  }

  [[nodiscard]] std::string function(const Part& part) const {
    Texts arguments = counted(part, adapter_of(layout_, part));
    if (const std::string scale = scale_of(layout_, part, "update"); !scale.empty())
      arguments.push_back(named("scale", scale));
    for (const Sum& sum : part.sums) {
      if (sum.extent == Extent::factor)
        arguments.push_back(named("store", sum.name + "_result.store"));
    }
    return call("elementwise", arguments);
  }

  [[nodiscard]] std::string terms(const Sum& sum, const Part& part) const {
    if (sum.term == nullptr) return part.node->kind == Node::Kind::clip ? "squares()" : "flaws()";
    return call("elementwise", counted(part, "fn(it) => " + call_of(layout_, part, sum.term->name,
                                                                    sum.term->parameters)));
  }

  [[nodiscard]] std::string accumulated(const Part& part, const std::string& inner) const {
    return call("multi_steps", {inner, state(part), settings_of(layout_, part)});
  }

  [[nodiscard]] std::string checked(const Part& part, const std::string& inner) const {
    return call(
        "apply_if_finite",
        {inner, state(part), setting_value(layout_, part, "max_consecutive_errors"), total(part)});
  }

  static std::string either(const Part& branch, const std::string& own, const std::string& other) {
    return call("either", {call("present", {branch.choice}), own, other});
  }

  [[nodiscard]] std::string branches(std::span<const Part> parts, const std::string& end) const {
    const std::string first = whole(parts[0], end);
    return parts.size() == 1 ? first : either(parts[0], first, branches(parts.subspan(1), end));
  }

  const Layout& layout_;
};

std::string rounding_of(const Layout& layout) {
  if (!layout.usage.rounds_stochastically)
    return call("unseeded_rounding", {layout.usage.has_narrow_state ? "offset" : ""});
  std::string draws;
  for (int number = 0; number <= tensors_before(layout, layout.state.size()) / 4; ++number)
    draws = call("philox_draw", {std::to_string(number), draws});
  return call("seeded_rounding", {draws, "calls", "seed", "tensor_id", "offset"});
}

/// Visits the parts in the order in which they run.
void visit(const Part& part, const std::function<void(const Part&)>& visitor) {
  visitor(part);
  for (const Part& inner : part.inner) visit(inner, visitor);
}

/// Those over the whole list or a whole member, which share a stage.
void write_totals(const Layout& layout, Sums sums, detail::CodeWriter& out) {
  std::erase_if(sums, [](const auto& one) { return one.second->extent > Extent::member; });
  if (sums.empty()) return;
  const bool is_sharded = layout.usage.is_sharded;
  const std::string share = is_sharded ? fmt::format(" * {}(share)", layout.element()) : "";
  out.open("each i in n");
  for (const auto& [part, sum] : sums) {
    out.line("reduce {0}{1}{2} = sum({1}_terms(i){3})",
             sum->extent == Extent::member ? "each " : "", sum->name, is_sharded ? "_own" : "",
             share);
  }
  out.close();
  for (const auto& [part, sum] : sums) {
    if (is_sharded) out.line("{} = {}_own", value_of(layout, *part, *sum), sum->name);
  }
}

void write_line_sums(const Layout& layout, const Part& part, const Sum& sum,
                     detail::CodeWriter& out) {
  const bool is_sharded = layout.usage.is_sharded;
  for (const char* line : {"row", "column"}) {
    if (!is_sharded)
      out.line("scratch {0}_{1}s: {2}[{3}.{1}_count]", sum.name, line, layout.element(),
               matrices_of(part));
  }
  out.line("{}", call("write_line_sums",
                      {matrices_of(part), sum.name + "_terms", "call.real", sum.name + "_rows",
                       sum.name + "_columns", is_sharded ? "share" : ""}));
}

void write_sums(const Layout& layout, int pass, detail::CodeWriter& out) {
  const Sums sums = sums_of(layout, pass);
  for (const auto& [part, sum] : sums) {
    out.line("let {}_terms = {}_sum_pass(call, {})", sum->name,
             pass == 1 && sum->extent <= Extent::member ? "first" : "later",
             Nesting(layout).up_to(*sum, layout.root));
  }
  write_totals(layout, sums, out);
  for (const auto& [part, sum] : sums) {
    if (sum->is_of_lines()) write_line_sums(layout, *part, *sum, out);
    if (sum->extent == Extent::orthogonal && layout.usage.is_sharded)
      out.line("write_terms({0}, {0}_terms, n)", sum->name);
  }
}

/// As a function of the step's number.
std::string coefficients_of(const Node& node) {
  std::string chosen = "no_steps()";
  for (std::size_t i = 0; i < node.coefficients.size(); i += 3) {
    chosen = fmt::format("with_step({}, {:.17e}, {:.17e}, {:.17e},\n    {})", i / 3,
                         node.coefficients[i], node.coefficients[i + 1], node.coefficients[i + 2],
                         chosen);
  }
  return chosen;
}

/// How Muon iterates. Under MultiSteps most calls give it only zeros.
std::string iteration_of(const Layout& layout, const Part& part) {
  return record(
      {named("steps", call("i32", {std::to_string(part.node->coefficients.size() / 3)})),
       named("coefficients", coefficients_of(*part.node)),
       named("skips_zeros", layout.root.node->has(Node::Kind::multi_steps) ? "true" : "false")});
}

/// The stages between a pass's sums and what the rules take in their place.
void write_results(const Layout& layout, int pass, detail::CodeWriter& out) {
  for (const auto& [part, sum] : sums_of(layout, pass)) {
    if (sum->extent < Extent::factor) continue;
    const auto result = [&, &part = part, &sum = sum](std::string_view function, Texts arguments) {
      arguments.insert(arguments.begin(), {"call", matrices_of(*part)});
      arguments.push_back(settings_of(layout, *part));
      for (const std::string& field : state_fields(layout, *part)) arguments.push_back(field);
      out.line("let {}_result = {}", sum->name, call(function, arguments));
    };
    if (sum->extent == Extent::factor) {
      result("factors", {sum->name + "_rows", sum->name + "_columns", part->name_of("v_row"),
                         part->name_of("v_col")});
    } else if (layout.usage.is_sharded) {
      result("orthogonal_in", {sum->name});
    } else {
      result("orthogonal", {sum->name + "_terms", call(iteration_type(layout.usage), {"0"}),
                            iteration_of(layout, *part)});
      if (pass < std::ssize(layout.sums)) out.line("{}_result.iterate()", sum->name);
    }
  }
}

void write_update(const Layout& layout, detail::CodeWriter& out) {
  const bool gives_updates = layout.usage.gives_updates;
  const std::string rule =
      Nesting(layout).whole(layout.root, gives_updates ? "write_to(update)" : "add_to_weights()");
  std::string stage = layout.usage.has_coded_state ? "in_blocks(n)" : "one_by_one(n)";
  for (const auto& [part, sum] : sums_of(layout, static_cast<int>(layout.sums.size()))) {
    if (sum->extent == Extent::orthogonal && !layout.usage.is_sharded)
      stage = call("after_iterating", {sum->name + "_result", stage});
  }
  const bool has_check = layout.root.node->has(Node::Kind::apply_if_finite);
  out.line("{}", call("update_pass", {"call", rule, stage, gives_updates ? "" : "found_inf",
                                      has_check ? "skipped = skipped" : ""}));
}

std::string batch_of(const Part& part, const std::string& offset) {
  Texts arguments;
  for (const std::string_view extent : matrix_extents)
    arguments.push_back(matrix_input(part, extent));
  arguments.insert(arguments.end(), {"n", offset});
  return call("matrices_of", arguments);
}

}  // namespace

Sums sums_of(const Layout& layout, int pass) {
  Sums sums;
  visit(layout.root, [&](const Part& part) {
    for (const Sum& sum : part.sums) {
      if (sum.pass == pass) sums.emplace_back(&part, &sum);
    }
  });
  return sums;
}

void write_iteration(const Layout& layout, const Part& part, detail::CodeWriter& out) {
  out.line("{}",
           call("orthogonalize_in_place",
                {"x", batch_of(part, ""), iteration_of(layout, part), input_name(part, "eps")}));
}

void write_passes(const Layout& layout, int first, int last, detail::CodeWriter& out) {
  const Usage& usage = layout.usage;
  const std::string gradients =
      call("gradients_in", {"g", usage.gives_updates ? "" : "grad_scale",
                            layout.has_absent_members() ? "absent = absent" : ""});
  const std::string weights = call("weights_in", {"p", usage.has_master_weights ? "master" : ""});
  out.line("let call = {}",
           record({named("gradients", gradients),
                   named("weights", layout.reads_parameters ? weights : "0"),
                   named("real", layout.element()), named("rounding", rounding_of(layout)),
                   named("counts_repeat", usage.has_narrow_state ? "true" : "false")}));
  visit(layout.root, [&](const Part& part) {
    if (part.has_matrices())
      out.line("let {} = {}", matrices_of(part), batch_of(part, usage.is_sharded ? "offset" : ""));
  });
  for (int pass = 1; pass <= last; ++pass) {
    if (pass > std::ssize(layout.sums)) return write_update(layout, out);
    if (pass >= first) write_sums(layout, pass, out);
    if (pass < last) write_results(layout, pass, out);
  }
}

}  // namespace kiln::optim
