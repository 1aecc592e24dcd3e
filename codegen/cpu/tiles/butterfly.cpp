#include "codegen/cpu/tiles/butterfly.hpp"

#include "codegen/cpu/arithmetic.hpp"

namespace kiln::codegen::cpu {
namespace {

/// The same value, which LLVM cannot look behind. It would search each chain of shuffles for a
/// shorter one, which can take a quarter of a kernel's compile time and finds none.
Operand fenced(Function& f, const Operand& x) {
  return x.type.dtype == DType::f32 ? f.intrinsic("arithmetic.fence", {x}) : x;
}

/// Swaps the odd runs of `run` lanes in `a` with the even ones in `b`.
void exchange_runs(Function& f, Operand& a, Operand& b, int run) {
  const Type type = a.type.with(DType::i32);
  const auto pick = [&](int shift) {
    const Operand lanes = sequence(type, [&](int lane) {
      return shift + ((lane & run) == 0 ? lane : type.lanes + lane - run);
    });
    return fenced(f, f.shuffle(a, b, lanes));
  };
  const Operand even = pick(0);
  b = pick(run);
  a = even;
}

}  // namespace

void transpose_square(Function& f, std::vector<Operand>& rows) {
  const int size = static_cast<int>(rows.size());
  for (int run = size / 2; run > 0; run /= 2) {
    for (int i = 0; i < size; ++i) {
      if ((i & run) == 0) exchange_runs(f, rows[i], rows[i + run], run);
    }
  }
}

Operand join_rows(Function& f, ir::Opcode combiner, std::vector<Operand> rows) {
  for (int run = static_cast<int>(rows.size()) / 2; run > 0; run /= 2) {
    for (int i = 0; i < run; ++i) {
      exchange_runs(f, rows[i], rows[i + run], run);
      rows[i] = arithmetic(f, combiner, {rows[i], rows[i + run]}, rows[i].type.dtype);
    }
  }
  return rows[0];
}

}  // namespace kiln::codegen::cpu
