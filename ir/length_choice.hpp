// The default of a `const` parameter that the call's dimensions decide, and with it the binary.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ir/evaluate.hpp"
#include "ir/kernel.hpp"

namespace kiln::ir {

class LengthChoice {
 public:
  /// `ops` work out `result`. Throws CompileError unless they are arithmetic on dimensions that has
  /// only a few results.
  LengthChoice(const Kernel& kernel, const std::vector<Op>& ops, Value result, Location where);

  /// As Scalar::bits.
  [[nodiscard]] std::uint64_t choose(std::span<const std::int64_t> dimensions) const;
  [[nodiscard]] const std::vector<std::uint64_t>& candidates() const { return candidates_; }
  /// Those that are left if these dimensions are 0.
  [[nodiscard]] std::vector<std::uint64_t> candidates(const std::vector<bool>& is_zero) const;
  /// "n <= 8", or if it is longer, "by m, n".
  [[nodiscard]] std::string summary() const;
  /// Text that parses back to it: a function of that name, if it needs one, and the default itself.
  [[nodiscard]] std::string definition(std::string_view function) const;
  [[nodiscard]] std::string expression(std::string_view function) const;

 private:
  /// Each gives the register of its own number.
  struct Step {
    /// Null for a literal or a dimension.
    Evaluator evaluate = nullptr;
    std::array<std::size_t, 3> operands{};
    std::uint64_t bits = 0;
    int dimension = -1;
    std::size_t operand_count = 0;
    bool is_bool = false;

    friend bool operator==(const Step&, const Step&) = default;
  };
  static constexpr std::size_t most_steps = 256;
  static constexpr std::size_t most_candidates = 32;

  std::vector<Step> steps_;
  std::size_t result_ = 0;
  std::vector<std::uint64_t> candidates_;
  /// Either the first, or the names of the dimensions and what follows the function's name.
  std::string threshold_, dimensions_, function_;
};

}  // namespace kiln::ir
