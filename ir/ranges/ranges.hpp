// What a function can give over ranges of its arguments, as code that the kernel runs. The function
// is a block whose arguments and one yield are its own, and which may use values from outside it.
#pragma once

#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

struct ValueRange {
  Value low = no_value, high = no_value;
};

/// For each row, bounds on the function's result, a bool or an integer, over all choices of one
/// element from that row of each argument. The caller has defined the block's arguments in `ops`.
///
/// What depends on one argument at most is computed for each element, and then reduced. Only what
/// mixes arguments is computed on intervals, so the work is linear in the rows' lengths.
ValueRange emit_row_bounds(Kernel& kernel, const Block& function, std::vector<Op>& ops,
                           Location where);

/// A bool that the host can work out. It is false only if the function gives the same result for
/// each value of its one argument from 0 to `count` - 1.
Value emit_varies(Kernel& kernel, const Block& function, Value count, std::vector<Op>& ops,
                  Location where);

/// The operations of a function that depend on its one argument, but for casts.
struct Work {
  int operations = 0;
  /// Those of them that read a tensor.
  int gathers = 0;
};

Work work_of(const Kernel& kernel, const Block& function);

}  // namespace kiln::ir
