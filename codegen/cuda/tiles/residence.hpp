// Where each tile of a grid lives.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::codegen::cuda::tiles {

enum class Residence : std::uint8_t {
  /// A scalar, or a tile that nothing needs in registers.
  none,
  /// A function of the row and the column, worked out wherever it is needed.
  formula,
  /// Worked out in the loop of its one user, or once for all the dots that alone use it.
  fused,
  /// An array of registers.
  held,
  /// A read that only dots use, copied straight to shared memory.
  staged,
};

/// An operand of `dot`, seen through its transposes.
struct DotOperand {
  ir::Value tile = ir::no_value;
  bool is_transposed = false;
};

class Residences {
 public:
  Residences(const ir::Kernel& kernel, const ir::Block& stage);

  Residence operator[](ir::Value value) const { return residences_[value]; }
  /// Null for an input or a block's argument.
  [[nodiscard]] const ir::Op* definition(ir::Value value) const { return definitions_[value]; }
  /// How often registers are asked for the value.
  [[nodiscard]] int demands(ir::Value value) const { return demands_[value]; }
  /// Whether any thread can work out any of its places, perhaps by reading memory.
  [[nodiscard]] bool is_addressable(ir::Value value) const { return is_addressable_[value]; }
  [[nodiscard]] bool is_constant(ir::Value value, std::uint64_t bits) const;
  [[nodiscard]] DotOperand operand_of(const ir::Op& dot, std::size_t side) const;
  /// The length of the runs of columns that a read takes from one place, as it does with the index
  /// `column_index(C) / 16`.
  [[nodiscard]] int columns_alike(const ir::Op& read) const;
  /// Whether `op`, or anything in it, is a dot that takes this staged tile.
  [[nodiscard]] bool consumes(const ir::Op& op, ir::Value tile) const;

 private:
  [[nodiscard]] int columns_alike(std::span<const ir::Value> values, int depth) const;
  void find_formulas(const ir::Block& block);
  void find_staged(const ir::Block& stage);
  void find_demands(const ir::Block& block);
  void demand(ir::Value value, const ir::Block* fusing_into);

  const ir::Kernel& kernel_;
  std::vector<const ir::Op*> definitions_;
  std::vector<Residence> residences_;
  std::vector<bool> is_addressable_;
  std::vector<int> demands_, demands_as_factor_;
  /// The block of all the value's demands, if they could fuse it.
  std::vector<const ir::Block*> fusing_into_;
};

}  // namespace kiln::codegen::cuda::tiles
