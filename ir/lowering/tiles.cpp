#include <fmt/format.h>

#include <algorithm>
#include <array>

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
  if (is_shape_query(operation.code))
    return {size_along(operation.code, operands[0], where), where};
  Type result = DType::i32;
  std::vector<Value> values;
  if (operation.code == Opcode::dot) {
    const std::span factors = std::span(operands).first(2);
    std::array types{type_of(factors[0]), type_of(factors[1])};
    const auto possible = [&] {
      return kernel_.possible_dtypes(types[0]) | kernel_.possible_dtypes(types[1]);
    };
    if (!may_mix_in_dot(possible())) types.fill(common_type(factors, "dot"));
    require_type(types[0], operation.accepts, "dot", where);
    if ((possible() & integers) == DTypeSet{}) {
      result = DType::f32;
    } else if (!integers.contains(possible())) {
      fail(where, "'dot' sums integers in i32 and floats in f32, but its factors may be either",
           fmt::format("{} may be {}", kernel_.name_of(types[0]), possible().listing()));
    }
    values = {value_of(operands[0], types[0], {}), value_of(operands[1], types[1], {}),
              value_of(operands[2], result, "what 'dot' adds to")};
  } else if (is_tile_index(operation.code)) {
    values = {integer_of(operands[0], "a tile's size")};
  } else if (operation.code == Opcode::target_has_warps ||
             operation.code == Opcode::target_has_wgmma) {
    result = DType::boolean;
  } else if (operation.code == Opcode::tunable) {
    for (const Operand& operand : operands)
      values.push_back(value_of(operand, result, "what 'tunable' takes"));
  } else if (!operands.empty()) {
    result = type_of(operands[0]);
    require_type(result, operation.accepts, operation.spelling, where);
    for (const Operand& operand : operands) {
      const bool is_size = values.size() + 2 >= operands.size();
      values.push_back(values.empty()
                           ? value_of(operand)
                           : integer_of(operand, is_size ? "a tile's size" : "an index"));
    }
  }
  return {at(where).add(operation.code, result, std::move(values)).result(), where};
}

Value Lowering::size_along(Opcode query, const Operand& tile, Location where) {
  ++size_;
  if (tile.record() == nullptr) return at(where).add(query, DType::i32, {value_of(tile)}).result();
  Value size = at(where).integer(1, DType::i32);
  for (const Field& field : *tile.record())
    size = at(where).apply(Opcode::max, {size, size_along(query, field.operand, where)});
  return size;
}

/// A record's fields first repeat to one shape.
Operand Lowering::lower_gather(const Operand& tile, const syntax::Expression& access) {
  const Location where = access.location;
  const std::vector<Value> indices = lower_indices(access, 2);
  const bool is_record = tile.record() != nullptr;
  const Value rows = is_record ? size_along(Opcode::rows_of, tile, where) : no_value;
  const Value columns = is_record ? size_along(Opcode::columns_of, tile, where) : no_value;
  const auto gather = [&](const Operand& leaf, std::string_view /*name*/) {
    const Type type = type_of(leaf);
    Value value = value_of(leaf);
    Builder builder = at(where);
    if (is_record) value = builder.add(Opcode::broadcast, type, {value, rows, columns}).result();
    value = builder.add(Opcode::gather, type, {value, indices[0], indices[1]}).result();
    if (access.is_masked)
      value = builder.apply(Opcode::select,
                            {indices[2], value, builder.cast(builder.integer(0), type)});
    return Operand{value, where, leaf.untyped};
  };
  return tile.map_leaves({}, gather).at(where);
}

std::optional<Lowering::Operands> Lowering::lower_atomic(const syntax::Expression& call) {
  constexpr std::array combiners{Opcode::add, Opcode::min, Opcode::max};
  const auto* combiner = std::ranges::find(combiners, call.name.substr(call.name.find('_') + 1),
                                           [](Opcode code) { return info(code).name; });
  if (combiner == combiners.end()) return std::nullopt;
  require_arguments(call, 2);
  const syntax::Expression& target = call.operands[0];
  if (target.kind != syntax::Expression::Kind::index) {
    fail(target.location,
         fmt::format("expected elements of a tensor, as in {}(total[row], value)", call.name));
  }
  const Type type = kernel_.parameters[tensor_named(target)].type;
  require_type(type, numbers, call.name, target.location);
  store(target, lower(call.operands[1]));
  Op& op = block_->ops.back();
  op.is_atomic = true;
  op.combiner = *combiner;
  op.results = {kernel_.new_value(type)};
  return Operands{{op.result(), call.location}};
}

}  // namespace kiln::ir::lowering
