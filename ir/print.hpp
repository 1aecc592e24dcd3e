// IR as kernel text. Until passes add internal operations, the text parses back to the same IR.
#pragma once

#include <functional>
#include <string>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// With the source's names, for people.
std::string print(const Kernel& kernel);

/// The body alone, with what `annotate` says of each operation as a comment after it.
std::string print_body(const Kernel& kernel, const std::function<std::string(const Op&)>& annotate);

/// With numbered values, so that kernels which differ only in comments, spacing, local names or
/// the files that they were spread over give the same text.
std::string print_canonical(const Kernel& kernel);

/// "scale<T: float>(x: inout T[*n], by: f32 = 2.0)"
std::string print_signature(const Kernel& kernel);

/// "x: inout T[*n]"
std::string print_parameter(const Kernel& kernel, const Parameter& parameter);

}  // namespace kiln::ir
