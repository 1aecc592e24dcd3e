#pragma once

#include <string_view>

namespace kiln::codegen {

/// One of the few host functions that an image may call, by the name that LLVM uses, or null.
/// Each has one correct result, so a kernel's bits do not depend on the C library.
void* find_import(std::string_view name);

}  // namespace kiln::codegen
