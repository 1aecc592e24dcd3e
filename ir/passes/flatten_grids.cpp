#include "ir/builder.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {

Kernel flatten_grids(Kernel kernel) {
  rewrite(kernel, kernel.body, [&](Op& op, Builder& host) {
    if (op.code != Opcode::grid) return false;
    const auto capped = [&](Value size) {
      return host.apply(Opcode::min, {size, host.integer(most_programs + 1)});
    };
    Value count = host.integer(1);
    for (Value& extent : op.operands) {
      const Value size =
          capped(host.apply(Opcode::max, {host.cast(extent, DType::i64), host.integer(0)}));
      count = capped(host.apply(Opcode::multiply, {count, size}));
      extent = host.cast(size, DType::u32);
    }
    const Value fits = host.apply(Opcode::less_equal, {count, host.integer(most_programs)});
    host.add(Opcode::require, {fits}).text = too_many_programs;

    Block& body = op.blocks[0];
    std::vector<Op> head;
    Builder builder(kernel, head, op.location);
    const Value program = kernel.new_value(DType::u32, "program");
    Value rest = program;
    for (std::size_t axis = op.operands.size(); axis-- > 0;) {
      const Value index =
          axis == 0 ? rest : builder.apply(Opcode::remainder, {rest, op.operands[axis]});
      builder.add(Opcode::cast, {index}).results = {body.arguments[axis]};
      rest = builder.apply(Opcode::divide, {rest, op.operands[axis]});
    }
    body.ops.insert(body.ops.begin(), head.begin(), head.end());
    body.arguments = {program};
    op.operands = {count};
    return false;
  });
  return kernel;
}

}  // namespace kiln::ir
