#include "src/optim/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>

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
      layout_.state.push_back({.name = "master", .role = Role::master, .is_optional = true});
    if (layout_.takes_size) layout_.inputs.push_back({"size", Input::Kind::extent});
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
    const int last_own_pass = add_sums(part, passes);
    if (node.kind == Node::Kind::partition) {
      add_branches(part, passes);
    } else {
      // A check does not change what its inner rule is given, so their sums can share a pass.
      for (const NodePointer& inner : node.inner) part.inner.push_back(add(*inner, passes));
    }
    passes = std::max(passes, last_own_pass);
    return part;
  }

  void add_branches(Part& part, int& passes) {
    const std::size_t first_state = layout_.state.size();
    const int before = passes;
    for (const NodePointer& rule : part.node->inner) {
      int own = before;
      Part& branch = part.inner.emplace_back(add(*rule, own));
      branch.choice = part.name_of(fmt::format("takes{}", part.inner.size()));
      layout_.inputs.push_back({branch.choice, Input::Kind::choice});
      passes = std::max(passes, own);
    }
    for (State& state : std::span(layout_.state).subspan(first_state))
      state.is_optional |= state.shape == State::Shape::tensor;
    if (part.node->labels)
      layout_.inputs.push_back(
          {part.name_of("labels"), Input::Kind::labels, "", *part.node->labels});
  }

  /// Gives the last pass that makes one.
  int add_sums(Part& part, int passes) {
    if (part.node->kind == Node::Kind::clip || part.node->kind == Node::Kind::apply_if_finite)
      add_sum(part, {Extent::list, passes + 1});
    int last = part.sums.empty() ? passes : passes + 1;
    for (const Function::Term& term : part.node->function.terms) {
      int after = passes;
      for (const Sum& earlier : part.sums) {
        if (std::ranges::count(term.parameters, earlier.term->sum, &Function::Parameter::name) > 0)
          after = std::max(after, earlier.pass);
      }
      add_sum(part, {.extent = term.extent, .pass = after + 1, .term = &term});
      last = std::max(last, after + 1);
    }
    if (!part.has_matrices()) return last;
    layout_.has_matrices = true;
    for (const std::string_view extent : matrix_extents)
      layout_.inputs.push_back({matrix_input(part, extent), Input::Kind::extent});
    return last;
  }

  void add_sum(Part& part, Sum sum) {
    layout_.sums.resize(std::max<std::size_t>(layout_.sums.size(), sum.pass));
    if (sum.extent == Extent::list) sum.place = layout_.sums[sum.pass - 1]++;
    sum.name = fmt::format("sum{}", ++sum_count_);
    if (layout_.usage.is_sharded && sum.extent == Extent::member)
      layout_.partials.push_back({sum.name, sum.pass});
    if (layout_.usage.is_sharded && sum.is_of_lines()) {
      for (const char* lines : {"_rows", "_columns"})
        layout_.partials.push_back({sum.name + lines, sum.pass});
    }
    part.sums.push_back(std::move(sum));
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
      case Node::Kind::partition:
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

  State& add_vector(std::string name, Role role) {
    return layout_.state.emplace_back(State{.name = std::move(name),
                                            .shape = State::Shape::vector,
                                            .role = role,
                                            .dtype = DType::f32,
                                            .may_widen = role != Role::scales,
                                            .is_optional = true});
  }

  void add_moment(const Part& part, const std::string& name, bool is_first) {
    const bool is_library = part.node->function.text.empty();
    const bool may_be_factored = is_library && name == "v";
    add_tensor(part, name,
               may_be_factored || (is_library && name == "nu") ? Role::squares : Role::plain,
               is_first);
    State& state = layout_.state.back();
    state.is_optional = state.is_unfactored = may_be_factored;
    if (layout_.usage.has_coded_state && state.may_be_coded())
      add_vector(state.name + "_scales", Role::scales).counter = part.name_of(name);
    if (!may_be_factored) return;
    add_vector(part.name_of("v_row"), Role::row_squares);
    add_vector(part.name_of("v_col"), Role::column_squares);
  }

  void add_function(Part& part) {
    const Node& node = *part.node;
    const std::string& text = node.function.text;
    if (!layout_.usage.keeps_idle_state) part.idle_state = node.idle_state;
    add_counts(part);
    bool is_first = true;
    for (const auto& [name, role] : node.function.parameters) {
      if (role != Function::Role::state) continue;
      if (name != part.idle_state) add_moment(part, name, is_first);
      is_first = false;
    }
    layout_.reads_parameters |= node.function.takes(Function::Role::param);
    layout_.takes_size |= node.function.takes(Function::Role::size);
    if (text.empty()) return;
    part.prefix = fmt::format("custom{}_", ids_.size());
    layout_.definitions +=
        with_prefix(layout_.usage.is_wide ? widened(text) : text, part.prefix) + "\n";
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
  int sum_count_ = 0;
};

}  // namespace

std::optional<DType> State::dtype_for(DType parameter, std::optional<DType> option) const {
  if (role == Role::master) {
    if (size_of(parameter) != 2) return std::nullopt;
    return parameter == DType::bf16 ? DType::i16 : DType::f32;
  }
  if (dtype) return may_widen && parameter == DType::f64 ? parameter : *dtype;
  if (is_code(option)) {
    if (may_be_coded()) return role == Role::squares ? DType::u8 : DType::i8;
    option.reset();
  }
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

bool Part::has(Extent extent) const { return std::ranges::count(sums, extent, &Sum::extent) > 0; }

bool Part::has_matrices() const {
  return has(Extent::orthogonal) || std::ranges::any_of(sums, &Sum::is_of_lines);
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
