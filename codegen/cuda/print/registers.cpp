// What a thread does with its share of each tile.
#include <algorithm>
#include <utility>

#include "codegen/cuda/expression.hpp"
#include "codegen/cuda/print/printer.hpp"
#include "codegen/cuda/schedule/fusion.hpp"
#include "ir/evaluate.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

std::string both(const std::string& a, const std::string& b) {
  if (a == "true" || b == "true") return a == "true" ? b : a;
  return fmt::format("{} && {}", a, b);
}

void Printer::find_fused(const Block& block, const std::vector<int>& uses) {
  for (const Value tile : find_fused_tiles(grid_, uses, block)) is_fused_[tile] = true;
  for (const Op& op : block.ops) {
    for (const Block& inner : op.blocks) find_fused(inner, uses);
  }
}

bool Printer::is_inline(Value value) const {
  return is_fused_[value] || grid_.storage(value) == Storage::rematerialized;
}

Printer::Element Printer::element_at(int layout, Shape shape,
                                     const std::string& column_slot) const {
  const Layout& own = grid_.layouts[layout];
  const int width = own.is_mma() ? own.warp_columns(own.orient(shape)) : 0;
  Element element{fmt::format("layout{}.row(r)", layout),
                  fmt::format("layout{}.column({}{})", layout, column_slot,
                              own.is_mma() && own.across > 1 ? fmt::format(", {}", width) : ""),
                  layout,
                  "r",
                  column_slot,
                  width};
  if (own.is_transposed) std::swap(element.row, element.column);
  return element;
}

void Printer::for_elements(int layout, Shape shape, int step, const Visitor& visit) {
  const Layout& own = grid_.layouts[layout];
  const int rows = own.row_slots(own.orient(shape));
  if (part_columns_ > 0) {
    out_.open("FOR_PART({}, {}, {})", rows, part_columns_, step);
  } else {
    out_.open("FOR_SLOTS({}, {}, {})", rows, own.column_slots(own.orient(shape)), step);
  }
  Element element = element_at(layout, shape, "c");
  visit(element);
  out_.close();
}

std::string Printer::slot(Shape shape, const Element& element) const {
  const Layout& layout = grid_.layouts[element.layout];
  shape = layout.orient(shape);
  if (shape.rows == 1) return shape.columns == 1 ? "0" : element.column_slot;
  if (shape.columns == 1) return element.row_slot;
  return fmt::format("{} * {} + {}", element.row_slot, layout.column_slots(shape),
                     element.column_slot);
}

std::string Printer::is_inside(Shape shape, const Element& element, bool once) const {
  const Layout& layout = grid_.layouts[element.layout];
  const Shape padded = layout.orient(layout.padded(layout.orient(shape)));
  const auto test = [&](const std::string& index, int size, int covered) {
    return size == covered || (size == 1 && !once) ? "true" : fmt::format("{} < {}", index, size);
  };
  const std::string inside = both(test(element.row, shape.rows, padded.rows),
                                  test(element.column, shape.columns, padded.columns));
  return once && layout.threads < threads()
             ? both(inside, fmt::format("thread < {}", layout.threads))
             : inside;
}

std::string Printer::at(Value value, Element& element) {
  if (!kernel_.shape(value).is_tile()) return code_.text(value);
  if (!is_inline(value))
    return fmt::format("{}[{}]", code_.text(value), slot(kernel_.shape(value), element));
  if (const auto known = element.known.find(value); known != element.known.end())
    return known->second;
  const Op& op = *definitions_[value];
  std::string text = compute(op, element);
  if (text.size() > longest_inlined || !kernel_.values[value].name.empty()) {
    const std::string name = code_.name_like(value);
    code_.mark(op.location);
    out_.line("const {} {} = {};", code_.type(value), name, text);
    text = name;
  }
  return element.known[value] = text;
}

/// Whether it only joins limits on the columns, and what is the same along a row.
bool Printer::is_column_mask(Value mask, int depth) const {
  if (kernel_.shape(mask).columns == 1) return depth > 0;
  const Op* op = definitions_[mask];
  if (op == nullptr || !is_inline(mask) || depth > 6) return false;
  if (op->code == Opcode::columns_below) return true;
  const bool joins = op->code == Opcode::logical_and || op->code == Opcode::logical_or ||
                     op->code == Opcode::logical_not;
  return joins && std::ranges::all_of(op->operands,
                                      [&](Value part) { return is_column_mask(part, depth + 1); });
}

/// A word with a bit for each of this thread's columns of a row. One instruction turns seven of
/// those into predicates.
std::string Printer::column_bits(Value mask, Element& element) {
  if (kernel_.shape(mask).columns == 1) return fmt::format("({} ? ~0u : 0u)", at(mask, element));
  const Op& op = *definitions_[mask];
  if (op.code == Opcode::logical_not) return "~" + column_bits(op.operands[0], element);
  const bool is_limit = op.code == Opcode::columns_below;
  const std::string a =
      is_limit ? at(op.operands[0], element) : column_bits(op.operands[0], element);
  const std::string b =
      is_limit ? at(op.operands[1], element) : column_bits(op.operands[1], element);
  if (!is_limit) return fmt::format("({} {} {})", a, op.code == Opcode::logical_and ? '&' : '|', b);
  return fmt::format("layout{}.slots_below(columns_before<{}>({}, {}), {})", element.layout,
                     op.attributes.flag, a, b, element.warp_columns);
}

std::string Printer::compute(const Op& op, Element& element) {
  if (op.code == Opcode::row_index) return element.row;
  if (op.code == Opcode::column_index) return element.column;
  if (op.code == Opcode::broadcast || op.code == Opcode::convert)
    return at(op.operands[0], element);
  if (kernel_.dtype(op.result()) == DType::boolean && !element.column_slot.empty()) {
    const Layout& layout = grid_.layouts[element.layout];
    const Shape shape = kernel_.shape(op.result());
    const int slots = layout.column_slots(shape);
    // With more than a band of rows, the words would take registers from the tiles.
    if (layout.is_mma() && !layout.is_transposed && layout.row_slots(shape) <= 2 && 8 <= slots &&
        slots <= 32 && is_column_mask(op.result(), 0)) {
      return fmt::format("has_bit({}, {})", column_bits(op.result(), element), element.column_slot);
    }
  }
  if (widens_quarter(kernel_, op) && kernel_.shape(op.result()).is_tile() &&
      !is_inline(op.operands[0])) {
    const Value tile = op.operands[0];
    return widened_element(kernel_.dtype(tile), kernel_.dtype(op.result()), code_.text(tile),
                           slot(kernel_.shape(tile), element));
  }
  std::vector<std::string> operands;
  for (const Value input : inputs_of(op)) operands.push_back(at(input, element));
  if (op.code == Opcode::read)
    return fmt::format("read<{}>({})", code_.type(op.result()), fmt::join(operands, ", "));
  if (op.code == Opcode::columns_below) {
    return fmt::format("({} < columns_before<{}>({}))", element.column, op.attributes.flag,
                       fmt::join(operands, ", "));
  }
  return expression(op.code, kernel_.dtype(op.operands.back()), kernel_.dtype(op.result()),
                    operands);
}

void Printer::declare_vector(Value value, int layout, Shape shape, int count) {
  const bool rounds = kernel_.shape(value).is_tile() && is_inline(value) &&
                      rounds_to_quarter(kernel_, *definitions_[value]);
  out_.line("{} vector[{}];", code_.type(value), count);
  if (rounds) out_.line("f32 wide[{}];", count);
  out_.open("UNROLL for (int i = 0; i < {}; ++i)", count);
  Element within = element_at(layout, shape, "c + i");
  out_.line("{}[i] = {};", rounds ? "wide" : "vector",
            at(rounds ? definitions_[value]->operands[0] : value, within));
  out_.close();
  if (rounds) out_.line("nearest_{}(vector, wide);", code_.type(value));
}

std::string Printer::declare_result(const Op& op) {
  const Value result = op.result();
  const std::string name = code_.name(result);
  if (kernel_.shape(result).is_tile()) {
    declare(result);
  } else {
    out_.line("{} {}[1];", code_.type(result), name);
    code_.bind(result, name + "[0]");
  }
  return name;
}

void Printer::fill(const std::string& target, const Op& op, Value value) {
  const Shape shape = kernel_.shape(op.result());
  for_elements(op.attributes.layout, shape, 1, [&](Element& element) {
    out_.line("{}[{}] = {};", target, slot(shape, element), at(value, element));
  });
}

void Printer::print_pointwise(const Op& op) {
  const std::string name = declare_result(op);
  const Shape shape = kernel_.shape(op.result());
  if (cuts_runs(op)) return print_cut(name, op);
  const bool packs = grid_.storage(op.result()) == Storage::packed;
  if (!packs && shape.is_tile() && rounds_to_quarter(kernel_, op)) {
    const std::string wide = code_.fresh_name("wide");
    out_.line("f32 {}[{}];", wide, grid_.slots(op.result()));
    fill(wide, op, op.operands[0]);
    return out_.line("nearest_{}({}, {});", code_.type(op.result()), name, wide);
  }
  if (packs && size_of(kernel_.dtype(op.result())) == 1) {
    return for_elements(op.attributes.layout, shape, 4, [&](const Element& element) {
      declare_vector(op.operands[0], element.layout, shape, 4);
      out_.line("{}[({}) / 4] = {};", name, slot(shape, element),
                op.attributes.flag ? "pack(vector).lane[0]" : "adjacent_bytes(vector)");
    });
  }
  for_elements(op.attributes.layout, shape, packs ? 2 : 1, [&](Element& element) {
    const std::string value =
        packs ? pair_at(op.operands[0], element.layout, shape, "c") : compute(op, element);
    out_.line("{}[({}){}] = {};", name, slot(shape, element), packs ? " / 2" : "", value);
  });
}

void Printer::print_reduction(const Op& op) {
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const Value source = op.operands[0];
  const Shape shape = kernel_.shape(source);
  const Shape reduced = kernel_.shape(op.result());
  const bool along_row = is_row_reduction(op.code) != layout.is_transposed;
  const Opcode how = combiner_of(op.code);
  const DType dtype = kernel_.dtype(source);
  // One chain would make each step wait for the last.
  const int chains = along_row ? std::min(layout.column_slots(layout.orient(shape)), 4) : 1;
  const std::string parts = code_.fresh_name("parts");
  const std::string name = declare_result(op);
  out_.line("{} {}[{}][{}];", code_.type(source), parts, layout.slots(layout.orient(reduced)),
            chains);
  for_elements(op.attributes.layout, shape, 1, [&](Element& element) {
    std::string value = at(source, element);
    if (const std::string inside = is_inside(shape, element, false); inside != "true")
      value = fmt::format("({} ? {} : {})", inside, value, literal(identity_of(how, dtype)));
    const char step = along_row ? 'c' : 'r';
    const std::vector<std::string> pair{
        fmt::format("{}[{}][{} % {}]", parts, slot(reduced, element), step, chains), value};
    out_.line("{} = {} < {} ? {} : {};", pair[0], step, chains, value,
              expression(how, dtype, dtype, pair));
  });
  out_.line("combine_chains({}, {}, {});", name, parts, combiner(how, dtype));
}

void Printer::print_combine(const Op& op) {
  const Layout::Group group = grid_.layouts[op.attributes.layout].group_for(op.combiners[0]);
  const std::string how = combiner(combiner_of(op.combiners[0]), kernel_.dtype(op.result()));
  const std::string name = declare_result(op);
  fill(name, op, op.operands[0]);
  if (group.high_lane / group.low_lane == 32 && kernel_.dtype(op.result()) == DType::i32) {
    out_.line("UNROLL for (i32& part : {}) part = __reduce_{}_sync(~0u, part);", name,
              info(combiner_of(op.combiners[0])).name);
  } else {
    out_.line("combine_lanes<{}, {}>({}, {});", group.low_lane, group.high_lane, name, how);
  }
  if (op.attributes.buffer < 0) return;
  if (grid_.blocks > 1) return out_.line("cluster.combine({}, {});", name, how);
  out_.line("combine_warps<{}, {}, {}, {}, {}>({}, thread, {}, {});", group.low_lane,
            group.high_lane, group.warp_stride, group.warps, threads(), name,
            grid_.buffers[op.attributes.buffer].offset, how);
}

// A register cannot be chosen by a variable, so each one that some lane wants is sent in turn.
void Printer::print_shuffle(const Op& op) {
  const Shuffle& plan = grid_.shuffles[op.attributes.number];
  const Shape shape = kernel_.shape(op.result());
  const std::string name = declare_result(op);
  std::vector<int> slots;
  std::vector<int> crosses;
  for (const std::vector<Shuffle::Source>& sources : plan.sources) {
    for (std::size_t k = 0; k < plan.width(); ++k) {
      slots.push_back(k < sources.size() ? sources[k].slot : -1);
      crosses.push_back(k < sources.size() && sources[k].crosses_lanes ? 1 : 0);
    }
  }
  out_.open();
  out_.line("constexpr int slots[] = {{{}}};", fmt::join(slots, ","));
  out_.line("constexpr bool crosses[] = {{{}}};", fmt::join(crosses, ","));
  for_elements(op.attributes.layout, shape, 1, [&](Element& element) {
    const std::string lane = at(op.operands[1], element);
    const std::string wanted = at(op.operands[2], element);
    out_.line("const int own = {}, lane = {}, wanted = {};", slot(shape, element), lane, wanted);
    out_.line("{}[own] = 0;", name);
    out_.open("UNROLL for (int i = own * {0}; i < (own + 1) * {0}; ++i)", plan.width());
    out_.line("if (slots[i] < 0) continue;");
    out_.line("auto sent = +{}[slots[i]];", code_.text(op.operands[0]));
    out_.line("if (crosses[i]) sent = __shfl_sync(~0u, sent, lane);");
    out_.line("if (wanted == slots[i]) {}[own] = sent;", name);
    out_.close();
  });
  out_.close();
}

void Printer::print_vote(const Op& op) {
  const std::string& any = code_.name(op.result());
  const Shape shape = kernel_.shape(op.operands[0]);
  out_.line("bool {} = false;", any);
  for_elements(op.attributes.layout, shape, 1, [&](Element& element) {
    out_.line("{} |= {};", any,
              both(is_inside(shape, element, false), at(op.operands[0], element)));
  });
  out_.line("{0} = __any_sync(~0u, {0});", any);
}

}  // namespace kiln::codegen::cuda
