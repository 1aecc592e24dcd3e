#pragma once

#include "ir/source.hpp"
#include "ir/syntax/tree.hpp"

namespace kiln::ir::syntax {

/// Throws CompileError at the first fault. The result points into `file`.
File parse_file(const SourceFile& file);

}  // namespace kiln::ir::syntax
