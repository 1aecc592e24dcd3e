#include "src/python/extension/rules.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "ir/scalar.hpp"
#include "src/kernels/library.hpp"
#include "src/optim/compose.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;

struct HeldNode {
  optim::NodePointer node;
};

/// kiln.optim has made every number a float, and named each dtype as Kiln does.
optim::Setting setting_from(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::int_>(value)) return optim::Supplied{nb::cast<std::int64_t>(value)};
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
  return nb::make_tuple(state.name, state.is_scalar, state.dtype ? name_of(*state.dtype) : "",
                        state.initial, state.starts_as_parameter, state.is_accumulator);
}

nb::tuple fields_of(const optim::Input& input) {
  constexpr std::array kinds{"number", "member_number", "mask", "schedule"};
  const auto* supplied = std::get_if<optim::Supplied>(&input.value);
  return nb::make_tuple(
      input.name, kinds[static_cast<std::size_t>(input.kind)], input.setting,
      supplied != nullptr ? nb::cast(supplied->id) : nb::cast(std::get<double>(input.value)),
      input.counter);
}

nb::tuple composition_of(const HeldNode& rule, bool gives_updates, bool is_sharded,
                         bool rounds_stochastically) {
  const auto [layout, texts] =
      optim::compose(*rule.node, {gives_updates, is_sharded, rounds_stochastically});
  nb::list kernels;
  nb::list state;
  nb::list inputs;
  nb::list sums;
  for (const std::string& text : texts) kernels.append(text);
  for (const optim::State& one : layout.state) state.append(fields_of(one));
  for (const optim::Input& one : layout.inputs) inputs.append(fields_of(one));
  for (const int count : layout.sums) sums.append(count);
  return nb::make_tuple(kernels, state, inputs, sums);
}

}  // namespace

void define_rules(nb::module_& core) {
  const nb::class_<HeldNode> node(core, "Node");
  core.def("make_node", node_from);
  core.def("compose", composition_of);
  core.def("library_text",
           [](std::string_view name) { return kernels::module_text(name).value_or(""); });
}

}  // namespace kiln::python
