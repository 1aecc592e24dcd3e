#include "src/python/extension/rules.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "ir/scalar.hpp"
#include "src/optim/compose.hpp"
#include "src/optim/member.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;

struct HeldNode {
  optim::NodePointer node;
};

/// kiln.optim has made every number a float, and named each dtype as Kiln does. An int is the id of
/// what it supplies, and an int in a tuple that of a deferred number.
optim::Setting setting_from(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::int_>(value)) return optim::Supplied{nb::cast<std::int64_t>(value)};
  if (nb::isinstance<nb::tuple>(value)) return optim::Deferred{nb::cast<std::int64_t>(value[0])};
  if (nb::isinstance<nb::list>(value)) return nb::cast<std::vector<double>>(value);
  if (nb::isinstance<nb::str>(value))
    return ir::dtype_named(nb::cast<std::string_view>(value)).value_or(DType::boolean);
  return nb::cast<HeldNode>(value).node;
}

HeldNode node_from(std::string_view name, const nb::dict& given, const nb::list& rules) {
  optim::Settings settings;
  for (const auto [key, value] : given) settings[nb::cast<std::string>(key)] = setting_from(value);
  if (name == "custom")
    return {optim::make_custom_node(nb::cast<std::string_view>(rules[0]), std::move(settings))};
  std::vector<optim::NodePointer> inner;
  for (const nb::handle rule : rules) inner.push_back(nb::cast<HeldNode>(rule).node);
  return {optim::make_node(name, std::move(settings), std::move(inner))};
}

nb::tuple fields_of(const optim::State& state) {
  constexpr std::array shapes{"scalar", "member_scalar", "tensor", "vector"};
  constexpr std::array roles{"plain",  "weights",     "squares",      "accumulator",
                             "report", "noise_count", "missed_steps", "round_is_empty",
                             "master", "scales",      "row_squares",  "column_squares"};
  const auto dtype_for = [state](std::string_view parameter, std::string_view option) {
    const std::optional<DType> dtype =
        state.dtype_for(ir::dtype_named(parameter).value_or(DType::f32), ir::dtype_named(option));
    return dtype ? name_of(*dtype) : "";
  };
  return nb::make_tuple(state.name, shapes[static_cast<std::size_t>(state.shape)],
                        roles[static_cast<std::size_t>(state.role)],
                        state.dtype ? name_of(*state.dtype) : "", nb::cpp_function(dtype_for),
                        state.initial, state.counter, state.is_optional);
}

nb::tuple fields_of(const optim::Input& input) {
  constexpr std::array kinds{"number", "member_number", "mask",  "schedule",
                             "labels", "extent",        "choice"};
  const char* kind = kinds[static_cast<std::size_t>(input.kind)];
  nb::object value;
  if (const auto* supplied = std::get_if<optim::Supplied>(&input.value)) {
    value = nb::cast(supplied->id);
  } else if (const auto* deferred = std::get_if<optim::Deferred>(&input.value)) {
    kind = "deferred";
    value = nb::cast(deferred->id);
  } else {
    value = nb::cast(std::get<double>(input.value));
  }
  const optim::Range& range = input.range;
  return nb::make_tuple(input.name, kind, input.setting, value, input.counter, input.group_key,
                        nb::make_tuple(range.wording, range.lowest, range.highest), input.is_scale);
}

/// It takes and gives the fields of member.hpp's two, in order.
nb::object member_function(const HeldNode& rule, const optim::Layout& layout) {
  using Numbers = std::vector<std::int64_t>;
  // The layout points into the rule.
  return nb::cpp_function([rule, layout](std::string_view dtype, const Numbers& shape,
                                         std::int64_t local_size, std::string_view option,
                                         const nb::dict& labels) {
    optim::Member member{ir::dtype_named(dtype).value_or(DType::f32), shape, local_size,
                         ir::dtype_named(option)};
    for (const auto [name, label] : labels) {
      member.labels[nb::cast<std::string>(name)] = {nb::cast<std::int64_t>(label[0]),
                                                    nb::cast<Numbers>(label[1]),
                                                    nb::cast<Numbers>(label[2])};
    }
    const optim::MemberLayout own = optim::lay_out_member(layout, member);
    nb::dict state;
    for (const auto& [name, array] : own.state)
      state[name.c_str()] = nb::make_tuple(name_of(array.dtype), array.length);
    return nb::make_tuple(state, own.extents, own.choices, own.partials);
  });
}

nb::tuple composition_of(const HeldNode& rule, const nb::dict& usage) {
  const auto flag = [&](const char* name) { return nb::cast<bool>(usage[name]); };
  const auto [layout, texts, iterations] =
      optim::compose(*rule.node, {.gives_updates = flag("gives_updates"),
                                  .is_sharded = flag("is_sharded"),
                                  .rounds_stochastically = flag("rounds_stochastically"),
                                  .is_wide = flag("is_wide"),
                                  .has_narrow_state = flag("has_narrow_state"),
                                  .has_groups = flag("has_groups"),
                                  .keeps_idle_state = flag("keeps_idle_state"),
                                  .has_master_weights = flag("has_master_weights"),
                                  .has_coded_state = flag("has_coded_state")});
  nb::list kernels;
  nb::list state;
  nb::list inputs;
  nb::list sums;
  nb::dict group;
  for (const std::string& text : texts) kernels.append(text);
  for (const optim::State& one : layout.state) state.append(fields_of(one));
  for (const optim::Input& one : layout.inputs) inputs.append(fields_of(one));
  for (const int count : layout.sums) sums.append(count);
  for (const auto& [key, value] : layout.group) group[key.c_str()] = value;
  nb::dict partials;
  for (const auto& [name, pass] : layout.partials) partials[name.c_str()] = pass;
  nb::list of_muon;
  for (const auto& [name, pass, text] : iterations)
    of_muon.append(nb::make_tuple(name, pass, text));
  return nb::make_tuple(kernels, state, inputs, sums, group, partials, of_muon,
                        member_function(rule, layout));
}

/// The fields of kiln.jax's Part.
nb::tuple fields_of(const optim::Layout& layout, const optim::Part& part) {
  using enum optim::State::Role;
  nb::list needed;
  nb::list spare;
  nb::list inner;
  for (std::size_t i = part.first_state; i < part.end_state; ++i) {
    const optim::State& state = layout.state[i];
    (state.role == report || state.role == noise_count ? spare : needed)
        .append(state.name.substr(part.id.size() + 1));
  }
  if (!part.idle_state.empty()) spare.append(part.idle_state);
  for (const optim::Part& one : part.inner) inner.append(fields_of(layout, one));
  return nb::make_tuple(part.id, needed, spare, inner);
}

nb::tuple nesting_of(const HeldNode& rule) {
  const optim::Layout layout = optim::lay_out(*rule.node, {.has_narrow_state = true});
  return fields_of(layout, layout.root);
}

}  // namespace

void define_rules(nb::module_& core) {
  const nb::class_<HeldNode> node(core, "Node");
  core.def("make_node", node_from);
  core.def("compose", composition_of);
  core.def("nesting", nesting_of);
}

}  // namespace kiln::python
