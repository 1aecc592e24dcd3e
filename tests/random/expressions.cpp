#include "tests/random/expressions.hpp"

#include <fmt/format.h>

#include "tests/random/values.hpp"

namespace kiln::test {
namespace {

using ir::Notation;
using ir::Opcode;
using ir::OpcodeInfo;

/// Leaves room below the language's limit for the parameters that statements declare.
constexpr std::size_t most_parameters = 20;

std::string cast_text(DType to, const std::string& operand) {
  return fmt::format("{}({})", name_of(to), operand);
}

}  // namespace

std::string_view helper_functions() {
  return R"(fn tidy<T: float | f8e4m3 | f8e5m2>(x: T) -> T { return select(x != x, T(77), x) }
fn word<T: bool | i8 | i16 | i32 | u8 | u16 | u32>(x: T) -> u32 { return u32(x) }
fn word<T: i64 | u64>(x: T) -> u32 { return u32(x) + u32(x >> 32) * 3 }
fn word<T: f8e4m3 | f8e5m2>(x: T) -> u32 { return u32(bitcast(u8, tidy(x))) }
fn word<T: f16 | bf16>(x: T) -> u32 { return u32(bitcast(u16, tidy(x))) }
fn word(x: f32) -> u32 { return bitcast(u32, tidy(x)) }
fn word(x: f64) -> u32 { return word(bitcast(u64, tidy(x))) }
)";
}

bool is_plain_arithmetic(const OpcodeInfo& operation) {
  return is_arithmetic(operation.code) && operation.notation != Notation::special &&
         operation.notation != Notation::internal && !belongs_to_tiles(operation.code);
}

std::string operation_text(const OpcodeInfo& operation, std::span<const std::string> operands) {
  if (operation.notation == Notation::call) {
    return fmt::format("{}({})", operation.spelling, fmt::join(operands, ", "));
  }
  if (operands.size() == 1) return fmt::format("({} {})", operation.spelling, operands[0]);
  return fmt::format("({} {} {})", operands[0], operation.spelling, operands[1]);
}

std::string bitcast_text(DType from, DType to, const std::string& operand) {
  return fmt::format("bitcast({}, {})", name_of(to),
                     ir::is_float(from) ? fmt::format("tidy({})", operand) : operand);
}

ir::DTypeSet bitcast_partners(DType dtype) {
  ir::DTypeSet partners;
  for (const DType other : ir::numbers.members()) {
    if (dtype != DType::boolean && other != dtype && size_of(other) == size_of(dtype))
      partners = partners | ir::DTypeSet{other};
  }
  return partners;
}

std::string Expressions::make(DType dtype, Reach reach, int depth) {
  if (depth == 0 || dice_.one_in(8)) return leaf(dtype, reach);
  if (dice_.one_in(4)) return cast_text(dtype, make(dice_.dtype(), reach, depth - 1));
  if (dtype != DType::boolean && dice_.one_in(16)) {
    const DType from = dice_.dtype(bitcast_partners(dtype));
    return bitcast_text(from, dtype, make(from, reach, depth - 1));
  }
  if (parameters_.count() < most_parameters && dice_.one_in(24)) return lookup(dtype, reach);
  if (may_reduce_blocks && reach >= Reach::block && ir::summable.contains(dtype) &&
      dice_.one_in(3)) {
    const Opcode code = dice_.pick({Opcode::block_sum, Opcode::block_min, Opcode::block_max});
    return operation_text(info(code), std::vector{make(dtype, Reach::element, depth - 1)});
  }
  return operation(dtype, reach, depth);
}

std::string Expressions::below(int end, Reach reach) {
  const DType dtype = dice_.dtype(ir::integers);
  return fmt::format("(u8({}) % {})", make(dtype, reach, 1), end);
}

std::string Expressions::operation(DType dtype, Reach reach, int depth) {
  std::vector<OpcodeInfo> choices;
  for (const OpcodeInfo& row : ir::opcode_table) {
    const bool gives_dtype =
        is_comparison(row.code) ? dtype == DType::boolean : row.accepts.contains(dtype);
    if (is_plain_arithmetic(row) && gives_dtype) choices.push_back(row);
  }
  const OpcodeInfo row = dice_.pick(choices);
  const DType taken = is_comparison(row.code) ? dice_.dtype(row.accepts) : dtype;
  std::vector<std::string> operands;
  if (row.code == Opcode::select) operands.push_back(make(DType::boolean, reach, depth - 1));
  while (operands.size() < row.arity) operands.push_back(make(taken, reach, depth - 1));
  return operation_text(row, operands);
}

std::string Expressions::lookup(DType dtype, Reach reach) {
  Shape shape(dice_.between(0, 2));
  for (std::int64_t& size : shape) size = dice_.between(1, 40);
  const bool per_member = reach >= Reach::member && dice_.one_in(2);
  const std::string table =
      parameters_.tensor(dtype, "", per_member, [&](std::int64_t /*n*/) { return shape; });
  std::vector<std::string> indices;
  for (const std::int64_t size : shape) {
    const DType index = dice_.dtype(ir::integers);
    indices.push_back(cast_text(index, below(static_cast<int>(size), reach)));
  }
  std::string element = fmt::format("{}[{}]", table, fmt::join(indices, ", "));
  if (shape.size() == 2 && shape[0] % 4 == 0) {
    return fmt::format("select(has_aligned_rows({0}) or is_column_major({0}), {1}, {2})", table,
                       cast_text(dtype, "1"), element);
  }
  if (shape.empty() || shape[0] % 4 != 1) return element;
  return fmt::format("select(is_expanded({}, 0), {}, {})", table, cast_text(dtype, "1"), element);
}

std::string Expressions::leaf(DType dtype, Reach reach) {
  if (dice_.one_in(8)) {
    const std::string literal = random_value(dice_, dtype).to_string();
    return dtype == DType::boolean ? literal : cast_text(dtype, literal);
  }
  std::vector<Variable> reachable;
  std::vector<Variable> fitting;
  for (const std::vector<Variable>* variables : {&locals, &globals}) {
    for (const Variable& variable : *variables) {
      if (variable.reach > reach) continue;
      reachable.push_back(variable);
      if (variable.dtype == dtype) fitting.push_back(variable);
    }
  }
  const bool has_room = parameters_.count() < most_parameters;
  if (reachable.empty() || (has_room && dice_.one_in(static_cast<int>(fitting.size()) * 2 + 1))) {
    return globals.emplace_back(new_parameter(dtype, reach)).text;
  }
  if (!fitting.empty() && !dice_.one_in(5)) return dice_.pick(fitting).text;
  return cast_text(dtype, dice_.pick(reachable).text);
}

Variable Expressions::new_parameter(DType dtype, Reach reach) {
  if (reach == Reach::element && !dice_.one_in(6)) {
    return {parameters_.stream(dtype, "") + "[i]", dtype, reach};
  }
  if (dice_.one_in(6)) return {parameters_.constant(dtype), dtype, Reach::call};
  const bool per_member = reach >= Reach::member && dice_.one_in(2);
  return {parameters_.scalar(dtype, per_member), dtype, per_member ? Reach::member : Reach::call};
}

}  // namespace kiln::test
