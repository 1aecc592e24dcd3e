#include <fmt/format.h>

#include <algorithm>

#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {
namespace {

Knob knob_named(const syntax::Name& name) {
  const auto* found = std::find(knob_names.begin(), knob_names.end(), name.text);
  if (found != knob_names.end()) return static_cast<Knob>(found - knob_names.begin());
  fail(name.location, fmt::format("a schedule has no setting '{}'", name.text),
       fmt::format("it has {}", fmt::join(knob_names, ", ")));
}

}  // namespace

void Lowering::lower(const syntax::Grid& form, const syntax::Statement& statement) {
  require_own_variables(statement, "program",
                        "write it to scratch, and combine that in a second stage");
  Op op{.code = Opcode::grid, .blocks = std::vector<Block>(1), .location = statement.location};
  for (const syntax::Expression& extent : form.extents) {
    op.operands.push_back(integer_of(lower(extent), "a grid's size"));
    op.blocks[0].arguments.push_back(kernel_.new_value(DType::i32));
  }
  for (std::size_t i = 0; i < form.knobs.size(); ++i) {
    const Knob knob = knob_named(form.knobs[i]);
    const std::string role = fmt::format("'{}'", name_of(knob));
    if (std::find(op.knobs.begin(), op.knobs.end(), knob) != op.knobs.end()) {
      fail(form.knobs[i].location, role + " is set twice");
    }
    const Operand setting = lower(form.settings[i]);
    op.knobs.push_back(knob);
    op.operands.push_back(is_flag(knob) ? value_of(setting, DType::boolean, role)
                                        : integer_of(setting, role));
  }
  OpenStage stage{&op};
  stage_ = &stage;
  lower_into(op.blocks[0], form.body, form.indices);
  stage_ = nullptr;
  block_->ops.push_back(std::move(op));
}

Operand Lowering::apply_to_tiles(const OpcodeInfo& operation, const Operands& operands,
                                 Location where) {
  Type result = DType::i32;
  std::vector<Value> values;
  if (operation.code == Opcode::dot) {
    const Type type = common_type(std::span(operands).first(2), "dot");
    require_type(type, operation.accepts, "dot", where);
    result = DType::f32;
    values = {value_of(operands[0], type, {}), value_of(operands[1], type, {}),
              value_of(operands[2], result, "what 'dot' adds to")};
  } else if (operation.code == Opcode::row_index || operation.code == Opcode::column_index) {
    values = {integer_of(operands[0], "a tile's size")};
  } else if (operation.code == Opcode::tunable) {
    for (const Operand& operand : operands)
      values.push_back(value_of(operand, result, "what 'tunable' takes"));
  } else if (!operands.empty()) {
    result = type_of(operands[0]);
    require_type(result, operation.accepts, operation.spelling, where);
    for (const Operand& operand : operands) {
      values.push_back(values.empty() ? value_of(operand) : integer_of(operand, "a tile's size"));
    }
  }
  return {at(where).add(operation.code, result, std::move(values)).result(), where};
}

void Lowering::lower_atomic_add(const syntax::Expression& call) {
  const syntax::Expression& target = call.operands[0];
  if (target.kind != syntax::Expression::Kind::index) {
    fail(target.location, "expected elements of a tensor, as in atomic_add(total[row], value)");
  }
  constexpr DTypeSet addable{DType::i32, DType::u32, DType::i64,
                             DType::u64, DType::f32, DType::f64};
  require_type(kernel_.parameters[tensor_named(target)].type, addable, "atomic_add",
               target.location);
  store(target, lower(call.operands[1]));
  block_->ops.back().is_atomic = true;
}

}  // namespace kiln::ir::lowering
