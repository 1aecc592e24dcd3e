#include "src/optim/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace kiln::optim {
namespace {

class LayoutBuilder {
 public:
  explicit LayoutBuilder(const Usage& usage)
      : layout_{.usage = usage, .reads_parameters = !usage.gives_updates} {}

  Layout build(const Node& rule) && {
    int passes = 0;
    layout_.root = add(rule, passes);
    if (rule.has(Node::Kind::apply_if_finite)) add_scalar("skipped", DType::boolean);
    if (layout_.usage.rounds_stochastically) add_scalar("calls", DType::i32);
    return std::move(layout_);
  }

 private:
  /// `passes` is how many must run before the node's input is known, and then its output.
  Part add(const Node& node, int& passes) {
    Part part{&node, fresh_id(node)};
    add_state(part);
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

  std::string add_scalar(std::string name, DType dtype, double initial = 0) {
    return layout_.state.emplace_back(State{std::move(name), true, dtype, initial}).name;
  }

  /// A rule's dtype setting is for its first tensor.
  State& add_tensor(const Part& part, std::string_view what, bool is_first = true) {
    State state{.name = part.name_of(what), .dtype = layout_.usage.state_dtype};
    for (const auto& [name, setting] : part.node->settings) {
      if (is_first && std::holds_alternative<DType>(setting))
        state.dtype = std::get<DType>(setting);
    }
    return layout_.state.emplace_back(std::move(state));
  }

  void add_state(Part& part) {
    const auto scalar = [&](std::string_view what, DType dtype, double initial = 0) {
      return add_scalar(part.name_of(what), dtype, initial);
    };
    switch (part.node->kind) {
      case Node::Kind::function: return add_function(part);
      case Node::Kind::clip: scalar("norm", DType::f32); break;
      case Node::Kind::schedule_free:
        scalar("b1", DType::f32, std::get<double>(part.node->settings.at("b1")));
        scalar("weight_sum", DType::f32);
        scalar("max_lr", DType::f32);
        part.counter = scalar("step_count", DType::i32, 1);
        add_tensor(part, "z").starts_as_parameter = true;
        layout_.reads_parameters = true;
        break;
      case Node::Kind::multi_steps:
        scalar("mini_step", DType::i32);
        part.counter = scalar("gradient_step", DType::i32);
        add_tensor(part, "acc_grads").is_accumulator = true;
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

  void add_function(Part& part) {
    const Node& node = *part.node;
    const bool is_scheduled = std::ranges::any_of(node.settings, [](const auto& entry) {
      return entry.first != "mask" && (std::holds_alternative<NodePointer>(entry.second) ||
                                       std::holds_alternative<Supplied>(entry.second));
    });
    if (is_scheduled || node.function.takes(Function::Role::step))
      part.counter = add_scalar(part.name_of("count"), DType::i32);
    bool is_first = true;
    for (const auto& [name, role] : node.function.parameters) {
      if (role != Function::Role::state) continue;
      if (name != node.idle_state) add_tensor(part, name, is_first);
      is_first = false;
    }
    layout_.reads_parameters |= node.function.takes(Function::Role::param);
    part.callee = node.name;
    if (node.function.text.empty()) return;
    const std::string prefix = fmt::format("custom{}_", ids_.size());
    part.callee.insert(0, prefix);
    layout_.definitions += with_prefix(node.function.text, prefix) + "\n";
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
      } else if (std::holds_alternative<double>(value)) {
        const bool may_differ = part.node->kind == Node::Kind::function &&
                                (setting == "learning_rate" || setting == "weight_decay");
        layout_.inputs.push_back({name, may_differ ? member_number : number, setting, value});
      }
    }
  }

  Layout layout_;
  std::set<std::string> ids_;
};

}  // namespace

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
