#include "codegen/cpu/tiles/buffers.hpp"

#include <algorithm>

#include "codegen/cpu/memory.hpp"
#include "codegen/multiples.hpp"

namespace kiln::codegen::cpu {
namespace {

constexpr int cache_line = 64;

}  // namespace

std::string Buffer::pointer(Function& f, const Operand& row, const Operand& column) const {
  const std::string base = advance(f, "%local", DType::u8, integer(offset));
  return advance(f, advance(f, base, dtype, f.binary("mul", row, integer(pitch))), dtype, column);
}

Buffer Buffers::allocate(DType dtype, ir::Shape shape, int now, int until) {
  const int pitch = shape.columns == 1 ? 1 : round_up(shape.columns, lanes_);
  const int bytes =
      round_up(round_up(shape.rows * pitch, lanes_) * static_cast<int>(size_of(dtype)), cache_line);
  auto slot = std::find_if(slots_.begin(), slots_.end(), [&](const auto& entry) {
    const Slot& old = entry.second;
    return old.bytes == bytes && std::max(old.needed_until, old.reserved_until) < now;
  });
  if (slot == slots_.end()) {
    slot = slots_.emplace(bytes_, Slot{bytes}).first;
    bytes_ += bytes;
  }
  slot->second.reserved_until = until;
  return {slot->first, dtype, shape, pitch};
}

void Buffers::reserve(const Buffer& buffer, int until) {
  int& reserved_until = slots_.at(buffer.offset).reserved_until;
  reserved_until = std::max(reserved_until, until);
}

void Buffers::assign(ir::Value value, const Buffer& buffer, int last_use) {
  of_[value] = buffer;
  slots_.at(buffer.offset).needed_until = last_use;
}

const Buffer* Buffers::find(ir::Value value) const {
  const auto found = of_.find(value);
  return found == of_.end() ? nullptr : &found->second;
}

}  // namespace kiln::codegen::cpu
