// Numbers that have no type yet: integers are exact, and the rest are f64.
#pragma once

#include <optional>
#include <span>

#include "ir/syntax/tree.hpp"

namespace kiln::ir::lowering {

/// The type of a literal that meets no other.
DType default_dtype(const syntax::Literal& literal);

/// Throws if the literal is a fraction for an integer type, or is out of the type's range.
Scalar literal_as(const syntax::Literal& literal, DType dtype, Location where);

/// The result of an operator on literals alone, where it is a literal again.
std::optional<syntax::Literal> fold_literals(Opcode code, std::span<const syntax::Literal> operands,
                                             Location where);

}  // namespace kiln::ir::lowering
