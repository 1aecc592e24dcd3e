#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/length_choice.hpp"
#include "ir/limits.hpp"
#include "ir/lowering/lowering.hpp"
#include "kiln/tensor.hpp"

namespace kiln::ir::lowering {
namespace {

using syntax::Expression;

std::string text_of_comment(std::string_view comment) {
  std::string text;
  while (comment.find("//") != std::string_view::npos) {
    comment.remove_prefix(comment.find("//") + 2);
    if (comment.starts_with(' ')) comment.remove_prefix(1);
    const std::string_view line = comment.substr(0, comment.find_first_of("\r\n"));
    text += fmt::format("{}{}", text.empty() ? "" : "\n", line);
    comment.remove_prefix(line.size());
  }
  return text;
}

/// Why these qualifiers cannot go together, or nothing.
std::string_view conflict_in(const syntax::Parameter& declared, Type type) {
  if (declared.axes) {
    if (declared.is_constant) return "a tensor cannot be 'const'; a dimension can: [const size]";
    if (declared.default_value) return "a tensor has no default; mark it optional with '?'";
    if (declared.axes->size() > Tensor::max_rank) return "a tensor has too many axes";
    for (const syntax::Axis& axis : *declared.axes) {
      if (axis.is_erased && declared.axes->size() > 1) return "[*n] stands for the whole shape";
    }
    if (!std::ranges::is_partitioned(*declared.axes, &syntax::Axis::is_optional))
      return "optional axes must come first";
    return {};
  }
  if (declared.is_written) return "a scalar cannot be written; a 0-d tensor can: inout f32[]";
  if (type.is_variable()) return "a scalar's type must be a dtype, so that the host's type is free";
  if (declared.is_constant && declared.is_each) return "a 'const' has one value for a whole list";
  if (declared.is_optional && declared.default_value) return "write either '?' or a default";
  return {};
}

}  // namespace

Kernel Lowering::lower_kernel(const syntax::Definition& definition) {
  declare_signature(definition);
  lower_body(definition);
  return std::move(kernel_);
}

void Lowering::lower_body(const syntax::Definition& definition) {
  lower(definition.body);
  kernel_.body.ops.insert(kernel_.body.ops.begin(), hoisted_checks_.begin(), hoisted_checks_.end());
  drop_ignored_results(kernel_.body);
}

/// An atomic operation is cheaper if it need not give the old value.
void Lowering::drop_ignored_results(Block& block) const {
  const std::vector<int> uses = count_uses(kernel_, block);
  walk(block, [&](Op& op) {
    if (op.is_atomic && !op.results.empty() && uses[op.result()] == 0) op.results.clear();
  });
}

void Lowering::declare_signature(const syntax::Definition& definition) {
  kernel_.name = definition.name.text;
  kernel_.location = definition.name.location;
  kernel_.documentation = text_of_comment(definition.comment);
  if (std::max(definition.parameters.size(), definition.type_parameters.size()) >
      limits::parameters) {
    fail(kernel_.location, fmt::format("a kernel has at most {} parameters", limits::parameters));
  }
  declare_type_variables(definition);
  for (const syntax::Parameter& parameter : definition.parameters) declare_parameter(parameter);
  check_signature(definition);
}

void Lowering::declare_type_variables(const syntax::Definition& definition) {
  for (const auto& [name, allowed, for_literals] : definition.type_parameters) {
    scope_.define_type(name, Type::of_variable(kernel_.type_variables.size()));
    kernel_.type_variables.push_back({std::string(name.text), allowed});
  }
}

void Lowering::declare_parameter(const syntax::Parameter& declared) {
  const Location where = declared.name.location;
  const int index = static_cast<int>(kernel_.parameters.size());
  Parameter parameter{.name = std::string(declared.name.text),
                      .type = scope_.type(declared.type),
                      .is_read = declared.is_read,
                      .is_written = declared.is_written,
                      .is_optional = declared.is_optional,
                      .per_member = declared.is_each,
                      .location = where};
  if (const auto conflict = conflict_in(declared, parameter.type); !conflict.empty()) {
    fail(where, conflict);
  }
  parameter.value = kernel_.new_input(declared.axes ? Type(DType::u64) : parameter.type,
                                      parameter.name, {.index = index});
  if (declared.axes) {
    for (const syntax::Axis& axis : *declared.axes) {
      parameter.axes.push_back(declare_axis(axis));
      parameter.axes.back().is_optional = axis.is_optional;
      if (axis.is_erased) parameter.is_erased = parameter.per_member = true;
    }
    define(declared.name, {TensorName{index}, where});
  } else {
    parameter.kind = declared.is_constant ? Parameter::Kind::constant : Parameter::Kind::scalar;
    if (declared.default_value) declare_default(*declared.default_value, parameter);
    define(declared.name, {parameter.value, where});
  }
  kernel_.parameters.push_back(std::move(parameter));
}

// Only the file's own constants are sizes: a new one in the library must not change a signature.
bool Lowering::names_dimension(const Expression& size) const {
  if (size.kind != Expression::Kind::name) return false;
  const auto* symbol = scope_.module().find({size.name, size.location});
  return symbol == nullptr || symbol->constant == nullptr ||
         symbol->owner == scope_.module().prelude;
}

Axis Lowering::declare_axis(const syntax::Axis& declared) {
  const Expression& size = declared.size;
  if (!names_dimension(size)) {
    const Operand operand = lower(size);
    const auto* fixed = std::get_if<WideInt>(operand.literal());
    if (fixed == nullptr || *fixed < 0 || !fits(*fixed, DType::i64) || declared.is_erased) {
      fail(size.location, "expected the name of a dimension, or a whole number as the size");
    }
    return {.size = static_cast<std::int64_t>(*fixed), .broadcasts = declared.broadcasts};
  }
  auto& dimensions = kernel_.dimensions;
  const int index = static_cast<int>(
      std::find_if(dimensions.begin(), dimensions.end(),
                   [&](const Dimension& known) { return known.name == size.name; }) -
      dimensions.begin());
  if (std::cmp_equal(index, dimensions.size())) {
    for (const Dimension& other : dimensions) {
      if (!declared.is_erased || !other.is_erased) continue;
      fail(size.location,
           fmt::format("a kernel has one [*n] dimension, and it is '{}'", other.name));
    }
    const Value value = kernel_.new_input(DType::i64, std::string(size.name),
                                          {.kind = Input::Kind::dimension, .index = index});
    dimensions.push_back({std::string(size.name), value, declared.is_erased});
    define({size.name, size.location}, {value, size.location});
  }
  if (dimensions[index].is_erased != declared.is_erased) {
    fail(size.location, fmt::format("'{}' is written both with and without *", size.name));
  }
  dimensions[index].is_constant |= declared.is_constant;
  return {.dimension = index, .broadcasts = declared.broadcasts};
}

void Lowering::declare_default(const Expression& expression, Parameter& parameter) {
  const Value value = value_of(lower(expression), parameter.type, "the default");
  const std::vector<Op> ops = std::exchange(block_->ops, {});
  const bool starts_with_literal = !ops.empty() && ops[0].code == Opcode::constant;
  if (starts_with_literal && ops.size() == 1 && ops[0].result() == value) {
    parameter.default_value = ops[0].literal;
    return;
  }
  if (parameter.kind != Parameter::Kind::constant)
    fail(expression.location, "a default must be a literal");
  parameter.default_choice =
      std::make_shared<LengthChoice>(kernel_, ops, value, expression.location);
}

void Lowering::check_signature(const syntax::Definition& definition) const {
  std::vector<bool> has_tensor(kernel_.type_variables.size());
  std::vector<bool> has_size(kernel_.dimensions.size());
  for (const Parameter& parameter : kernel_.parameters) {
    if (parameter.type.is_variable()) has_tensor[parameter.type.variable] = true;
    for (const Axis& axis : parameter.axes) {
      if (axis.dimension >= 0 && !axis.broadcasts) has_size[axis.dimension] = true;
      if (axis.broadcasts && parameter.is_written) {
        fail(parameter.location, "a tensor that is written cannot have an axis that repeats");
      }
    }
  }
  for (const Parameter& parameter : kernel_.parameters) {
    if (!parameter.default_choice || !kernel_.takes_lists()) continue;
    fail(parameter.location, "a kernel that takes lists cannot choose a 'const' by a length");
  }
  for (std::size_t i = 0; i < has_tensor.size(); ++i) {
    const syntax::Name& name = definition.type_parameters[i].name;
    if (!has_tensor[i]) fail(name.location, fmt::format("no tensor has type {}", name.text));
  }
  for (std::size_t i = 0; i < has_size.size(); ++i) {
    if (has_size[i]) continue;
    fail(kernel_.location,
         fmt::format("dimension '{}' needs one axis without '| 1' to set its size",
                     kernel_.dimensions[i].name));
  }
}

}  // namespace kiln::ir::lowering
