// Whether a call's results depend on which element is number i. If they do not, tensors that share
// any order of axes count as dense.
#pragma once

#include <map>
#include <vector>

#include "ir/kernel.hpp"
#include "ir/specialization.hpp"

namespace kiln::signature {

/// A kernel's reductions, its uses of an index as a number, and its grids' use of [*n] tensors.
class OrderObservers {
 public:
  explicit OrderObservers(const ir::Kernel& kernel);

  /// One under an `if` on dtypes and `present` counts only in the calls that take that branch.
  [[nodiscard]] bool are_in(const ir::Specialization& specialization) const;

 private:
  struct Guard {
    ir::Value condition;
    bool holds;

    friend bool operator==(const Guard&, const Guard&) = default;
  };

  void find(const ir::Kernel& kernel, const ir::Block& block, const ir::Op* each,
            std::vector<Guard>& guards);
  [[nodiscard]] bool evaluate(ir::Value condition, const ir::Specialization& specialization) const;

  /// The definitions of the conditions that dtypes and `present` decide, and the size of each.
  struct Condition {
    ir::Op op;
    int terms;
  };

  std::map<ir::Value, Condition> conditions_;
  /// The guards around each observer.
  std::vector<std::vector<Guard>> observers_;
};

}  // namespace kiln::signature
