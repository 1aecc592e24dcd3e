#include "codegen/cpu/arithmetic.hpp"

#include "codegen/cpu/approximate.hpp"
#include "codegen/cpu/quarters.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Opcode;

Operand like(const Operand& model, ir::WideInt value) { return integer(value, model.type); }

std::string half_type(int lanes) { return lanes == 0 ? "half" : fmt::format("<{} x half>", lanes); }

Operand widen_half(Function& f, const Operand& x) {
  const Type wide = x.type.with(DType::f32);
  if (x.type.dtype == DType::bf16) {
    const Operand bits = f.convert("zext", x, DType::u32);
    return f.convert("bitcast", f.binary("shl", bits, like(bits, 16)), DType::f32);
  }
  const std::string half = half_type(x.type.lanes);
  return f.value(wide, "fpext {} {} to {}", half, f.untyped("bitcast {} to {}", x.typed(), half),
                 wide.text());
}

Operand nearest_half(Function& f, const Operand& x, DType to) {
  const Type narrow = x.type.with(to);
  if (to == DType::f16) {
    const std::string half = half_type(x.type.lanes);
    return f.value(narrow, "bitcast {} {} to {}", half,
                   f.untyped("fptrunc {} to {}", x.typed(), half), narrow.text());
  }
  const Operand bits = f.convert("bitcast", x, DType::u32);
  const Operand is_odd = f.binary("and", f.binary("lshr", bits, like(bits, 16)), like(bits, 1));
  const Operand rounded = f.binary("add", f.binary("add", bits, like(bits, 0x7fff)), is_odd);
  const Operand kept = f.select(f.compare("fcmp uno", x, x), like(bits, 0x7fff0000), rounded);
  return f.convert("trunc", f.binary("lshr", kept, like(bits, 16)), to);
}

// llvm.fptosi.sat means the same, but x86 does it one lane at a time.
Operand saturate(Function& f, const Operand& x, DType to) {
  const Type type = x.type.with(to);
  Operand result = f.convert(ir::is_signed(to) ? "fptosi" : "fptoui", x, to);
  result = f.select(f.compare("fcmp ole", x, like(x, ir::lowest(to))),
                    integer(ir::lowest(to), type), result);
  result = f.select(f.compare("fcmp oge", x, like(x, ir::highest(to))),
                    integer(ir::highest(to), type), result);
  return f.select(f.compare("fcmp uno", x, x), integer(0, type), result);
}

Operand cast(Function& f, const Operand& x, DType to) {
  const DType from = x.type.dtype;
  if (from == to) return x;
  if (ir::is_quarter(from)) return cast(f, widen_quarter(f, x), to);
  if (ir::is_quarter(to)) return nearest_quarter(f, x, to);
  if (ir::is_half(from)) return widen_half(f, x);
  if (ir::is_half(to)) return nearest_half(f, x, to);
  if (to == DType::boolean)
    return f.compare(ir::is_float(from) ? "fcmp une" : "icmp ne", x, like(x, 0));
  if (ir::is_float(from)) {
    return ir::is_float(to) ? f.convert(to == DType::f64 ? "fpext" : "fptrunc", x, to)
                            : saturate(f, x, to);
  }
  if (ir::is_float(to)) return f.convert(ir::is_signed(from) ? "sitofp" : "uitofp", x, to);
  if (size_of(to) < size_of(from)) return f.convert("trunc", x, to);
  return f.convert(ir::is_signed(from) ? "sext" : "zext", x, to);
}

std::string predicate(Opcode code, DType dtype) {
  const bool is_float = ir::is_float(dtype);
  if (code == Opcode::equal) return is_float ? "fcmp oeq" : "icmp eq";
  if (code == Opcode::not_equal) return is_float ? "fcmp une" : "icmp ne";
  const std::string_view spelling = info(code).spelling;
  const std::string_view of_integers = ir::is_signed(dtype) ? "icmp s" : "icmp u";
  return fmt::format("{}{}{}", is_float ? "fcmp o" : of_integers, spelling[0] == '<' ? 'l' : 'g',
                     spelling.size() == 2 ? 'e' : 't');
}

// Equal values differ at most in the sign of zero, which joining their bits settles.
Operand float_extreme(Function& f, bool is_min, const Operand& a, const Operand& b) {
  const DType bits = a.type.as_bits().dtype;
  const Operand joined =
      f.binary(is_min ? "or" : "and", f.convert("bitcast", a, bits), f.convert("bitcast", b, bits));
  Operand result = f.select(f.compare(is_min ? "fcmp olt" : "fcmp ogt", a, b), a, b);
  result =
      f.select(f.compare("fcmp oeq", a, b), f.convert("bitcast", joined, a.type.dtype), result);
  return f.select(f.compare("fcmp uno", a, a), a, result);
}

Operand on_floats(Function& f, Opcode code, const std::vector<Operand>& operands) {
  const Operand& a = operands.front();
  const Operand& b = operands.back();
  switch (code) {
    case Opcode::negate: return f.value(a.type, "fneg {}", a.typed());
    case Opcode::add: return f.binary("fadd", a, b);
    case Opcode::subtract: return f.binary("fsub", a, b);
    case Opcode::multiply: return f.binary("fmul", a, b);
    case Opcode::divide: return f.binary("fdiv", a, b);
    case Opcode::min:
    case Opcode::max: return float_extreme(f, code == Opcode::min, a, b);
    case Opcode::abs: return f.intrinsic("fabs", operands);
    case Opcode::round: return f.intrinsic("nearbyint", operands);
    default: return f.intrinsic(info(code).name, operands);
  }
}

Operand divide(Function& f, bool is_remainder, const Operand& a, const Operand& b) {
  const Operand by_zero = f.compare("icmp eq", b, like(b, 0));
  Operand traps = by_zero;
  const bool is_signed = ir::is_signed(a.type.dtype);
  if (is_signed) {
    const Operand is_lowest = f.compare("icmp eq", a, like(a, ir::lowest(a.type.dtype)));
    traps = f.binary("or", traps, f.binary("and", is_lowest, f.compare("icmp eq", b, like(b, -1))));
  }
  const std::string instruction =
      fmt::format("{}{}", is_signed ? 's' : 'u', is_remainder ? "rem" : "div");
  const Operand result = f.binary(instruction, a, f.select(traps, like(b, 1), b));
  return f.select(by_zero, is_remainder ? a : like(a, 0), result);
}

Operand shift(Function& f, Opcode code, const Operand& a, const Operand& b) {
  const Operand most = like(b, ir::bits_of(b.type.dtype) - 1);
  const Operand count = f.intrinsic("umin", {b, most});
  if (code == Opcode::shift_right && ir::is_signed(a.type.dtype)) return f.binary("ashr", a, count);
  return f.select(f.compare("icmp ugt", b, most), like(a, 0),
                  f.binary(code == Opcode::shift_left ? "shl" : "lshr", a, count));
}

Operand multiply_high(Function& f, const Operand& a, const Operand& b) {
  const int width = ir::bits_of(a.type.dtype);
  const auto of_width = [&](int bits) {
    return a.type.lanes == 0 ? fmt::format("i{}", bits)
                             : fmt::format("<{} x i{}>", a.type.lanes, bits);
  };
  const std::string wide = of_width(2 * width);
  const auto extend = [&](const Operand& x) {
    return f.untyped("{} {} to {}", ir::is_signed(x.type.dtype) ? "sext" : "zext", x.typed(), wide);
  };
  const std::string x = extend(a);
  const std::string y = extend(b);
  const std::string by = extend(like(a, width));
  const std::string high =
      f.untyped("lshr {} {}, {}", wide, f.untyped("mul {} {}, {}", wide, x, y), by);
  return f.value(a.type, "trunc {} {} to {}", wide, high, a.type.text());
}

Operand on_integers(Function& f, Opcode code, const Operand& a, const Operand& b) {
  const bool is_signed = ir::is_signed(a.type.dtype);
  const Operand no = constant({DType::boolean, 0});
  switch (code) {
    case Opcode::negate: return f.binary("sub", like(a, 0), a);
    case Opcode::logical_not:
    case Opcode::bit_not: return f.binary("xor", a, like(a, -1));
    case Opcode::logical_or:
    case Opcode::bit_or: return f.binary("or", a, b);
    case Opcode::logical_and:
    case Opcode::bit_and: return f.binary("and", a, b);
    case Opcode::bit_xor: return f.binary("xor", a, b);
    case Opcode::add: return f.binary("add", a, b);
    case Opcode::subtract: return f.binary("sub", a, b);
    case Opcode::multiply: return f.binary("mul", a, b);
    case Opcode::divide:
    case Opcode::remainder: return divide(f, code == Opcode::remainder, a, b);
    case Opcode::shift_left:
    case Opcode::shift_right: return shift(f, code, a, b);
    case Opcode::abs: return is_signed ? f.intrinsic("abs", {a, no}) : a;
    case Opcode::min: return f.intrinsic(is_signed ? "smin" : "umin", {a, b});
    case Opcode::max: return f.intrinsic(is_signed ? "smax" : "umax", {a, b});
    case Opcode::popcount: return f.intrinsic("ctpop", {a});
    case Opcode::leading_zeros: return f.intrinsic("ctlz", {a, no});
    case Opcode::multiply_high: return multiply_high(f, a, b);
    default: throw detail::InternalError(fmt::format("'{}' is not arithmetic", info(code).name));
  }
}

}  // namespace

Operand arithmetic(Function& f, Opcode code, const std::vector<Operand>& operands, DType result) {
  const Operand& a = operands.front();
  const Operand& b = operands.back();
  if (code == Opcode::cast) return cast(f, a, result);
  if (code == Opcode::bitcast) return f.convert("bitcast", a, result);
  if (code == Opcode::select) return f.select(a, operands[1], b);
  if (is_approximate(code)) return approximate(f, code, a);
  if (is_comparison(code)) return f.compare(predicate(code, a.type.dtype), a, b);
  return ir::is_float(a.type.dtype) ? on_floats(f, code, operands) : on_integers(f, code, a, b);
}

}  // namespace kiln::codegen::cpu
