#include "src/optim/compose.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "ir/limits.hpp"
#include "src/optim/pass.hpp"

namespace kiln::optim {
namespace {

std::string declaration_of(const Layout& layout, const Input& input) {
  if (input.kind == Input::Kind::schedule)
    return fmt::format("{}: {}[]", input.name, layout.element());
  return input.name + (input.kind == Input::Kind::number ? ": f64" : ": each f64");
}

std::string declaration_of(const Layout& layout, const State& state, std::string_view access) {
  if (state.shape == State::Shape::tensor) {
    return fmt::format("{}: {}{}[*n]{}", state.name, access, type_of(layout, state),
                       state.role == State::Role::master ? "?" : "");
  }
  return fmt::format("{}: {}{}{}[]", state.name, state.shape == State::Shape::scalar ? "" : "each ",
                     access, name_of(state.dtype.value_or(DType::f32)));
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
  for (const Input& input : layout.inputs) all.push_back(declaration_of(layout, input));
  if (layout.has_absent_members()) all.emplace_back("absent: each bool?");
  if (usage.is_sharded && !writes) all.emplace_back("share: each f64");
  for (int pass = 1; usage.is_sharded && pass <= last - (writes ? 1 : 0); ++pass) {
    all.push_back(fmt::format("totals{}: {}{}[{}]", pass, pass == last ? "out " : "",
                              layout.element(), layout.sums[pass - 1]));
  }
  if (usage.rounds_stochastically) all.insert(all.end(), {"seed: u64", "tensor_id: each u32"});
  if (usage.rounds_stochastically || usage.has_narrow_state) all.emplace_back("offset: each i64?");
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
    if (state.shape != State::Shape::tensor) continue;
    types.push_back(type_of(layout, state) +
                    (state.role == State::Role::master ? ": i16 | f32" : floats));
  }

  detail::CodeWriter out;
  out.line("import _rounding\nimport _rule_functions\nimport _rules\nimport _step\n\n{}",
           layout.definitions);
  out.open("kernel optimizer<{}>(\n    {})", fmt::join(types, ", "),
           fmt::join(parameters_of(layout, last), ",\n    "));
  write_passes(layout, first, last, out);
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
  return result;
}

}  // namespace kiln::optim
