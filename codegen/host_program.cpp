#include "codegen/host_program.hpp"

#include <span>

namespace kiln::codegen {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

class Assembler {
 public:
  explicit Assembler(const ir::Kernel& kernel) : kernel_(kernel) {
    program_.registers = static_cast<std::uint32_t>(kernel.values.size());
  }

  HostProgram run() {
    assemble(kernel_.body);
    std::vector<bool> is_used(kernel_.values.size());
    for (const Op& op : kernel_.body.ops) {
      if (op.code != Opcode::scratch) for_each_use(op, [&](Value value) { is_used[value] = true; });
    }
    for (const ir::Input& input : kernel_.inputs) {
      if (is_used[input.value]) program_.inputs.push_back(input);
    }
    return std::move(program_);
  }

 private:
  std::size_t add(Instruction instruction) {
    program_.instructions.push_back(instruction);
    return program_.instructions.size() - 1;
  }

  Value constant(std::uint64_t bits) {
    add({.result = program_.registers, .literal = bits});
    return program_.registers++;
  }

  std::size_t jump_unless(Value condition) { return add({.code = Opcode::branch, .a = condition}); }
  void land(std::size_t jump) {
    program_.instructions[jump].literal = program_.instructions.size();
  }

  /// Goes through spare registers, since a loop may swap its variables.
  void copy(std::span<const Value> to, std::span<const Value> from) {
    const Value spare = program_.registers;
    for (const Value source : from)
      add({.code = Opcode::bitcast, .result = program_.registers++, .a = source});
    for (Value i = 0; i < to.size(); ++i)
      add({.code = Opcode::bitcast, .result = to[i], .a = spare + i});
  }

  void assemble(const ir::Block& block) {
    for (const Op& op : block.ops) {
      const std::vector<Value>& in = op.operands;
      switch (op.code) {
        case Opcode::constant: add({.result = op.result(), .literal = op.literal.bits}); break;
        case Opcode::branch: assemble_branch(op); break;
        case Opcode::loop: assemble_loop(op); break;
        case Opcode::require: assemble_require(op); break;
        case Opcode::scratch: break;
        default:
          add({op.code, kernel_.dtype(in.back()), kernel_.dtype(op.result()), op.result(),
               in.front(), in[in.size() / 2], in.back()});
      }
    }
  }

  void assemble_branch(const Op& op) {
    const std::size_t to_else = jump_unless(op.operands[0]);
    assemble(op.blocks[0]);
    copy(op.results, op.blocks[0].yields);
    const std::size_t to_end = jump_unless(constant(0));
    land(to_else);
    assemble(op.blocks[1]);
    copy(op.results, op.blocks[1].yields);
    land(to_end);
  }

  void assemble_loop(const Op& op) {
    const ir::Block& body = op.blocks[0];
    const Value index = body.arguments[0];
    const DType dtype = kernel_.dtype(index);
    const std::span<const Value> carried = std::span(body.arguments).subspan(1);
    const Value zero = constant(0);
    const Value one = constant(1);
    const Value goes_on = program_.registers++;
    copy({&index, 1}, std::span(op.operands).first(1));
    copy(carried, std::span(op.operands).subspan(2));
    const std::size_t start =
        add({Opcode::less, dtype, DType::boolean, goes_on, index, op.operands[1]});
    if (op.is_while)
      add({Opcode::logical_and, DType::boolean, DType::boolean, goes_on, goes_on, carried[0]});
    const std::size_t to_end = jump_unless(goes_on);
    assemble(body);
    copy(carried, body.yields);
    add({Opcode::add, dtype, dtype, index, index, one});
    add({.code = Opcode::branch, .a = zero, .literal = start});
    land(to_end);
    copy(op.results, carried);
  }

  void assemble_require(const Op& op) {
    add({.code = Opcode::require, .a = op.operands[0], .literal = program_.requirements.size()});
    program_.requirements.push_back(requirement_of(kernel_, op));
  }

  const ir::Kernel& kernel_;
  HostProgram program_;
};

}  // namespace

Requirement requirement_of(const ir::Kernel& kernel, const Op& op) {
  Requirement requirement{op.text, {op.operands.begin() + 1, op.operands.end()}};
  for (const Value value : requirement.values) requirement.dtypes.push_back(kernel.dtype(value));
  return requirement;
}

HostProgram compile_host_program(const ir::Kernel& kernel) { return Assembler(kernel).run(); }

}  // namespace kiln::codegen
