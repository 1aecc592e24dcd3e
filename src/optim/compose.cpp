#include "src/optim/compose.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/limits.hpp"
#include "src/optim/pass.hpp"

namespace kiln::optim {
namespace {

std::string declaration_of(const Layout& layout, const Input& input) {
  using enum Input::Kind;
  if (input.kind == schedule) return fmt::format("{}: {}[]", input.name, layout.element());
  if (input.kind == extent) return input.name + ": each i64";
  if (input.kind == choice) return input.name + ": each bool?";
  return input.name + (input.kind == number ? ": f64" : ": each f64");
}

/// Of a state that has a type variable.
std::string dtypes_of(const Layout& layout, const State& state) {
  if (state.role == State::Role::master) return "i16 | f32";
  if (state.shape == State::Shape::vector) return "f32 | f64";
  std::string floats = layout.usage.is_wide ? "float" : "f32 | bf16 | f16";
  if (!layout.usage.has_coded_state || !state.may_be_coded()) return floats;
  return floats + (state.role == State::Role::squares ? " | u8" : " | i8");
}

bool has_type_variable(const State& state) {
  return state.shape == State::Shape::tensor ||
         (state.shape == State::Shape::vector && state.may_widen);
}

std::string type_of(const Layout& layout, const State& state) {
  if (has_type_variable(state)) return fmt::format("S{}", &state - layout.state.data());
  return std::string(name_of(state.dtype.value_or(DType::f32)));
}

std::string declaration_of(const Layout& layout, const State& state, std::string_view access) {
  using enum State::Shape;
  const std::string axes = state.shape == tensor   ? "*n"
                           : state.shape == vector ? state.name + "_length"
                                                   : "";
  return fmt::format("{}: {}{}{}[{}]{}", state.name,
                     state.shape == scalar || state.shape == tensor ? "" : "each ", access,
                     type_of(layout, state), axes, state.is_optional ? "?" : "");
}

/// What the kernel that ends with pass `last` takes from the other shards, or gives to them.
void declare_exchanges(const Layout& layout, int last, std::vector<std::string>& all) {
  if (last <= std::ssize(layout.sums)) all.emplace_back("share: each f64");
  for (int pass = 1; pass <= std::min<int>(last, static_cast<int>(layout.sums.size())); ++pass) {
    const std::string access = pass == last ? "out " : "";
    const std::string type = fmt::format("{}{}", access, layout.element());
    for (const auto& [part, sum] : sums_of(layout, pass)) {
      if (sum->extent == Extent::orthogonal)
        all.push_back(
            fmt::format("{}: {}{}[*n]?", sum->name, access, iteration_type(layout.usage)));
    }
    if (const int count = layout.sums[pass - 1]; count > 0)
      all.push_back(fmt::format("totals{}: {}[{}]", pass, type, count));
    for (const Partial& partial : layout.partials) {
      if (partial.pass == pass)
        all.push_back(fmt::format("{0}: each {1}[{0}_length]", partial.name, type));
    }
  }
}

/// A custom rule's names are joined to its own, and may then spell another.
void check_distinct(const Layout& layout, const std::vector<std::string>& declarations) {
  std::set<std::string_view> names;
  for (const std::string_view declaration : declarations) {
    const std::string_view name = declaration.substr(0, declaration.find(':'));
    if (names.insert(name).second) continue;
    throw ArgumentError(
        fmt::format("{}: two things would be named '{}'; rename the custom rule or its parameter",
                    layout.root.node->name, name));
  }
}

/// Of the kernel that ends with pass `last`.
std::vector<std::string> parameters_of(const Layout& layout, int last) {
  const Usage& usage = layout.usage;
  const bool writes = last > std::ssize(layout.sums);
  const std::string_view access = writes ? "inout " : "";
  std::vector<std::string> all;
  if (layout.reads_parameters)
    all.push_back(fmt::format("p: {}P[*n]", usage.gives_updates ? "" : access));
  all.emplace_back("g: G[*n]");
  if (usage.gives_updates && writes) all.emplace_back("update: out G[*n]");
  for (const State& state : layout.state) all.push_back(declaration_of(layout, state, access));
  for (const Input& input : layout.inputs) {
    if (input.kind != Input::Kind::labels) all.push_back(declaration_of(layout, input));
  }
  if (layout.has_absent_members()) all.emplace_back("absent: each bool?");
  if (usage.is_sharded) declare_exchanges(layout, last, all);
  if (usage.rounds_stochastically) all.insert(all.end(), {"seed: u64", "tensor_id: each u32"});
  if (layout.takes_offset()) all.emplace_back("offset: each i64?");
  if (!usage.gives_updates) all.insert(all.end(), {"grad_scale: f32?", "found_inf: f32?"});
  check_distinct(layout, all);
  if (all.size() > ir::limits::parameters) {
    throw ArgumentError(
        fmt::format("{}: this nesting needs {} tensors and hyper-parameters, but a kernel takes "
                    "at most {}",
                    layout.root.node->name, all.size(), ir::limits::parameters));
  }
  return all;
}

std::string kernel_text(const Layout& layout, int first, int last) {
  const std::string floats = layout.usage.is_wide ? ": float" : ": f32 | bf16 | f16";
  std::vector<std::string> types{"G" + floats};
  if (layout.reads_parameters) types.push_back("P" + floats);
  for (const State& state : layout.state) {
    if (has_type_variable(state))
      types.push_back(type_of(layout, state) + ": " + dtypes_of(layout, state));
  }

  detail::CodeWriter out;
  if (layout.has_matrices) out.line("import _matrices\nimport _rule_matrices");
  out.line("import _rounding\nimport _rule_functions\nimport _rules\nimport _step\n\n{}",
           layout.definitions);
  out.open("kernel optimizer<{}>(\n    {})", fmt::join(types, ", "),
           fmt::join(parameters_of(layout, last), ",\n    "));
  write_passes(layout, first, last, out);
  out.close();
  return out.take();
}

std::string iteration_text(const Layout& layout, const Part& part) {
  std::vector<std::string> parameters{fmt::format("x: inout {}[*n]", iteration_type(layout.usage)),
                                      input_name(part, "eps") + ": each f64"};
  for (const std::string_view extent : matrix_extents)
    parameters.push_back(matrix_input(part, extent) + ": each i64");
  detail::CodeWriter out;
  out.line("import _matrices\nimport _rule_matrices\n");
  out.open("kernel muon_iteration({})", fmt::join(parameters, ",\n    "));
  write_iteration(layout, part, out);
  out.close();
  return out.take();
}

void check_usage(const Node& rule, const Usage& usage) {
  if (rule.kind == Node::Kind::schedule) {
    throw ArgumentError(fmt::format(
        "{} is a schedule, but a rule is needed; pass it as a learning rate", rule.name));
  }
  if (usage.gives_updates && usage.has_master_weights)
    throw ArgumentError("master weights need a step that updates the parameters in place");
  if (!usage.gives_updates && !rule.has(Node::Kind::function)) {
    throw ArgumentError(fmt::format(
        "{}: this would add the gradients to the parameters; chain it with a rule such as adamw",
        rule.name));
  }
}

}  // namespace

Composition compose(const Node& rule, const Usage& usage) {
  check_usage(rule, usage);
  Composition result{lay_out(rule, usage)};
  const int passes = static_cast<int>(result.layout.sums.size()) + 1;
  for (int last = usage.is_sharded ? 1 : passes; last <= passes; ++last)
    result.kernels.push_back(kernel_text(result.layout, usage.is_sharded ? last : 1, last));
  for (int pass = 1; usage.is_sharded && pass < passes; ++pass) {
    for (const auto& [part, sum] : sums_of(result.layout, pass)) {
      if (sum->extent == Extent::orthogonal)
        result.iterations.push_back({sum->name, pass, iteration_text(result.layout, *part)});
    }
  }
  return result;
}

}  // namespace kiln::optim
