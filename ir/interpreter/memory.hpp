// One member's tensors, with every access checked.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/interpreter/interpreter.hpp"

namespace kiln::ir::interpreter {

/// For a store that nothing can race with, as that of a [*n] tensor in an `each`.
inline constexpr std::int64_t sole_writer = -1;

class Memory {
 public:
  Memory(const Kernel& kernel, const BoundMember& member);

  void allocate_scratch(const Op& declaration, std::vector<std::int64_t> shape);
  /// Whether a place of a tile is in the tensor. An axis that repeats has no end: its index is set
  /// to 0.
  [[nodiscard]] bool locate(const Op& op, std::span<WideInt> indices) const;
  std::uint64_t load(const Op& op, std::span<const WideInt> indices);
  /// `writer` tells the workers of a stage apart, so that two of them writing one place is caught.
  /// An atomic store joins the value to what is there.
  void store(const Op& op, std::span<const WideInt> indices, std::uint64_t bits,
             std::int64_t writer);
  /// Catches a race between this read by program `reader` and a write by another, in either order.
  void note_read(const Op& op, std::span<const WideInt> indices, std::int64_t reader);
  /// Forgets who read and wrote what.
  void synchronize();

 private:
  struct Storage {
    BoundArgument view;
    DType dtype = DType::boolean;
    std::vector<std::byte> scratch;
    std::vector<bool> is_written;
    /// The first to write each element, and the first to read it. Programs run one after another,
    /// so if any but the current one has read an element, the first has.
    std::unordered_map<std::int64_t, std::int64_t> writers, readers;
  };

  [[nodiscard]] std::int64_t offset_of(const Op& op, std::span<const WideInt> indices) const;

  [[noreturn]] void report_race(const Op& op, std::span<const WideInt> indices, std::int64_t writer,
                                std::int64_t reader) const;

  const Kernel* kernel_;
  std::vector<Storage> tensors_;
};

/// Throws the Error for a fault found while running.
[[noreturn]] void trap(const Op& op, std::string_view message);

}  // namespace kiln::ir::interpreter
