// Migrates the kernel text of format 1, which carried none of the library's modules.
//
// The folder format_1 has release 0.1's text of each module that offered a name that is not public,
// less its kernels, which an import cannot reach. Never change those files.
#pragma once

#include "src/runtime/deploy/kernel_text.hpp"

namespace kiln::runtime::deploy {

/// Throws CompileError if a file's syntax is wrong.
KernelText from_format_1(KernelText text);

}  // namespace kiln::runtime::deploy
