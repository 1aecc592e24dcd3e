#include "codegen/cpu/atomics.hpp"

#include "codegen/cpu/arithmetic.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Opcode;

Operand joined(Function& f, Opcode combiner, const Operand& a, const Operand& b) {
  const DType dtype = a.type.dtype;
  const DType wide = ir::is_narrow_float(dtype) ? DType::f32 : dtype;
  const auto cast = [&](const Operand& x, DType to) {
    return arithmetic(f, Opcode::cast, {x}, to);
  };
  return cast(arithmetic(f, combiner, {cast(a, wide), cast(b, wide)}, wide), dtype);
}

/// Empty if `atomicrmw` has nothing that means the same. Its fmin and fmax would drop a NaN.
std::string instruction_for(Opcode combiner, DType dtype) {
  if (ir::is_float(dtype))
    return combiner == Opcode::add && !ir::is_narrow_float(dtype) ? "fadd" : "";
  const bool is_unsigned = combiner != Opcode::add && !ir::is_signed(dtype);
  return fmt::format("{}{}", is_unsigned ? "u" : "", info(combiner).name);
}

/// Writes nothing if the element would stay as it is, as it mostly does under min and max.
Operand compare_and_swap(Function& f, Opcode combiner, const Operand& value,
                         const std::string& pointer) {
  const Type bits = value.type.as_bits();
  const Variable seen = f.variable(bits);
  f.set(seen, f.value(bits, "load atomic {}, ptr {} monotonic, align {}", bits.text(), pointer,
                      size_of(bits.dtype)));
  const auto old_value = [&] { return f.convert("bitcast", f.get(seen), value.type.dtype); };
  const auto attempt = [&] {
    const Operand old = f.get(seen);
    const Operand next = f.convert("bitcast", joined(f, combiner, old_value(), value), bits.dtype);
    f.when(f.compare("icmp ne", next, old), [&] {
      const std::string pair = f.untyped("cmpxchg ptr {}, {}, {} monotonic monotonic", pointer,
                                         old.typed(), next.typed());
      f.set(seen, f.value(bits, "extractvalue {{{}, i1}} {}, 0", bits.text(), pair));
    });
    return f.compare("icmp ne", f.get(seen), old);
  };
  f.repeat(attempt, [] {});
  return old_value();
}

}  // namespace

void update_atomically(Function& f, Opcode combiner, const Operand& value,
                       const std::string& pointer,
                       const std::function<void(const Operand&)>& take) {
  const DType dtype = value.type.dtype;
  const std::string instruction = instruction_for(combiner, dtype);
  const Operand address = f.value({DType::i64}, "ptrtoint ptr {} to i64", pointer);
  const Operand misalignment = f.binary("and", address, integer(size_of(dtype) - 1));
  f.when(
      f.compare("icmp eq", misalignment, integer(0)),
      [&] {
        const Operand old = instruction.empty()
                                ? compare_and_swap(f, combiner, value, pointer)
                                : f.value(value.type, "atomicrmw {} ptr {}, {} monotonic",
                                          instruction, pointer, value.typed());
        if (take) take(old);
      },
      [&] {
        f.call("void", "kiln_lock_element", {{"ptr", pointer}});
        const Operand old = load(f, value.type, pointer);
        store(f, joined(f, combiner, old, value), pointer);
        f.call("void", "kiln_unlock_element", {{"ptr", pointer}});
        if (take) take(old);
      });
}

}  // namespace kiln::codegen::cpu
