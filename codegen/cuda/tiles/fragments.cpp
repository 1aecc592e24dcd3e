#include "codegen/cuda/tiles/fragments.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "codegen/cuda/expression.hpp"
#include "codegen/cuda/tiles/column_masks.hpp"
#include "ir/evaluate.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {

using ir::Op;
using ir::Opcode;
using ir::Shape;
using ir::Value;

namespace {

std::string both(const std::string& a, const std::string& b) {
  if (a == "true" || b == "true") return a == "true" ? b : a;
  return fmt::format("{} && {}", a, b);
}

}  // namespace

bool is_on_tiles(const ir::Kernel& kernel, const Op& op) {
  return info(op.code).nature == ir::Nature::tile || op.code == Opcode::write ||
         kernel.shape_of_all(op.results).is_tile();
}

void Fragments::in_own_scope(const std::function<void()>& body) {
  Statements inner = *code_;
  Statements* outer = std::exchange(code_, &inner);
  body();
  code_ = outer;
  code_->forget_file();
}

int Fragments::slots(Value value) const {
  return kernel_.shape(value).is_tile() ? layout_.slots(kernel_.shape(value)) : 0;
}

std::string Fragments::array(Value value) const {
  const std::string element = code_->text(value);
  return element.substr(0, element.rfind('['));
}

std::string Fragments::slot(Shape shape, const Place& place) const {
  if (shape.rows == 1) return shape.columns == 1 ? "0" : place.column_slot;
  if (shape.columns == 1) return place.row_slot;
  return fmt::format("{} * {} + {}", place.row_slot, layout_.column_slots(shape),
                     place.column_slot);
}

Place Fragments::place_at(const std::string& column_slot) const {
  return {"places.row(r)", fmt::format("places.column({})", column_slot), "r", column_slot};
}

std::string Fragments::is_inside(Shape shape, const Place& place, bool once) const {
  const auto test = [&](const std::string& index, int size, int period) {
    return size % period == 0 || (size == 1 && !once) ? "true"
                                                      : fmt::format("{} < {}", index, size);
  };
  return both(test(place.row, shape.rows, layout_.row_period()),
              test(place.column, shape.columns, layout_.column_period()));
}

void Fragments::for_places(Shape shape, int run, const std::function<void(Place&)>& body) {
  out_.open("FOR_PLACES({}, {}, {})", layout_.row_slots(shape), layout_.column_slots(shape), run);
  Place place = place_at("c");
  body(place);
  out_.close();
}

std::string Fragments::at(Value value, Place& place, bool is_transposed) {
  if (!kernel_.shape(value).is_tile()) return code_->text(value);
  if (plan_.residences[value] == Residence::held && !place.row_slot.empty()) {
    return fmt::format("{}[{}]", array(value), slot(kernel_.shape(value), place));
  }
  if (const auto known = place.known.find({value, is_transposed}); known != place.known.end())
    return known->second;
  const Op& op = *plan_.residences.definition(value);
  std::string text = compute(op, place, is_transposed);
  if (text.size() > longest_inlined || !kernel_.values[value].name.empty()) {
    const std::string name = code_->name_like(value);
    code_->mark(op.location);
    out_.line("const {} {} = {};", code_->type(value), name, text);
    text = name;
  }
  return place.known[{value, is_transposed}] = text;
}

std::string Fragments::compute(const Op& op, Place& place, bool is_transposed) {
  if (op.code == Opcode::row_index || op.code == Opcode::column_index) {
    if (!kernel_.shape(op.result()).is_tile()) return "0";
    return (op.code == Opcode::row_index) != is_transposed ? place.row : place.column;
  }
  if (op.code == Opcode::broadcast) return at(op.operands[0], place, is_transposed);
  if (op.code == Opcode::transpose) return at(op.operands[0], place, !is_transposed);
  std::vector<std::string> operands;
  if (op.code == Opcode::select && !is_transposed) {
    if (auto bit = test_column_mask(plan_, *this, op.operands[0], place)) operands = {*bit};
  }
  for (const Value input : inputs_of(op).subspan(operands.size()))
    operands.push_back(at(input, place, is_transposed));
  if (op.code == Opcode::read)
    return fmt::format("read<{}>({})", code_->type(op.result()), fmt::join(operands, ", "));
  return expression(op.code, kernel_.dtype(op.operands.back()), kernel_.dtype(op.result()),
                    operands);
}

std::vector<Value> Fragments::arrays_behind(Value value) const {
  if (plan_.residences[value] != Residence::fused) return {value};
  std::vector<Value> arrays;
  for (const Value operand : plan_.residences.definition(value)->operands) {
    const std::vector<Value> more = arrays_behind(operand);
    arrays.insert(arrays.end(), more.begin(), more.end());
  }
  return arrays;
}

void Fragments::fill(const std::string& target, Shape shape, Value value) {
  for_places(shape, 1, [&](Place& place) {
    out_.line("{}[{}] = {};", target, slot(shape, place), at(value, place));
  });
}

std::string Fragments::may_differ_from_one(Value factors) const {
  // A guarded rise has voted already.
  const Op* branch = plan_.residences.definition(factors);
  if (branch != nullptr && branch->code == Opcode::branch) {
    const auto index = std::ranges::find(branch->results, factors) - branch->results.begin();
    if (plan_.residences.is_constant(branch->blocks[1].yields[index],
                                     std::bit_cast<std::uint32_t>(1.0F)))
      return code_->text(branch->operands[0]);
  }
  return fmt::format("!warp_has_only({}, 1.0f)", array(factors));
}

// A running sum is often scaled row by row, by factors that are mostly 1.
void Fragments::start_sum(const std::string& target, const Op& dot) {
  const Value start = dot.operands[2];
  const Shape shape = kernel_.shape(dot.result());
  const Op* product = plan_.residences.definition(start);
  if (plan_.residences[start] != Residence::fused || product->code != Opcode::multiply ||
      plan_.residences[product->operands[1]] != Residence::held ||
      kernel_.shape(product->operands[1]).columns > 1) {
    return fill(target, shape, start);
  }
  fill(target, shape, product->operands[0]);
  out_.open("if ({})", may_differ_from_one(product->operands[1]));
  for_places(shape, 1, [&](Place& place) {
    out_.line("{}[{}] *= {};", target, slot(shape, place), at(product->operands[1], place));
  });
  out_.close();
}

std::string Fragments::pair_at(Value value, const std::string& column_slot) {
  const Op* cast = plan_.residences.definition(value);
  const bool rounds = plan_.residences[value] == Residence::fused && cast->code == Opcode::cast;
  const Value source = rounds ? cast->operands[0] : value;
  Place left = place_at(column_slot);
  Place right = place_at(column_slot + " + 1");
  const std::string low = at(source, left);
  const std::string high = at(source, right);
  return fmt::format("{}({}, {})",
                     rounds ? fmt::format("nearest_pair_{}", code_->type(value)) : "pair", low,
                     high);
}

void Fragments::fill_pairs(const std::string& target, Value value) {
  const Shape shape = kernel_.shape(value);
  for_places(shape, 2, [&](Place& place) {
    const std::string pair = pair_at(value, place.column_slot);
    out_.line("{}[({}) / 2] = {};", target, slot(shape, place), pair);
  });
}

void Fragments::hold(Value value) {
  if (plan_.residences[value] != Residence::formula) return;
  const std::string name = code_->name_like(value);
  out_.line("{} {}[{}];", code_->type(value), name, slots(value));
  fill(name, kernel_.shape(value), value);
  code_->bind(value, name + "[lane]");
}

void Fragments::copy_to_shared(Value value, int buffer, std::string_view before_second) {
  const Shape shape = kernel_.shape(value);
  out_.line("sync_threads<{}>();", layout_.threads);
  for_places(shape, 1, [&](Place& place) {
    const std::string element = at(value, place);
    out_.line("if ({}) shared_at<{}, {}>({}, {}, {}) = {};", is_inside(shape, place, true),
              code_->type(value), SharedTile(shape, kernel_.dtype(value)).rows, buffer, place.row,
              place.column, element);
  });
  if (!before_second.empty()) out_.line("{}", before_second);
  out_.line("sync_threads<{}>();", layout_.threads);
}

void Fragments::emit(const Op& op) {
  if (op.code == Opcode::write) return emit_write(op);
  const Value result = op.result();
  const Shape shape = kernel_.shape(result);
  if (shape.is_tile() && plan_.residences[result] != Residence::held) return;
  code_->mark(op.location);
  if (is_row_reduction(op.code) || is_column_reduction(op.code)) return emit_reduction(op);
  if (op.code == Opcode::any_above) return emit_any_above(op);
  if (Place nowhere; !shape.is_tile()) return code_->bind(result, compute(op, nowhere, false));
  code_->declare_undefined(result, slots(result));
  if (op.code == Opcode::read) return emit_read(op);
  if (op.code == Opcode::transpose) return emit_transpose(op);
  for_places(shape, 1, [&](Place& place) {
    const std::string element = compute(op, place, false);
    out_.line("{}[{}] = {};", array(result), slot(shape, place), element);
  });
}

int Fragments::run_of(const Op& access) const {
  const bool adds_pairs =
      plan_.is_hopper && kernel_.parameters[access.parameter].type.dtype == DType::f32;
  return access.is_atomic && !adds_pairs ? 1 : std::min(access.run, layout_.run);
}

void Fragments::emit_read(const Op& op) {
  const ir::TileAccess access(op);
  const Shape shape = kernel_.shape(op.result());
  const int alike = plan_.residences.columns_alike(op);
  const int repeats = alike % layout_.column_period() == 0 ? alike / layout_.lanes : 0;
  const auto read = [&](bool is_masked) {
    for_places(shape, run_of(op), [&](Place& place) {
      if (repeats > 1) {
        out_.line("if (c % {0} != 0) {{ {1}[{2}] = {1}[{2} - 1]; continue; }}", repeats,
                  array(op.result()), slot(shape, place));
      }
      // No index wraps in a whole tile, so its columns lie at constant distances from the first.
      const bool steps = !is_masked && op.has_adjacent_columns &&
                         plan_.residences[access.offset()] == Residence::formula;
      Place first = place_at("0");
      const std::string offset = steps ? at(access.offset(), first) + " + places.past_first(c)"
                                       : at(access.offset(), place);
      const std::string mask =
          both(is_inside(shape, place, false), is_masked ? at(access.mask(), place) : "true");
      out_.line("read_run<{}>(&{}[{}], {}, {}, {});", run_of(op), array(op.result()),
                slot(shape, place), code_->text(access.address()), offset, mask);
    });
  };
  if (plan_.residences.is_constant(access.is_whole(), 0)) return read(true);
  out_.open("if ({})", code_->text(access.is_whole()));
  read(false);
  out_.reopen("else");
  read(true);
  out_.close();
}

void Fragments::emit_write(const Op& op) {
  const ir::TileAccess access(op);
  const Shape shape = shape_of_access(kernel_, op);
  const int run = run_of(op);
  code_->mark(op.location);
  if (layout_.is_accumulator && !op.is_atomic && op.run == 8 &&
      ir::is_half(kernel_.dtype(access.value())) && shape.columns % 16 == 0 &&
      plan_.residences.is_addressable(access.offset()) &&
      plan_.residences.is_addressable(access.mask())) {
    return emit_wide_write(op);
  }
  for_places(shape, run, [&](Place& place) {
    const std::string offset = at(access.offset(), place);
    const std::string mask = both(is_inside(shape, place, true), at(access.mask(), place));
    const std::string target =
        fmt::format("{}, {}, {}", code_->text(access.address()), offset, mask);
    if (run == 1) {
      const std::string value = at(access.value(), place);
      return out_.line("{}({}, {});", op.is_atomic ? "add_atomically" : "write", target, value);
    }
    out_.line("{} run[{}];", code_->type(access.value()), run);
    out_.open("UNROLL for (int i = 0; i < {}; ++i)", run);
    Place within = place_at("c + i");
    const std::string value = at(access.value(), within);
    out_.line("run[i] = {};", value);
    out_.close();
    out_.line("{}({}, run);", op.is_atomic ? "add_pair" : "store_run", target);
  });
}

// A store costs by the rows that it touches, so four lanes trade pairs until each has 16 bytes.
void Fragments::emit_wide_write(const Op& op) {
  const ir::TileAccess access(op);
  const Shape shape = shape_of_access(kernel_, op);
  const auto store = [&](Place place) {
    const std::string offset = at(access.offset(), place);
    const std::string mask = both(is_inside(shape, place, true), at(access.mask(), place));
    out_.line("store_run({} + 2 * {}, 0, {}, run);", code_->text(access.address()), offset, mask);
  };
  for_places(shape, 8, [&](Place& place) {
    if (shape.columns % 32 != 0) {
      // The last 16 columns are too few to trade.
      out_.open("if (c == {})", shape.columns / 32 * 8);
      out_.open("UNROLL for (int i = 0; i < 2; ++i)");
      const std::string pair = pair_at(access.value(), "c + 2 * i");
      out_.line("const u32 run[1] = {{{}}};", pair);
      store(place_at("c + 2 * i"));
      out_.close();
      out_.line("continue;");
      out_.close();
    }
    out_.line("u32 run[4];");
    out_.open("UNROLL for (int i = 0; i < 4; ++i)");
    const std::string pair = pair_at(access.value(), "c + 2 * i");
    out_.line("run[i] = {};", pair);
    out_.close();
    out_.line("transpose_across_lanes(run, thread);");
    store({place.row, "(c * 4 + thread % 4 * 8)"});
  });
}

void Fragments::reduce_own(const std::string& name, Opcode reduction, Value source) {
  const Shape shape = kernel_.shape(source);
  const bool along_row = is_row_reduction(reduction);
  const Shape reduced = along_row ? Shape{shape.rows, 1} : Shape{1, shape.columns};
  const Opcode how = combiner_of(reduction);
  const DType dtype = kernel_.dtype(source);
  // One chain would make each step wait for the last.
  const int chains = along_row ? std::min(layout_.column_slots(shape), 4) : 1;
  const std::string parts = code_->fresh_name("parts");
  out_.line("{0} {1}[{2}], {3}[{2}][{4}];", code_->type(source), name, layout_.slots(reduced),
            parts, chains);
  for_places(shape, 1, [&](Place& place) {
    std::string element = at(source, place);
    if (const std::string inside = is_inside(shape, place, false); inside != "true") {
      element = fmt::format("({} ? {} : {})", inside, element, literal(identity_of(how, dtype)));
    }
    const char step = along_row ? 'c' : 'r';
    const std::vector<std::string> pair{
        fmt::format("{}[{}][{} % {}]", parts, slot(reduced, place), step, chains), element};
    out_.line("{} = {} < {} ? {} : {};", pair[0], step, chains, element,
              expression(how, dtype, dtype, pair));
  });
  out_.line("join_chains({}, {}, {});", name, parts, combiner(how, dtype));
}

void Fragments::join_threads(const std::string& name, const Op& reduction) {
  const Shape shape = kernel_.shape(reduction.operands[0]);
  const bool along_row = is_row_reduction(reduction.code);
  if ((along_row ? shape.columns : shape.rows) == 1) return;
  out_.line("join_threads<{}, {}, {}>({}, thread, {}, {});", along_row ? 1 : layout_.lanes,
            along_row ? layout_.lanes : layout_.threads, layout_.threads, name,
            plan_.buffers.at({&reduction, 0}),
            combiner(combiner_of(reduction.code), kernel_.dtype(reduction.result())));
}

void Fragments::emit_reduction(const Op& op) {
  const Value result = op.result();
  const std::string name = code_->name(result);
  reduce_own(name, op.code, op.operands[0]);
  code_->bind(result, name + (kernel_.shape(result).is_tile() ? "[lane]" : "[0]"));
  if (!plan_.late_joins.contains(result)) join_threads(name, op);
}

void Fragments::join_totals(const Op& loop) {
  for (const auto& [sum, total] : plan_.late_joins) {
    if (std::ranges::count(loop.results, total) > 0)
      join_threads(array(total), *plan_.residences.definition(sum));
  }
}

// A `row_max` of the same tile shares these maxima, and only adds its shuffles.
void Fragments::emit_any_above(const Op& op) {
  // In another layout a row may span warps, and all must meet at the barrier of its maximum.
  if (!layout_.is_accumulator) return code_->bind(op.result(), "true");
  const std::string maxima = code_->fresh_name("maxima");
  const std::string any = code_->name(op.result());
  reduce_own(maxima, Opcode::row_max, op.operands[0]);
  out_.line("bool {} = false;", any);
  for_places({kernel_.shape(op.operands[0]).rows, 1}, 1, [&](Place& place) {
    const std::string bound = at(op.operands[2], place);
    out_.line("{} |= {}[r] * {} > {};", any, maxima, code_->text(op.operands[1]), bound);
  });
  out_.line("{0} = __any_sync(~0u, {0});", any);
  code_->bind(op.result(), any);
}

void Fragments::emit_transpose(const Op& op) {
  const int buffer = plan_.buffers.at({&op, 0});
  const Shape shape = kernel_.shape(op.result());
  copy_to_shared(op.operands[0], buffer);
  for_places(shape, 1, [&](Place& place) {
    out_.line("{}[{}] = shared_at<{}, {}>({}, minimum({}, {}), minimum({}, {}));",
              array(op.result()), slot(shape, place), code_->type(op.result()),
              SharedTile(kernel_.shape(op.operands[0]), kernel_.dtype(op.result())).rows, buffer,
              place.column, shape.columns - 1, place.row, shape.rows - 1);
  });
}

}  // namespace kiln::codegen::cuda::tiles
