#include "ir/kernel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::ir {

Value Kernel::new_value(Type type, std::string value_name) {
  values.push_back({type, std::move(value_name)});
  return static_cast<Value>(values.size() - 1);
}

Value Kernel::new_input(Type type, std::string value_name, Input input) {
  input.value = new_value(type, std::move(value_name));
  inputs.push_back(input);
  return input.value;
}

DTypeSet Kernel::possible_dtypes(Type of) const {
  if (of.is_widened) return {DType::f32, DType::f64};
  return of.is_variable() ? type_variables[of.variable].allowed : DTypeSet{of.dtype};
}

std::string Kernel::name_of(Type of) const {
  if (!of.is_variable()) return std::string(kiln::name_of(of.dtype));
  const std::string& variable = type_variables[of.variable].name;
  return of.is_widened ? fmt::format("wide({})", variable) : variable;
}

std::size_t Kernel::declared_parameters() const {
  return std::count_if(parameters.begin(), parameters.end(),
                       [](const Parameter& p) { return p.kind != Parameter::Kind::scratch; });
}

bool Block::operator==(const Block& other) const = default;

bool Kernel::takes_lists() const {
  return std::any_of(parameters.begin(), parameters.end(), [](const Parameter& p) {
    return p.per_member && p.kind != Parameter::Kind::scratch;
  });
}

bool Kernel::is_tiled() const {
  const auto is_grid = [](const Op& op) { return op.code == Opcode::grid; };
  return std::any_of(body.ops.begin(), body.ops.end(),
                     [&](const Op& op) { return contains(op, is_grid); });
}

Value Kernel::new_value_like(Value model) {
  values.push_back(ValueInfo(values[model]));
  return static_cast<Value>(values.size() - 1);
}

Shape Kernel::shape_of_all(std::span<const Value> all) const {
  Shape result;
  for (const Value value : all) result = result | shape(value);
  return result;
}

std::vector<Value> captures_of(const Op& op) {
  std::unordered_set<Value> seen;
  contains(op, [&](const Op& inner) {
    seen.insert(inner.results.begin(), inner.results.end());
    for (const Block& block : inner.blocks) {
      seen.insert(block.arguments.begin(), block.arguments.end());
    }
    return false;
  });
  std::vector<Value> captures;
  for_each_use(op, [&](Value value) {
    if (seen.insert(value).second) captures.push_back(value);
  });
  return captures;
}

std::vector<int> count_uses(const Kernel& kernel, const Block& block) {
  std::vector<int> uses(kernel.values.size());
  for (const Op& op : block.ops) for_each_use(op, [&](Value value) { ++uses[value]; });
  for (const Value yielded : block.yields) ++uses[yielded];
  return uses;
}

std::span<const Value> indices_of(const Op& access) {
  const std::span<const Value> operands = access.operands;
  const std::size_t others = (access.code == Opcode::load ? 0 : 1) + (access.is_masked ? 1 : 0);
  return operands.first(operands.size() - others);
}

std::vector<const Op*> definitions_in(const Kernel& kernel, const Block& block) {
  std::vector<const Op*> definitions(kernel.values.size());
  walk(block, [&](const Op& op) {
    for (const Value result : op.results) definitions[result] = &op;
  });
  return definitions;
}

void refuse_absent_tensor(const Kernel& kernel, const Op& access) {
  const std::string& name = kernel.parameters[access.parameter].name;
  fail(access.location, "this call has no '" + name + "', but the kernel uses it",
       "guard it with 'if present(" + name + ")'");
}

void drop_result(Op& op, std::ptrdiff_t i) {
  op.results.erase(op.results.begin() + i);
  for (Block& block : op.blocks) block.yields.erase(block.yields.begin() + i);
  if (op.code != Opcode::loop) return;
  op.operands.erase(op.operands.begin() + i + 2);
  op.blocks[0].arguments.erase(op.blocks[0].arguments.begin() + i + 1);
}

bool has_effect(const Op& op) {
  return contains(op, [](const Op& inner) { return info(inner.code).nature == Nature::effect; });
}

bool has_requirement(const Op& op) {
  return contains(op, [](const Op& inner) { return inner.code == Opcode::require; });
}

bool writes_argument(const Kernel& kernel, const Op& op) {
  return contains(op, [&](const Op& inner) {
    return inner.parameter >= 0 && info(inner.code).nature == Nature::effect &&
           kernel.parameters[inner.parameter].kind != Parameter::Kind::scratch;
  });
}

bool is_pure(const Op& op) {
  return !contains(op, [](const Op& inner) {
    return !is_arithmetic(inner.code) && inner.code != Opcode::branch && inner.code != Opcode::loop;
  });
}

std::int64_t scratch_bytes(std::string_view kernel, DType dtype,
                           std::span<const std::int64_t> shape) {
  constexpr std::int64_t most = std::int64_t{1} << 46;
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > most) {
      throw ArgumentError(fmt::format("{}: these arguments ask for scratch of shape [{}]", kernel,
                                      fmt::join(shape, ", ")));
    }
  }
  return bytes;
}

std::string format_message(std::string_view format, const std::vector<Scalar>& values) {
  std::string result;
  for (const Scalar& value : values) {
    const std::size_t hole = format.find("{}");
    if (hole == std::string_view::npos) break;
    result += format.substr(0, hole);
    result += value.to_string();
    format.remove_prefix(hole + 2);
  }
  return detail::printable(result + std::string(format));
}

}  // namespace kiln::ir
