// A specialization in words, as a manifest has it after the kernel's name:
//
//   word    = NAME "=" value {"|" value} | mode {"|" mode}
//   mode    = "single" | "list" | "dense" | "strided2" | "strided4" | "strided16"
//   value   = number | "none" | tensor | NAME
//   tensor  = [dtype] ["[" (size {"," size} | NAME) "]"] {":" class}
//   class   = "aligned" | "unit-stride" | "strided" | "transposed" | "one-row" | "one-column"
//
// NAME is a parameter, a type variable or a dimension. As a value, it repeats that name's value.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/signature/signature.hpp"

namespace kiln::signature {

/// One way to write it, with a space before each word. The target's facts are left out.
std::string to_words(const ir::Kernel& kernel, const ir::Specialization& specialization);

/// One for each choice among the words' alternatives. Each is made by binding a call that fits the
/// words, so it is what that call would look for. Throws ArgumentError.
std::vector<ir::Specialization> from_words(const ir::Kernel& kernel,
                                           std::span<const std::string> words);

}  // namespace kiln::signature
