#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <random>

#include "ir/scalar.hpp"

namespace kiln::test {

/// Gives the same rolls everywhere, which the standard's distributions do not. For the same reason,
/// no two arguments of one call may roll: C++ leaves their order open, except inside braces.
class Dice {
 public:
  explicit Dice(std::uint64_t seed, bool rolls_quarters = false)
      : engine_(seed), rolls_quarters_(rolls_quarters) {}

  std::uint64_t bits() { return engine_(); }
  int between(int lowest, int highest) {
    return lowest + static_cast<int>(bits() % (highest - lowest + 1));
  }
  bool one_in(int chances) { return bits() % chances == 0; }

  template <typename Range>
  auto pick(const Range& choices) {
    return *std::next(std::begin(choices), bits() % std::size(choices));
  }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return pick<std::initializer_list<T>>(choices);
  }
  /// An 8-bit float comes up often, or else never.
  DType dtype(ir::DTypeSet choices = ir::all_dtypes) {
    const ir::DTypeSet quarters = choices & ir::quarters;
    if (rolls_quarters_ && quarters != ir::DTypeSet{} && one_in(3)) return pick(quarters.members());
    return pick((choices & (ir::booleans | ir::integers | ir::floats)).members());
  }

 private:
  std::mt19937_64 engine_;
  bool rolls_quarters_;
};

}  // namespace kiln::test
