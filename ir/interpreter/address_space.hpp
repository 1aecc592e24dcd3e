// Memory as lowered IR sees it: addresses on the host, each checked against its tensor's bounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/interpreter/interpreter.hpp"

namespace kiln::ir::interpreter {

class AddressSpace {
 public:
  /// `parameter` is -1 for the words that pass between stages.
  void bind(int parameter, DType dtype, BoundArgument view);
  /// Binds dense memory of its own, in which every float is NaN. Returns its address.
  std::uint64_t allocate(int parameter, DType dtype, std::vector<std::int64_t> shape);
  [[nodiscard]] const BoundArgument& view_of(int parameter) const {
    return regions_[parameter + 1].view;
  }

  [[nodiscard]] std::uint64_t load(const Op& op, std::uint64_t address, DType dtype) const;
  /// An atomic operation joins the value to what is there.
  void store(const Op& op, std::uint64_t address, Scalar value) const;

 private:
  struct Region {
    BoundArgument view;
    std::uint64_t begin = 0, end = 0;
  };

  [[nodiscard]] void* checked(const Op& op, std::uint64_t address, DType dtype) const;

  std::vector<Region> regions_;
  std::vector<std::vector<std::byte>> allocations_;
};

}  // namespace kiln::ir::interpreter
