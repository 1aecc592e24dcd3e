#include "ir/lowering/literal.hpp"

#include <fmt/format.h>

namespace kiln::ir::lowering {
namespace {

using syntax::Literal;

double as_double(const Literal& literal) {
  return std::visit([](auto value) { return static_cast<double>(value); }, literal);
}

std::optional<Literal> fold_reals(Opcode code, double a, double b) {
  switch (code) {
    case Opcode::negate: return -a;
    case Opcode::add: return a + b;
    case Opcode::subtract: return a - b;
    case Opcode::multiply: return a * b;
    case Opcode::divide: return a / b;
    default: return std::nullopt;
  }
}

std::optional<Literal> fold_integers(Opcode code, WideInt a, WideInt b, Location where) {
  WideInt result = 0;
  bool overflows = false;
  switch (code) {
    case Opcode::negate: result = -a; break;
    case Opcode::add: result = a + b; break;
    case Opcode::subtract: result = a - b; break;
    case Opcode::bit_and: result = a & b; break;
    case Opcode::bit_or: result = a | b; break;
    case Opcode::multiply: overflows = __builtin_mul_overflow(a, b, &result); break;
    case Opcode::shift_left:
      overflows = b < 0 || b > 64 || __builtin_mul_overflow(a, WideInt{1} << b, &result);
      break;
    case Opcode::divide:
      if (b == 0 || a % b != 0) {
        fail(where, fmt::format("{} / {} is not a whole number", a, b),
             fmt::format("write {}.0 / {} for the fraction", a, b));
      }
      result = a / b;
      break;
    default: return std::nullopt;
  }
  if (overflows || result < lowest(DType::i64) || result > highest(DType::u64) + 1) {
    fail(where, "the result does not fit in 64 bits");
  }
  return result;
}

}  // namespace

DType default_dtype(const Literal& literal) {
  const auto* integer = std::get_if<WideInt>(&literal);
  if (integer == nullptr) return DType::f64;
  return *integer > highest(DType::i64) ? DType::u64 : DType::i64;
}

Scalar literal_as(const Literal& literal, DType dtype, Location where) {
  const auto* integer = std::get_if<WideInt>(&literal);
  if (dtype == DType::boolean) fail(where, "expected a bool, but this is a number");
  if (integer == nullptr && !is_float(dtype)) {
    fail(where, fmt::format("expected {}, but this is not an integer", name_of(dtype)));
  }
  if (is_float(dtype)) {
    const double value = as_double(literal);
    if (is_in_range(value, dtype)) return Scalar::from_double(dtype, value);
    fail(where, fmt::format("{} is out of the range of {}", value, name_of(dtype)));
  }
  if (fits(*integer, dtype)) return Scalar::from_integer(dtype, *integer);
  fail(where, fmt::format("{} is out of the range of {}", *integer, name_of(dtype)));
}

std::optional<Literal> fold_literals(Opcode code, std::span<const Literal> operands,
                                     Location where) {
  const auto* a = std::get_if<WideInt>(&operands.front());
  const auto* b = std::get_if<WideInt>(&operands.back());
  if (a != nullptr && b != nullptr) return fold_integers(code, *a, *b, where);
  return fold_reals(code, as_double(operands.front()), as_double(operands.back()));
}

}  // namespace kiln::ir::lowering
