// The rules of canonical form. Each function takes one operation, whose operands are canonical
// already, and is a Rewriter::Rule.
#pragma once

#include <tuple>
#include <vector>

#include "ir/passes/rewriter.hpp"
#include "ir/specialization.hpp"

namespace kiln::ir {

/// A rule looks into at most this many operations, since an expression may share its parts.
inline constexpr int most_parts = 48;

/// Orders the operands of arithmetic: larger tiles come first, and constants last.
inline auto rank_of(const Rewriter& rewriter, Value value) {
  return std::tuple(!rewriter.definitions().constant(value), rewriter.shape(value).size());
}

/// Comparisons are `<`, `<=`, `==` and `!=`, and of no `min`, `max` or `abs` of indices. Masks are
/// joined by `and` and `or`, and negated only where they have no opposite. A `select` holds for
/// what it keeps, and not for what fills in.
bool rewrite_conditions(Rewriter& rewriter, Op& op);

/// Indices and dots are never transposed, only data.
bool rewrite_transposes(Rewriter& rewriter, const Op& op);

/// A load whose rows go along its tensor's last axis is read as it lies, and then transposed.
bool load_along_rows(Rewriter& rewriter, const Op& load, const Specialization& specialization);

}  // namespace kiln::ir
