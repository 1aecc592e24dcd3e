#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

// A CPU claims a fixed number, so that no result depends on how many threads there are.
constexpr int cpu_processors = 4;

/// Nothing unless `op` asks about the key.
std::optional<bool> answer(const Op& op, const Specialization& key) {
  switch (op.code) {
    case Opcode::same_type: return op.types[0].in(key.types) == op.types[1].in(key.types);
    case Opcode::present: return key.arguments[op.parameter].is_present;
    case Opcode::has_aligned_rows: return key.arguments[op.parameter].is_aligned;
    case Opcode::is_column_major: return key.arguments[op.parameter].is_transposed;
    default: return std::nullopt;
  }
}

void answer_for_target(Kernel& kernel, const Specialization& specialization) {
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (info(op.code).nature != Nature::target) return false;
    if (op.code == Opcode::tunable) {
      builder.add(Opcode::cast, DType::i32, {op.operands[0]});
    } else if (op.code == Opcode::target_has_warps) {
      builder.boolean(specialization.sm != 0);
    } else if (op.code == Opcode::target_has_wgmma) {
      builder.boolean(specialization.has_wgmma);
    } else if (op.code != Opcode::target_processors) {
      builder.integer(
          op.code == Opcode::target_sm ? specialization.sm : specialization.shared_bytes,
          DType::i32);
    } else if (specialization.sm == 0) {
      builder.integer(cpu_processors, DType::i32);
    } else {
      builder.add(Opcode::cast, DType::i32,
                  {kernel.new_input(DType::i32, "processors", {.kind = Input::Kind::processors})});
    }
    builder.rename_last(op.result());
    return true;
  });
}

void read_strides(Kernel& kernel) {
  rewrite(kernel, kernel.body, [&](const Op& op, Builder& builder) {
    if (op.code != Opcode::is_expanded) return false;
    const auto axis = static_cast<int>(op.literal.bits);
    const Value stride =
        kernel.new_input(DType::i64, "step", {no_value, Input::Kind::stride, op.parameter, axis});
    builder.apply(Opcode::equal, {stride, builder.integer(0)});
    builder.rename_last(op.result());
    return true;
  });
}

void bind_arguments(Kernel& kernel, const Specialization& specialization) {
  std::vector<Op> ops;
  const auto define = [&](Builder& builder, Value input) {
    builder.rename_last(input);
    std::erase_if(kernel.inputs, [&](const Input& known) { return known.value == input; });
  };
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    const Specialization::Argument& argument = specialization.arguments[i];
    Parameter& parameter = kernel.parameters[i];
    Builder builder(kernel, ops, parameter.location);
    if (parameter.is_tensor()) continue;
    if (argument.on_device) {
      const int index = static_cast<int>(i);
      Op& load = builder.add(Opcode::load, argument.device_dtype);
      load.parameter = index;
      builder.add(Opcode::cast, parameter.type, {load.result()});
      define(builder, parameter.value);
      parameter.kind = Parameter::Kind::tensor;
      parameter.type = argument.device_dtype;
      parameter.default_value.reset();
      parameter.value = kernel.new_input(DType::u64, parameter.name, {.index = index});
    } else if (parameter.kind == Parameter::Kind::constant || !argument.is_present) {
      builder.constant({parameter.type.dtype, argument.constant});
      define(builder, parameter.value);
    }
  }
  for (std::size_t i = 0; i < kernel.dimensions.size(); ++i) {
    if (!kernel.dimensions[i].is_constant) continue;
    Builder builder(kernel, ops, kernel.location);
    builder.integer(specialization.dimensions[i]);
    define(builder, kernel.dimensions[i].value);
  }
  kernel.body.ops.insert(kernel.body.ops.begin(), ops.begin(), ops.end());
}

}  // namespace

Kernel specialize(Kernel kernel, const Specialization& specialization) {
  const std::vector<DType>& types = specialization.types;
  for (ValueInfo& value : kernel.values) value.type = value.type.in(types);
  for (Parameter& parameter : kernel.parameters) parameter.type = parameter.type.in(types);
  kernel.type_variables.clear();
  walk(kernel.body, [&](Op& op) {
    if (op.code == Opcode::distinct) op.code = Opcode::cast;
    if (const std::optional<bool> holds = answer(op, specialization))
      op = {.results = op.results, .location = op.location, .literal = {DType::boolean, *holds}};
  });
  answer_for_target(kernel, specialization);
  read_strides(kernel);
  bind_arguments(kernel, specialization);
  return kernel;
}

void check_absent_tensors(const Kernel& kernel, const Specialization& specialization) {
  walk(kernel.body, [&](const Op& op) {
    const auto index = static_cast<std::size_t>(op.parameter);
    if (index >= specialization.arguments.size() || specialization.arguments[index].is_present)
      return;
    refuse_absent_tensor(kernel, op);
  });
}

}  // namespace kiln::ir
