// Reads and writes of tensors by a warp's threads.
#include <fmt/format.h>

#include "codegen/cuda/interpreter/warp.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::interpreter {

/// The printed code works out only some of the offsets and masks, and trusts the index analysis for
/// the rest. This compares each element with its neighbour in the same lane.
void Warp::check_pattern(const Op& op, const Frame& frame, const Tile& inside, const Tile& offsets,
                         const Tile& mask) const {
  const ir::TileAccess access(op);
  const ir::AccessPattern& pattern = op.pattern;
  const bool is_whole = op.code == Opcode::read && scalar(op, access.is_whole()) != 0;
  const std::uint64_t size = size_of(kernel_.parameters[op.parameter].type.dtype);
  const std::uint64_t base = scalar(op, access.address());
  const auto require = [&](bool holds, Index i, std::string_view claim) {
    if (holds) return;
    trap(op,
         fmt::format("the access to '{}' is said to {}, but element [{}, {}] belies that",
                     kernel_.parameters[op.parameter].name, claim, frame.row(i), frame.column(i)));
  };
  for_each_index(frame.size(), [&](Index i) {
    if (inside[i] == 0) return;
    const int column = frame.column(i);
    require(!is_whole || mask[i] != 0, i, "need no mask");
    const std::uint64_t start = base + (offsets[i] - column % pattern.vector) * size;
    require(mask[i] == 0 || start % (pattern.vector * size) == 0, i, "have aligned vectors");
    if (i.column == 0) return;
    const Index left{i.row, i.column - 1, i.lane};
    const auto lies_at = [&](int distance) {
      return mask[i] == mask[left] && (mask[i] == 0 || offsets[i] == offsets[left] + distance);
    };
    const auto shares = [&](int group) { return column / group == frame.column(left) / group; };
    if (shares(pattern.vector) || (is_whole && pattern.has_adjacent_columns))
      require(lies_at(column - frame.column(left)), i, "have adjacent columns");
    if (pattern.has_column_range && mask[i] != 0) {
      const Index first{i.row, 0, i.lane};
      require(mask[first] == 0 || (mask[left] != 0 && lies_at(column - frame.column(left))), i,
              "keep one range of adjacent columns");
    }
    if (op.code == Opcode::read && shares(pattern.equal_columns))
      require(lies_at(0), i, "have equal columns");
  });
}

Tile Warp::read(const Op& op, DType dtype, Frame& frame, const Tile& inside) {
  const SharedTile offsets = at(op, op.operands[1], frame);
  const Tile mask = both(inside, *at(op, op.operands[2], frame));
  if (op.code == Opcode::copy ||
      (kernel_.shape(op.result()).is_tile() && grid_.is_in_registers(op.result()))) {
    check_pattern(op, frame, inside, *offsets, mask);
  }
  const std::uint64_t base = scalar(op, op.operands[0]);
  const bool may_race = op.parameter >= 0 && run_.is_written[op.parameter];
  const Access access = by_threads(op, Access::Kind::read);
  return Tile::of(offsets->size() | mask.size(), [&](Index i) -> std::uint64_t {
    if (mask[i] == 0) return 0;
    const std::uint64_t address = base + (*offsets)[i] * size_of(dtype);
    if (may_race) block_.note_global(program(), address, 0, access, clock_);
    return run_.memory.load(op, address, dtype);
  });
}

void Warp::write(const Op& op, DType dtype, Frame& frame, const Tile& inside, const Tile& values) {
  const SharedTile offsets = at(op, op.operands[1], frame);
  const Tile mask = both(inside, *at(op, op.operands[2], frame));
  if (grid_.extent_of(op).is_tile()) check_pattern(op, frame, inside, *offsets, mask);
  const std::uint64_t base = scalar(op, op.operands[0]);
  const Access access = by_threads(op, op.is_atomic ? Access::Kind::add : Access::Kind::write);
  Tile old(0, op.results.empty() ? Index() : frame.size());
  for_each_index(frame.size(), [&](Index i) {
    if (mask[i] == 0) return;
    const std::uint64_t address = base + (*offsets)[i] * size_of(dtype);
    if (!op.results.empty()) old[i] = run_.memory.load(op, address, dtype);
    store_global(access, address, {dtype, values[i]});
  });
  if (!op.results.empty()) define(op, std::move(old));
}

void Warp::store_global(const Access& access, std::uint64_t address, ir::Scalar value) {
  block_.note_global(program(), address, value.bits, access, clock_);
  run_.memory.store(*access.op, address, value);
}

}  // namespace kiln::codegen::cuda::interpreter
