#pragma once

#include <string>
#include <string_view>

namespace kiln::codegen {

/// Turns a position-independent x86-64 ELF object into the bytes of an Image, whose entries are
/// the object's global functions. Throws CompileError for what an image cannot hold: writable
/// data, absolute addresses, or a call to a function that is not an import.
std::string link(std::string_view object);

}  // namespace kiln::codegen
