// Where in %local each stored tile lies. Times are those of Fusion.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>

#include "codegen/cpu/function.hpp"
#include "ir/kernel.hpp"

namespace kiln::codegen::cpu {

/// Each row is padded to whole vectors, and so is a single column, whose elements are adjacent.
/// The padding holds anything.
struct Buffer {
  /// In bytes. Buffers overlap only if their offsets are equal.
  std::int64_t offset = 0;
  DType dtype = DType::boolean;
  ir::Shape shape;
  /// The elements from one row to the next.
  int pitch = 0;

  [[nodiscard]] std::string pointer(Function& f, const Operand& row, const Operand& column) const;
};

class Buffers {
 public:
  explicit Buffers(int lanes) : lanes_(lanes) {}

  /// Memory that nothing needs from `now` on, and that no later call gives out before `until`.
  Buffer allocate(DType dtype, ir::Shape shape, int now, int until);
  void reserve(const Buffer& buffer, int until);
  /// Says that `buffer` now holds `value`.
  void assign(ir::Value value, const Buffer& buffer, int last_use);

  /// Null for a scalar, and for a tile that is deferred or not made yet.
  [[nodiscard]] const Buffer* find(ir::Value value) const;
  /// The last use of what the buffer holds.
  [[nodiscard]] int needed_until(const Buffer& buffer) const {
    return slots_.at(buffer.offset).needed_until;
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  struct Slot {
    std::int64_t bytes = 0;
    int needed_until = 0, reserved_until = 0;
  };

  int lanes_;
  std::map<std::int64_t, Slot> slots_;
  std::unordered_map<ir::Value, Buffer> of_;
  std::int64_t bytes_ = 0;
};

}  // namespace kiln::codegen::cpu
