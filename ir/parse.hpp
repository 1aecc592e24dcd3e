// From kernel text to verified IR.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "ir/kernel.hpp"
#include "ir/syntax/module.hpp"

namespace kiln::ir {

using syntax::Library;

/// Every kernel of the file. Its functions are checked too, whether or not a kernel calls them.
/// Throws CompileError at the first fault, or Error if the file cannot be read.
std::vector<Kernel> parse_path(const std::filesystem::path& path, const Library& library);

std::vector<Kernel> parse_text(SourceFile source, const Library& library);

/// What `kernel grad_NAME = derivative(NAME)` would give at the end of the kernel's file, which its
/// sources then say too.
Kernel derivative_of(const Kernel& kernel);

}  // namespace kiln::ir
