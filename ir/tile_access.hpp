// The operands of a `read` or a `write` of a tile, and of a copy that stands for one, after
// indexing has been lowered.
#pragma once

#include <span>

#include "ir/kernel.hpp"

namespace kiln::ir {

class TileAccess {
 public:
  explicit TileAccess(const Op& op) : operands_(op.operands), is_write_(op.code != Opcode::read) {}

  [[nodiscard]] Value address() const { return operands_[0]; }
  /// In elements, as i64. Like the mask, it may have a smaller shape than the access.
  [[nodiscard]] Value offset() const { return operands_[1]; }
  [[nodiscard]] Value mask() const { return operands_[2]; }
  /// A scalar bool that holds only if the whole mask does.
  [[nodiscard]] Value is_whole() const { return operands_[3]; }
  /// What a write writes. It may be smaller than the access too.
  [[nodiscard]] Value value() const { return operands_.back(); }

  // An access whose pattern has a `row_axis` is a box: its rows go along that axis and its columns
  // along the last, one element to a step, in a tensor whose layout is aligned.
  /// The part of the mask that `where` asked for, as against the tensor's own bounds.
  [[nodiscard]] Value where() const { return operands_[4]; }
  [[nodiscard]] Value where_is_whole() const { return operands_[5]; }
  /// The index of the box's first element, as an i32 for each axis. Where the rows are gathered
  /// from several boxes, each index that changes between rows is a tile, with that of each row.
  [[nodiscard]] std::span<const Value> corner() const {
    return operands_.subspan(6, operands_.size() - (is_write_ ? 7 : 6));
  }

 private:
  std::span<const Value> operands_;
  bool is_write_;
};

/// The operands that `op`'s result is worked out from. The rest of a read's only describe it again.
inline std::span<const Value> inputs_of(const Op& op) {
  return op.code == Opcode::read ? std::span(op.operands).first(3) : std::span(op.operands);
}

/// The shape of what a `read` or a `write` touches. If it is a scalar, the operands are the plain
/// ones of ir/kernel.hpp.
inline Shape shape_of_access(const Kernel& kernel, const Op& op) {
  return op.code == Opcode::read ? kernel.shape(op.result()) : kernel.shape_of_all(op.operands);
}

}  // namespace kiln::ir
