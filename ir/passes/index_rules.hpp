// How each arithmetic operation carries the facts of the index analysis to its result.
#pragma once

#include <span>

#include "ir/passes/index_analysis.hpp"

namespace kiln::ir {

/// All of a dtype's values. A float's is empty of meaning.
Interval range_of(DType dtype);

/// The facts about a function of these operands, whatever it is: it is constant where they are.
IndexFacts facts_of_function(DType result, std::span<const IndexFacts> operands);

/// `operand` is the dtype of the last one.
IndexFacts facts_of(Opcode code, DType operand, DType result, std::span<const IndexFacts> operands);

/// The facts about a scalar that is one or the other.
IndexFacts either_of(const IndexFacts& a, const IndexFacts& b);

}  // namespace kiln::ir
