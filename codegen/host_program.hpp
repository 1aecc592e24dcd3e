// The scalar work that the host does for a launch, as instructions for a small register machine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::codegen {

/// Arithmetic on registers `a`, `b` and `c`, or one of:
///   constant   sets `result` to `literal`
///   branch     goes to instruction `literal` unless `a` holds
///   require    fails with requirement `literal` unless `a` holds
struct Instruction {
  ir::Opcode code = ir::Opcode::constant;
  DType operand_dtype = DType::boolean, result_dtype = DType::boolean;
  ir::Value result = 0, a = 0, b = 0, c = 0;
  std::uint64_t literal = 0;
};

struct Requirement {
  std::string format;
  std::vector<ir::Value> values;
  std::vector<DType> dtypes;
};

Requirement requirement_of(const ir::Kernel& kernel, const ir::Op& op);

struct HostProgram {
  /// A value's register is its number.
  std::uint32_t registers = 0;
  /// Those that the instructions read. Nothing else can change what they compute.
  std::vector<ir::Input> inputs;
  std::vector<Instruction> instructions;
  std::vector<Requirement> requirements;
};

/// The kernel's body must be the host's part alone.
HostProgram compile_host_program(const ir::Kernel& kernel);

}  // namespace kiln::codegen
