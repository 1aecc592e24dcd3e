#include "codegen/cpu/memory.hpp"

namespace kiln::codegen::cpu {
namespace {

// A tensor may lie at any address, as those of a mapped file do. It costs x86 nothing to allow it.
constexpr const char* alignment = "1";

Operand from_stored(Function& f, const Operand& stored, Type type) {
  return type.dtype == DType::boolean ? f.compare("icmp ne", stored, integer(0, stored.type))
                                      : stored;
}

Operand to_stored(Function& f, const Operand& value) {
  return f.convert("zext", value, value.type.stored().dtype);
}

/// The type and the intrinsic's suffix for one pointer, or for one to each lane.
std::pair<std::string, std::string> pointer_type(int lanes) {
  if (lanes == 0) return {"ptr", "p0"};
  return {fmt::format("<{} x ptr>", lanes), fmt::format("v{}p0", lanes)};
}

Operand masked_read(Function& f, Type type, const std::string& pointer, const Operand& mask,
                    bool is_gather) {
  const Type stored = type.stored();
  const auto [pointers, suffix] = pointer_type(is_gather ? type.lanes : 0);
  const std::string result = f.call(
      stored.text(),
      fmt::format("llvm.masked.{}.{}.{}", is_gather ? "gather" : "load", stored.suffix(), suffix),
      {{pointers, pointer},
       {"i32", alignment},
       {mask.type.text(), mask.text},
       {stored.text(), "zeroinitializer"}});
  return from_stored(f, {stored, result}, type);
}

void masked_write(Function& f, const Operand& value, const std::string& pointer,
                  const Operand& mask, bool is_scatter) {
  const Operand stored = to_stored(f, value);
  const auto [pointers, suffix] = pointer_type(is_scatter ? value.type.lanes : 0);
  f.call("void",
         fmt::format("llvm.masked.{}.{}.{}", is_scatter ? "scatter" : "store", stored.type.suffix(),
                     suffix),
         {{stored.type.text(), stored.text},
          {pointers, pointer},
          {"i32", alignment},
          {mask.type.text(), mask.text}});
}

}  // namespace

std::string advance(Function& f, const std::string& base, DType dtype, const Operand& offset) {
  return f.untyped("getelementptr {}, ptr {}, {}", Type{dtype}.stored().text(), base,
                   offset.typed());
}

std::string pointer_to(Function& f, const Operand& address, DType dtype, const Operand& offset) {
  return advance(f, f.untyped("inttoptr {} to ptr", address.typed()), dtype, offset);
}

Operand load(Function& f, Type type, const std::string& pointer, const Mask& mask) {
  if (mask && type.lanes > 0) return masked_read(f, type, pointer, *mask, false);
  if (mask) {
    const Variable result = f.variable(type);
    f.set(result, constant({type.dtype, 0}));
    f.when(*mask, [&] { f.set(result, load(f, type, pointer)); });
    return f.get(result);
  }
  const Type stored = type.stored();
  return from_stored(
      f, f.value(stored, "load {}, ptr {}, align {}", stored.text(), pointer, alignment), type);
}

void store(Function& f, const Operand& value, const std::string& pointer, const Mask& mask) {
  if (mask && value.type.lanes > 0) return masked_write(f, value, pointer, *mask, false);
  if (mask) return f.when(*mask, [&] { store(f, value, pointer); });
  f.line("store {}, ptr {}, align {}", to_stored(f, value).typed(), pointer, alignment);
}

Operand gather(Function& f, Type type, const std::string& pointers, const Operand& mask) {
  return masked_read(f, type, pointers, mask, true);
}

void scatter(Function& f, const Operand& value, const std::string& pointers, const Operand& mask) {
  masked_write(f, value, pointers, mask, true);
}

}  // namespace kiln::codegen::cpu
