#include "src/optim/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "src/optim/groups.hpp"

namespace kiln::optim {
namespace {

using Role = State::Role;

class LayoutBuilder {
 public:
  explicit LayoutBuilder(const Usage& usage)
      : layout_{.usage = usage, .reads_parameters = !usage.gives_updates} {}

  Layout build(const Node& rule) && {
    int passes = 0;
    layout_.root = add(rule, passes);
    if (rule.has(Node::Kind::apply_if_finite)) add_scalar("skipped", DType::boolean);
    if (layout_.usage.rounds_stochastically) add_scalar("calls", DType::i32);
    if (layout_.usage.has_master_weights)
      layout_.state.push_back({.name = "master", .role = Role::master});
    if (layout_.usage.has_groups) follow_groups(layout_);
    return std::move(layout_);
  }

 private:
  /// `passes` is how many must run before the node's input is known, and then its output.
  Part add(const Node& node, int& passes) {
    Part part{&node, fresh_id(node)};
    part.first_state = layout_.state.size();
    add_state(part);
    part.end_state = layout_.state.size();
    add_inputs(part);
    if (node.kind == Node::Kind::clip || node.kind == Node::Kind::apply_if_finite) {
      part.pass = passes + 1;
      layout_.sums.resize(std::max<std::size_t>(layout_.sums.size(), part.pass));
      part.place = layout_.sums[passes]++;
    }
    // A check does not change what its inner rule is given, so their sums can share a pass.
    for (const NodePointer& inner : node.inner) part.inner.push_back(add(*inner, passes));
    passes = std::max(passes, part.pass);
    return part;
  }

  std::string fresh_id(const Node& node) {
    std::string stem = node.name;
    if (node.kind == Node::Kind::clip) stem = "clip";
    if (node.kind == Node::Kind::multi_steps) stem = "multi_steps";
    std::string id = stem;
    for (int use = 2; !ids_.insert(id).second; ++use) id = stem + std::to_string(use);
    return id;
  }

  State& add_scalar(std::string name, DType dtype, Role role = Role::plain) {
    return layout_.state.emplace_back(State{std::move(name), State::Shape::scalar, role, dtype});
  }

  State& add_member_scalar(std::string name, DType dtype, Role role) {
    State& state = add_scalar(std::move(name), dtype, role);
    state.shape = State::Shape::member_scalar;
    return state;
  }

  /// A rule's dtype setting is for its first tensor.
  void add_tensor(const Part& part, std::string_view what, Role role, bool is_first = true) {
    State& state = layout_.state.emplace_back(State{.name = part.name_of(what), .role = role});
    for (const auto& [name, setting] : part.node->settings) {
      if (!is_first || !std::holds_alternative<DType>(setting)) continue;
      state.dtype = std::get<DType>(setting);
      state.may_widen = name == "least_dtype";
    }
  }

  void add_state(Part& part) {
    const auto scalar = [&](std::string_view what, DType dtype, double initial = 0) {
      State& state = add_scalar(part.name_of(what), dtype);
      state.initial = initial;
      return state.name;
    };
    const DType real = layout_.usage.is_wide ? DType::f64 : DType::f32;
    switch (part.node->kind) {
      case Node::Kind::function: return add_function(part);
      case Node::Kind::clip: add_scalar(part.name_of("norm"), real, Role::report); break;
      case Node::Kind::schedule_free: {
        // Until the first step z is the weights, so any b1 gives the right ones to evaluate.
        const auto* b1 = std::get_if<double>(&part.node->settings.at("b1"));
        scalar("b1", real, b1 != nullptr ? *b1 : 1);
        scalar("weight_sum", real);
        scalar("max_lr", real);
        part.counter = scalar("step_count", DType::i32, 1);
        add_tensor(part, "z", Role::weights);
        layout_.state.back().is_precise = layout_.usage.has_master_weights;
        layout_.reads_parameters = true;
        break;
      }
      case Node::Kind::multi_steps:
        scalar("mini_step", DType::i32);
        part.counter = scalar("gradient_step", DType::i32);
        add_tensor(part, "acc_grads", Role::accumulator);
        if (layout_.usage.has_groups)
          add_member_scalar(part.name_of("is_empty"), DType::boolean, Role::round_is_empty);
        break;
      case Node::Kind::apply_if_finite:
        scalar("notfinite_count", DType::i32);
        scalar("last_finite", DType::boolean, 1);
        scalar("total_notfinite", DType::i32);
        break;
      case Node::Kind::chain:
      case Node::Kind::schedule: break;
    }
  }

  void add_counts(Part& part) {
    const Node& node = *part.node;
    const Usage& usage = layout_.usage;
    const bool takes_step = node.function.takes(Function::Role::step);
    const bool is_scheduled = std::ranges::any_of(node.settings, [](const auto& entry) {
      return entry.first != "mask" && (std::holds_alternative<NodePointer>(entry.second) ||
                                       std::holds_alternative<Supplied>(entry.second));
    });
    const bool has_state = std::ranges::any_of(node.function.parameters, [&](const auto& one) {
      return one.role == Function::Role::state && one.name != part.idle_state;
    });
    if (takes_step || is_scheduled) {
      part.counter = add_scalar(part.name_of("count"), DType::i32).name;
    } else if (has_state && usage.has_narrow_state && !usage.rounds_stochastically) {
      part.counter = add_scalar(part.name_of("count"), DType::i32, Role::noise_count).name;
    }
    if (takes_step && usage.has_groups) {
      add_member_scalar(part.name_of("missed_steps"), DType::i32, Role::missed_steps).counter =
          part.counter;
    }
  }

  void add_function(Part& part) {
    const Node& node = *part.node;
    const std::string& text = node.function.text;
    if (!layout_.usage.keeps_idle_state) part.idle_state = node.idle_state;
    add_counts(part);
    bool is_first = true;
    for (const auto& [name, role] : node.function.parameters) {
      if (role != Function::Role::state) continue;
      if (name != part.idle_state)
        add_tensor(part, name, text.empty() && name == "nu" ? Role::squares : Role::plain,
                   is_first);
      is_first = false;
    }
    layout_.reads_parameters |= node.function.takes(Function::Role::param);
    part.callee = node.name;
    if (text.empty()) return;
    const std::string prefix = fmt::format("custom{}_", ids_.size());
    part.callee.insert(0, prefix);
    layout_.definitions += with_prefix(layout_.usage.is_wide ? widened(text) : text, prefix) + "\n";
  }

  void add_inputs(const Part& part) {
    using enum Input::Kind;
    for (const auto& [setting, value] : part.node->settings) {
      const std::string name = input_name(part, setting);
      if (setting == "mask") {
        layout_.inputs.push_back({name, mask, setting, value});
      } else if (std::holds_alternative<Supplied>(value)) {
        layout_.inputs.push_back({name, schedule, setting, value, part.counter});
      } else if (const auto* curve = std::get_if<NodePointer>(&value)) {
        for (const auto& [argument, constant] : (*curve)->settings)
          layout_.inputs.push_back({fmt::format("{}_{}", name, argument), number, "", constant});
      } else if (std::holds_alternative<double>(value) || std::holds_alternative<Deferred>(value)) {
        layout_.inputs.push_back({name, number, setting, value});
      }
    }
  }

  Layout layout_;
  std::set<std::string> ids_;
};

}  // namespace

std::optional<DType> State::dtype_for(DType parameter, std::optional<DType> option) const {
  if (role == Role::master) {
    if (size_of(parameter) != 2) return std::nullopt;
    return parameter == DType::bf16 ? DType::i16 : DType::f32;
  }
  if (dtype) return may_widen && parameter == DType::f64 ? parameter : *dtype;
  if (option == DType::f16 && role == Role::squares) {
    throw ArgumentError(
        fmt::format("argument 'state_dtype' cannot be f16, in which '{}' would round to 0 for "
                    "gradients under 0.005; use bf16 or f32",
                    name));
  }
  // Small gradients, and their squares above all, lie outside the range of f16.
  const bool widens = parameter == DType::f16 || (parameter == DType::bf16 && is_precise);
  return option.value_or(widens ? DType::f32 : parameter);
}

std::string input_name(const Part& part, std::string_view setting) {
  // Schedule-free's state has a b1 too.
  const bool is_taken = part.node->kind == Node::Kind::schedule_free && setting == "b1";
  return part.name_of(is_taken ? "momentum" : setting);
}

const State* Layout::find_state(std::string_view name) const {
  const auto found = std::ranges::find(state, name, &State::name);
  return found == state.end() ? nullptr : &*found;
}

Layout lay_out(const Node& rule, const Usage& usage) { return LayoutBuilder(usage).build(rule); }

}  // namespace kiln::optim
