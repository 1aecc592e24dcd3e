#include "src/optim/pass.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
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
    if (part.node->kind == Node::Kind::function && state.shape == State::Shape::tensor) continue;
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

/// Fits the signature of a rule's function to `elementwise`.
std::string adapter_of(const Layout& layout, const Part& part) {
  Texts arguments, results{"change"}, body;
  for (const auto& [name, role] : part.node->function.parameters) {
    switch (role) {
      case Function::Role::gradient: arguments.emplace_back("it.gradient"); break;
      case Function::Role::param: arguments.emplace_back("it.param()"); break;
      case Function::Role::step: arguments.emplace_back("it.step"); break;
      case Function::Role::number:
      case Function::Role::flag: arguments.push_back("it.settings." + name); break;
      case Function::Role::state:
        results.push_back(fmt::format("next{}", results.size()));
        if (name == part.idle_state) {
          arguments.push_back(call(layout.element(), {"0"}));
          break;
        }
        const State& state = *layout.find_state(part.name_of(name));
        arguments.push_back(call("it.read", {state.name}));
        body.push_back(call("it.write", {state_value(layout, state), results.back()}));
    }
  }
  body.insert(body.begin(),
              fmt::format("let {} = {}", fmt::join(results, ", "), call(part.callee, arguments)));
  body.emplace_back("return change");
  return fmt::format("fn(it) {{{}\n}}", indented(body, "\n"));
}

/// The nesting as one pass runs it. A pass that makes sums ends with the rule of the last.
class Nesting {
 public:
  Nesting(const Layout& layout, int pass)
      : layout_(layout),
        pass_(pass),
        sums_left_(pass > std::ssize(layout.sums) ? -1 : layout.sums[pass - 1]) {}

  /// `end` follows the part, but inside each gate that the part ends with, so that a closed gate
  /// reads no memory.
  std::string of(const Part& part, const std::string& end = {}) {
    switch (part.node->kind) {
      case Node::Kind::function: return chained(function(part), end);
      case Node::Kind::clip: return chained(clip(part), end);
      case Node::Kind::schedule_free: return chained(average(part), end);
      case Node::Kind::multi_steps:
        return call("multi_steps",
                    {of(part.inner[0], end), state(part), settings_of(layout_, part)});
      case Node::Kind::apply_if_finite: return check(part, end);
      case Node::Kind::chain:
      case Node::Kind::schedule: break;
    }
    std::string rules;
    for (const Part& inner : part.inner) {
      if (sums_left_ != 0)
        rules = chained(rules, of(inner, &inner == &part.inner.back() ? end : ""));
    }
    return rules;
  }

 private:
  [[nodiscard]] std::string state(const Part& part) const {
    return record(state_fields(layout_, part));
  }

  [[nodiscard]] std::string total(const Part& part) const {
    if (layout_.usage.is_sharded) return fmt::format("totals{}[{}]", part.pass, part.place);
    return fmt::format("total{}_{}", part.pass, part.place);
  }

  [[nodiscard]] std::string function(const Part& part) const {
    Texts arguments = state_fields(layout_, part);
    arguments.insert(arguments.begin(), {adapter_of(layout_, part), settings_of(layout_, part)});
    if (const std::string scale = scale_of(layout_, part, "update"); !scale.empty())
      arguments.push_back(named("scale", scale));
    return call("elementwise", arguments);
  }

  std::string clip(const Part& part) {
    if (part.pass != pass_) {
      return call("clip_by_global_norm",
                  {state(part), setting_value(layout_, part, "max_norm"), total(part)});
    }
    --sums_left_;
    return "squares()";
  }

  std::string average(const Part& part) {
    std::string base = of(part.inner[0]);
    if (sums_left_ == 0) return base;
    return call("schedule_free", {base, state(part), settings_of(layout_, part)});
  }

  std::string check(const Part& part, const std::string& end) {
    if (part.pass == pass_) return call("flaws", {--sums_left_ == 0 ? "" : of(part.inner[0])});
    return call("apply_if_finite",
                {of(part.inner[0], end), state(part),
                 setting_value(layout_, part, "max_consecutive_errors"), total(part)});
  }

  const Layout& layout_;
  int pass_;
  /// Negative in the update.
  int sums_left_;
};

std::string rounding_of(const Layout& layout) {
  if (!layout.usage.rounds_stochastically)
    return call("unseeded_rounding", {layout.usage.has_narrow_state ? "offset" : ""});
  std::string draws;
  for (int number = 0; number <= tensors_before(layout, layout.state.size()) / 4; ++number)
    draws = call("philox_draw", {std::to_string(number), draws});
  return call("seeded_rounding", {draws, "calls", "seed", "tensor_id", "offset"});
}

void write_sums(const Layout& layout, int pass, detail::CodeWriter& out) {
  const int sums = layout.sums[pass - 1];
  const bool is_sharded = layout.usage.is_sharded;
  out.line("let pass{} = {}_sum_pass(call, {})", pass, pass == 1 ? "first" : "later",
           Nesting(layout, pass).of(layout.root));
  out.open("each i in n");
  out.line("let terms = pass{}(i)", pass);
  std::string rest = "terms";
  for (int place = 0; place < sums; ++place, rest += ".inner") {
    out.line("reduce total{}_{} = sum({}{}{})", pass, place, rest, place + 1 < sums ? ".flaw" : "",
             is_sharded ? fmt::format(" * {}(share)", layout.element()) : "");
  }
  out.close();
  for (int place = 0; is_sharded && place < sums; ++place)
    out.line("totals{0}[{1}] = total{0}_{1}", pass, place);
}

void write_update(const Layout& layout, int pass, detail::CodeWriter& out) {
  const bool gives_updates = layout.usage.gives_updates;
  const std::string rule =
      Nesting(layout, pass)
          .of(layout.root, gives_updates ? "write_to(update)" : "add_to_weights()");
  const bool has_check = layout.root.node->has(Node::Kind::apply_if_finite);
  out.line("{}", call("update_pass", {"call", rule, "n", gives_updates ? "" : "found_inf",
                                      has_check ? "skipped = skipped" : ""}));
}

}  // namespace

std::string type_of(const Layout& layout, const State& state) {
  return fmt::format("S{}", &state - layout.state.data());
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
  for (int pass = first; pass <= last; ++pass)
    (pass > std::ssize(layout.sums) ? write_update : write_sums)(layout, pass, out);
}

}  // namespace kiln::optim
