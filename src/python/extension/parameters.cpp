#include "src/python/extension/parameters.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "src/runtime/loaded_kernel.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;

nb::list axes_of(const ir::Kernel& kernel, const ir::Parameter& parameter) {
  nb::list axes;
  for (const ir::Axis& axis : parameter.axes) {
    if (axis.broadcasts) {
      axes.append(nb::none());
    } else if (axis.dimension < 0) {
      axes.append(axis.size);
    } else {
      axes.append(kernel.dimensions[axis.dimension].name);
    }
  }
  return axes;
}

nb::object default_of(const ir::Parameter& parameter) {
  if (!parameter.default_value) return nb::none();
  const ir::Scalar value = *parameter.default_value;
  if (ir::is_float(value.dtype)) return nb::cast(value.to_double());
  if (ir::is_signed(value.dtype)) return nb::cast(static_cast<std::int64_t>(value.to_integer()));
  return nb::cast(value.bits);
}

}  // namespace

nb::list parameters_of(const Kernel& kernel) {
  const ir::Kernel& code = runtime::Access::of(kernel).ir();
  nb::list result;
  for (const ir::Parameter& parameter :
       std::span(code.parameters).first(code.declared_parameters())) {
    const nb::dict fields;
    fields["name"] = parameter.name;
    fields["type"] = code.name_of(parameter.type);
    fields["axes"] = axes_of(code, parameter);
    fields["optional_axes"] = parameter.optional_axes();
    fields["is_tensor"] = parameter.is_tensor();
    fields["is_constant"] = parameter.kind == ir::Parameter::Kind::constant;
    fields["is_per_member"] = parameter.per_member;
    fields["is_erased"] = parameter.is_erased;
    fields["is_read"] = parameter.is_read;
    fields["is_written"] = parameter.is_written;
    fields["is_optional"] = parameter.may_be_omitted();
    fields["default"] = default_of(parameter);
    result.append(fields);
  }
  return result;
}

}  // namespace kiln::python
