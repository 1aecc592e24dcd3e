#include "codegen/cpu/tiles/adjacency.hpp"

#include "ir/tile_access.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

// Only a mask's conjunction branches, and these walk it as a tree.
constexpr int deepest = 20;

class Adjacency {
 public:
  Adjacency(const TileContext& context, Value mask) : context_(context), mask_(mask) {}

  [[nodiscard]] bool counts_up(Value value, bool down, int depth) const {
    const Op* op = context_.fusion.definition(value);
    if (op == nullptr || depth > deepest || !varies(value, down)) return false;
    const auto operand_counts = [&](int i) { return counts_up(op->operands[i], down, depth + 1); };
    switch (op->code) {
      case Opcode::row_index:
      case Opcode::column_index: return true;
      case Opcode::transpose: return counts_up(op->operands[0], !down, depth + 1);
      case Opcode::add:
        if (!varies(op->operands[0], down)) return operand_counts(1);
        [[fallthrough]];
      case Opcode::subtract: return !varies(op->operands[1], down) && operand_counts(0);
      case Opcode::cast:
        return context_.kernel.dtype(value) == DType::i64 && operand_counts(0) &&
               never_wraps(op->operands[0]);
      default: return false;
    }
  }

 private:
  [[nodiscard]] bool varies(Value value, bool down) const {
    const ir::Shape shape = context_.kernel.shape(value);
    return (down ? shape.rows : shape.columns) > 1;
  }

  [[nodiscard]] const Op* made_by(Value value, Opcode code) const {
    const Op* op = context_.fusion.definition(value);
    return op != nullptr && op->code == code ? op : nullptr;
  }

  /// An i32 that has wrapped is negative, so a check of its bounds leaves those lanes out.
  [[nodiscard]] bool never_wraps(Value index) const {
    return made_by(index, Opcode::row_index) != nullptr ||
           made_by(index, Opcode::column_index) != nullptr || checks(mask_, index, 0);
  }

  [[nodiscard]] bool checks(Value mask, Value index, int depth) const {
    if (const Op* both = made_by(mask, Opcode::logical_and); both != nullptr && depth < deepest) {
      return checks(both->operands[1], index, depth + 1) ||
             checks(both->operands[0], index, depth + 1);
    }
    const Op* less = made_by(mask, Opcode::less);
    const Op* cast = less != nullptr ? made_by(less->operands[0], Opcode::cast) : nullptr;
    return cast != nullptr && cast->operands[0] == index &&
           context_.kernel.dtype(cast->result()) == DType::u32;
  }

  const TileContext& context_;
  Value mask_;
};

}  // namespace

bool are_adjacent(const TileContext& context, const Op& access, bool down) {
  const ir::TileAccess operands(access);
  return Adjacency(context, operands.mask()).counts_up(operands.offset(), down, 0);
}

}  // namespace kiln::codegen::cpu
