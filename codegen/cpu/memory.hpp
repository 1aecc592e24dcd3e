// Loads and stores. An address is an i64, which need not be aligned, and offsets count elements.
#pragma once

#include <optional>

#include "codegen/cpu/function.hpp"

namespace kiln::codegen::cpu {

using Mask = std::optional<Operand>;

/// The pointer `offset` elements past `base`, which is a pointer. A vector gives a vector of them.
std::string advance(Function& f, const std::string& base, DType dtype, const Operand& offset);
std::string pointer_to(Function& f, const Operand& address, DType dtype, const Operand& offset);

/// Adjacent elements. Those that the mask leaves out are not touched, and read as 0.
Operand load(Function& f, Type type, const std::string& pointer, const Mask& mask = {});
void store(Function& f, const Operand& value, const std::string& pointer, const Mask& mask = {});

Operand gather(Function& f, Type type, const std::string& pointers, const Operand& mask);
void scatter(Function& f, const Operand& value, const std::string& pointers, const Operand& mask);

}  // namespace kiln::codegen::cpu
