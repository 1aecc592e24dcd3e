// Tiles that any thread can work out any element of: functions of the indices, and of tensors that
// the grid does not write.
#pragma once

#include <unordered_map>
#include <vector>

#include "codegen/cuda/schedule/editing.hpp"

namespace kiln::codegen::cuda {

class Addressing {
 public:
  explicit Addressing(Grid& grid);

  /// A scalar is.
  [[nodiscard]] bool is_addressable(Value value) const;
  /// Whether it is also cheap enough to work out again at each use.
  [[nodiscard]] bool is_formula(Value value) const;
  [[nodiscard]] bool is_written(int parameter) const { return is_written_[parameter]; }

  /// Adds what makes an addressable tile anew, in no registers. `made` has the earlier copies.
  Value rematerialize(Value value, Builder& builder, Replacements& made);

 private:
  struct Tile {
    Op definition;
    /// It takes a read, or a float's division or conversion to an integer.
    bool is_dear = false;
    int depth = 0;
  };

  Grid& grid_;
  std::vector<bool> is_written_;
  std::unordered_map<Value, Tile> tiles_;
};

}  // namespace kiln::codegen::cuda
