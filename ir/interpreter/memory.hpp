// One member's tensors, with every access checked.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/interpreter/interpreter.hpp"

namespace kiln::ir::interpreter {

class Memory {
 public:
  Memory(const Kernel& kernel, const BoundMember& member);

  void allocate_scratch(const Op& declaration, std::vector<std::int64_t> shape);
  /// Whether a place of a tile is in the tensor. An axis that repeats has no end: its index is set
  /// to 0.
  [[nodiscard]] bool locate(const Op& op, std::span<WideInt> indices) const;
  std::uint64_t load(const Op& op, std::span<const WideInt> indices);
  /// `writer` tells the workers of a stage apart, so that two of them writing one place is caught.
  void store(const Op& op, std::span<const WideInt> indices, std::uint64_t bits,
             std::int64_t writer);
  /// Forgets who wrote what.
  void synchronize();

 private:
  struct Storage {
    BoundArgument view;
    DType dtype = DType::boolean;
    std::vector<std::byte> scratch;
    std::vector<bool> is_written;
    std::unordered_map<std::int64_t, std::int64_t> writers;
  };

  [[nodiscard]] std::int64_t offset_of(const Op& op, std::span<const WideInt> indices) const;

  const Kernel* kernel_;
  std::vector<Storage> tensors_;
};

/// Throws the Error for a fault found while running.
[[noreturn]] void trap(const Op& op, std::string_view message);

}  // namespace kiln::ir::interpreter
