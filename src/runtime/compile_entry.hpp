#pragma once

#include "cache/entry.hpp"
#include "codegen/compile.hpp"
#include "ir/specialization.hpp"

namespace kiln::runtime {

/// From IR to an entry that lacks only its key. Equal arguments and compilers give equal entries.
/// The specialization must have been aimed at the target.
cache::Entry compile_entry(const ir::Kernel& kernel, const ir::Specialization& specialization,
                           const codegen::Target& target, const codegen::Toolchain& toolchain);

}  // namespace kiln::runtime
