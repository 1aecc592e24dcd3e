#include "src/signature/key.hpp"

#include <fmt/format.h>

#include "ir/print.hpp"

namespace kiln::signature {
namespace {

std::string describe_tensor(const ir::Kernel& kernel, const ir::Parameter& parameter,
                            const ir::Specialization& specialization) {
  std::vector<std::string> axes;
  for (const ir::Axis& axis : parameter.axes) {
    if (axis.dimension < 0) {
      axes.push_back(std::to_string(axis.size));
    } else if (const ir::Dimension& dimension = kernel.dimensions[axis.dimension];
               dimension.is_constant) {
      axes.push_back(std::to_string(specialization.dimensions[axis.dimension]));
    } else {
      axes.push_back(dimension.is_erased ? "*" : dimension.name);
    }
  }
  return fmt::format("{}[{}]", name_of(parameter.type.in(specialization.types)),
                     fmt::join(axes, ","));
}

std::string describe_layout(const ir::Specialization::Argument& argument) {
  std::string text;
  if (argument.has_unit_stride) text = argument.is_aligned ? " aligned" : " unit stride";
  if (argument.is_transposed) text += " transposed";
  if ((argument.repeats & 2) != 0) text += " one row";
  if ((argument.repeats & 1) != 0) text += " one column";
  return text;
}

}  // namespace

std::string describe_argument(const ir::Kernel& kernel, std::size_t index,
                              const ir::Specialization& specialization) {
  const ir::Parameter& parameter = kernel.parameters[index];
  const ir::Specialization::Argument& argument = specialization.arguments[index];
  if (!argument.is_present) return "absent";
  if (parameter.is_tensor())
    return describe_tensor(kernel, parameter, specialization) + describe_layout(argument);
  if (argument.on_device) return fmt::format("{} on the device", name_of(argument.device_dtype));
  if (parameter.kind == ir::Parameter::Kind::scalar)
    return std::string(name_of(parameter.type.dtype));
  const std::string text = ir::Scalar{parameter.type.dtype, argument.constant}.to_string();
  return text == "nan" ? fmt::format("nan({:#x})", argument.constant) : text;
}

std::string describe_rank(int strided_rank) {
  return strided_rank == 0 ? "dense" : fmt::format("strided, up to {} axes", strided_rank);
}

std::string digest_of(const ir::Kernel& kernel) { return cache::digest(print_canonical(kernel)); }

cache::Key key_of(const ir::Kernel& kernel, const ir::Specialization& specialization,
                  const codegen::Target& target) {
  cache::Key key{{{"kernel", kernel.name}, {"target", target.name()}}};
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    key.fields.push_back({std::string(argument_prefix) + kernel.parameters[i].name,
                          describe_argument(kernel, i, specialization)});
  }
  key.fields.push_back({"layout", describe_rank(specialization.strided_rank)});
  key.fields.push_back({"call", specialization.is_list ? "list" : "single"});
  if (specialization.sm != 0 && specialization.sm != target.sm()) {
    key.fields.push_back({"lowered as", fmt::format("sm_{}", specialization.sm)});
  }
  if (!kernel.choices.empty()) key.fields.push_back({"settings", kernel.choices});
  key.fields.push_back({"code", digest_of(kernel)});
  key.fields.push_back({"compiler", compiler_digest()});
  return key;
}

}  // namespace kiln::signature
