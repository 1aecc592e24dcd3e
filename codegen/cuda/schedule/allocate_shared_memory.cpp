#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

/// The positions, in the order of the text, between which a buffer holds something.
struct Lifetime {
  int first = std::numeric_limits<int>::max(), last = -1;

  [[nodiscard]] bool overlaps(const Lifetime& other) const {
    return first <= other.last && other.first <= last;
  }
};

class LifetimeFinder {
 public:
  explicit LifetimeFinder(const Grid& grid) : lifetimes(grid.buffers.size()), grid_(grid) {
    visit(grid.kernel.body);
    for (std::size_t i = 0; i < lifetimes.size(); ++i) {
      // Other warps, or TMA, may be at any point of the program.
      if (grid.buffers[i].sync != Buffer::Sync::barrier && lifetimes[i].last >= 0)
        lifetimes[i] = {0, now_};
    }
  }

  std::vector<Lifetime> lifetimes;

 private:
  void touch(int buffer) { lifetimes[buffer] = {std::min(lifetimes[buffer].first, now_), now_}; }

  void visit(const Block& block) {
    for (const Op& op : block.ops) {
      if (op.code == Opcode::acquire) continue;
      const int start = ++now_;
      if (op.attributes.buffer >= 0) touch(op.attributes.buffer);
      for (const Value operand : op.operands) {
        if (grid_.storage(operand) == Storage::shared) touch(grid_.kernel.values[operand].home);
      }
      for (const Block& inner : op.blocks) visit(inner);
      for (Lifetime& lifetime : lifetimes) {
        if (op.code == Opcode::loop && lifetime.first < start && lifetime.last > start)
          lifetime.last = now_;
      }
    }
  }

  const Grid& grid_;
  int now_ = 0;
};

/// A swizzle repeats every 1024 bytes.
int alignment_of(const Buffer& buffer) {
  return buffer.fill != Buffer::Fill::words && buffer.rows() > 1 ? 1024 : 16;
}

}  // namespace

Grid allocate_shared_memory(Grid grid) {
  const std::vector<Lifetime> lifetimes = LifetimeFinder(grid).lifetimes;
  std::vector<std::size_t> order(grid.buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{}, [&](std::size_t i) {
    return std::tuple(alignment_of(grid.buffers[i]), grid.buffers[i].bytes(), order.size() - i);
  });
  int end = 0;
  std::vector<std::size_t> placed;
  for (const std::size_t i : order) {
    Buffer& buffer = grid.buffers[i];
    if (lifetimes[i].last < 0) buffer.depth = 0;
    for (const std::size_t j : placed) {
      const Buffer& other = grid.buffers[j];
      if (lifetimes[i].overlaps(lifetimes[j]) && other.offset < buffer.offset + buffer.bytes()) {
        buffer.offset =
            std::max(buffer.offset, round_up(other.offset + other.bytes(), alignment_of(buffer)));
      }
    }
    end = std::max(end, buffer.offset + buffer.bytes());
    placed.insert(std::ranges::upper_bound(placed, buffer.offset, {},
                                           [&](std::size_t j) { return grid.buffers[j].offset; }),
                  i);
  }
  for (Buffer& buffer : grid.buffers) {
    if (buffer.sync != Buffer::Sync::ring) continue;
    buffer.barriers = round_up(end, 16);
    end = buffer.barriers + 16 * buffer.depth;
  }
  grid.shared_bytes = end;
  return grid;
}

}  // namespace kiln::codegen::cuda
