// Which tiles get a buffer, and for how long. The others are deferred: whatever uses one works out
// its elements on the spot, so a run of elementwise operations becomes a single loop.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::codegen::cpu {

/// Whether it moves elements in memory. A column is stored just as a row is.
bool is_full_transpose(const ir::Kernel& kernel, const ir::Op& op);

class Fusion {
 public:
  Fusion(const ir::Kernel& kernel, const ir::Block& body);

  /// Null for what a loop, a branch or the host gives.
  [[nodiscard]] const ir::Op* definition(ir::Value value) const { return of_[value].definition; }
  [[nodiscard]] bool is_deferred(ir::Value value) const { return of_[value].is_deferred; }
  /// Visits `value` if it is a tile, and all the tiles that a deferred one is made from.
  void for_each_part(ir::Value value, const std::function<void(ir::Value)>& visit) const;

  // Times count operations and yields in the order of the text.
  [[nodiscard]] int time_of(const ir::Op& op) const { return times_.at(&op); }
  [[nodiscard]] int end_of(const ir::Block& block) const { return times_.at(&block); }
  /// A tile from outside a loop is needed until the loop ends.
  [[nodiscard]] int last_use(ir::Value value) const { return of_[value].last_use; }

 private:
  struct Facts {
    const ir::Op* definition = nullptr;
    int uses = 0;
    const ir::Op* user = nullptr;
    const ir::Block* used_in = nullptr;
    bool is_deferred = false;
    /// The operations that working out one element takes.
    int cost = 0;
    int defined_at = 0, last_use = 0;
  };

  void survey(const ir::Block& block, const ir::Op* owner);
  void decide(const ir::Block& block);
  [[nodiscard]] bool is_formula(const ir::Op& op) const;
  [[nodiscard]] bool fuses_into_user(const ir::Op& op, const ir::Block& block) const;
  void note_use(ir::Value value, int time);

  const ir::Kernel& kernel_;
  std::vector<Facts> of_;
  std::vector<bool> is_written_;
  std::unordered_map<const void*, int> times_;
  std::vector<const ir::Op*> open_loops_;
  int clock_ = 0;
};

}  // namespace kiln::codegen::cpu
