#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/opcode.hpp"
#include "tests/random/parameters.hpp"

namespace kiln::test {

/// The most that a value may vary with. It keeps a random kernel within the placement rules.
enum class Reach : std::uint8_t { call, member, block, element };

struct Variable {
  std::string text;
  DType dtype;
  Reach reach;
  bool is_assignable = false;
};

/// The functions that the text from this file calls.
std::string_view helper_functions();

/// Whether it is arithmetic that is written as an operator or as a call.
bool is_plain_arithmetic(const ir::OpcodeInfo& operation);
std::string operation_text(const ir::OpcodeInfo& operation, std::span<const std::string> operands);
/// Keeps a NaN's bits, which differ between targets, out of the result.
std::string bitcast_text(DType from, DType to, const std::string& operand);
ir::DTypeSet bitcast_partners(DType dtype);

class Expressions {
 public:
  Expressions(Dice& dice, Parameters& parameters) : dice_(dice), parameters_(parameters) {}

  std::string make(DType dtype, Reach reach, int depth);
  /// A u8 below `end`.
  std::string below(int end, Reach reach);

  std::vector<Variable> locals;
  /// Parameters and scratch, which no block's end takes away.
  std::vector<Variable> globals;
  bool may_reduce_blocks = false;

 private:
  std::string leaf(DType dtype, Reach reach);
  Variable new_parameter(DType dtype, Reach reach);
  std::string operation(DType dtype, Reach reach, int depth);
  std::string lookup(DType dtype, Reach reach);

  Dice& dice_;
  Parameters& parameters_;
};

}  // namespace kiln::test
