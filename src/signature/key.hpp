#pragma once

#include <string>
#include <string_view>

#include "cache/key.hpp"
#include "codegen/target.hpp"
#include "ir/kernel.hpp"
#include "ir/specialization.hpp"

namespace kiln::signature {

/// Starts the name of each parameter's field.
inline constexpr std::string_view argument_prefix = "arg.";

/// Of the sources of this build's compiler.
std::string compiler_digest();

/// The values of a parameter's field, and of the field "layout".
std::string describe_argument(const ir::Kernel& kernel, std::size_t index,
                              const ir::Specialization& specialization);
std::string describe_rank(int strided_rank);

/// Of the IR alone: comments, spacing, local names and paths do not change it.
std::string digest_of(const ir::Kernel& kernel);

/// Everything that decides the binary, as fields that a person can read.
cache::Key key_of(const ir::Kernel& kernel, const ir::Specialization& specialization,
                  const codegen::Target& target);

}  // namespace kiln::signature
