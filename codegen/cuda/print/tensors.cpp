// Reads and writes between tensors and registers.
#include <algorithm>

#include "codegen/cuda/atomics.hpp"
#include "codegen/cuda/print/printer.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// What the device's helpers call so many elements.
std::string_view group_name(int per_word) {
  if (per_word == 1) return "vector";
  return per_word == 2 ? "pairs" : "quads";
}

}  // namespace

int Printer::vector_of(const Op& access) const {
  const Layout& layout = grid_.layouts[access.attributes.layout];
  if (layout.is_transposed || (access.is_atomic && !grid_.can_add_vectors(access))) return 1;
  return std::min(access.pattern.vector, layout.vector);
}

void Printer::find_streamed(const Block& block, const std::vector<int>& uses) {
  constexpr int least_slots = 64;
  std::set<Value> reads;
  for (const Op& op : block.ops) {
    for (const Block& inner : op.blocks) find_streamed(inner, uses);
    if (op.code == Opcode::read && uses[op.result()] == 1 &&
        grid_.slots(op.result()) >= least_slots && !moves_runs(op))
      reads.insert(op.result());
    if (op.code == Opcode::write && op.attributes.layout >= 0 &&
        grid_.slots(op.operands.back()) >= least_slots && !moves_runs(op)) {
      for (const Value leaf : leaves_of(op.operands.back())) {
        if (reads.contains(leaf) && kernel_.shape(leaf) == grid_.extent_of(op))
          streamed_[leaf] = &op;
      }
    }
    if (contains(op, [](const Op& inner) {
          return inner.code == Opcode::write || inner.code == Opcode::barrier;
        }))
      reads.clear();
  }
}

void Printer::print_read(const Op& op) {
  const std::string name = declare_result(op);
  if (streamed_.contains(op.result())) return;
  if (moves_runs(op)) return read_runs(name, op);
  const Value is_whole = ir::TileAccess(op).is_whole();
  if (is_constant(definitions_, is_whole, 0)) return read_into(name, op, true);
  const int per_word = elements_per_word(op);
  const std::string group(group_name(per_word));
  const std::string target = per_word > 1 ? code_.fresh_name(group) : name;
  if (per_word > 1) out_.line("u32 {}[{}];", target, grid_.slots(op.result()) / per_word);
  out_.open("if ({})", code_.text(is_whole));
  read_into(target, op, false);
  out_.reopen("else");
  read_into(target, op, true);
  out_.close();
  if (per_word > 1) out_.line("split_{}({}, {});", group, name, target);
}

int Printer::elements_per_word(const Op& read) const {
  if (read.pattern.equal_columns != 1 || streamed_.contains(read.result()) ||
      is_constant(definitions_, ir::TileAccess(read).is_whole(), 0))
    return 1;
  const DType dtype = kernel_.dtype(read.result());
  if (size_of(dtype) == 2 && vector_of(read) > 1) return 2;
  return ir::is_quarter(dtype) && vector_of(read) >= 4 ? 4 : 1;
}

// No index wraps in a whole tile or a box, so neighbours in memory lie at constant distances from a
// thread's first.
std::string Printer::offset_to_read(const Op& op, bool is_masked, Element& element) {
  const Value offset = ir::TileAccess(op).offset();
  const int number = element.layout;
  const Shape shape = kernel_.shape(op.result());
  if (grid_.layouts[number].is_transposed || !is_inline(offset)) return at(offset, element);
  if (op.pattern.has_adjacent_columns && (!is_masked || op.pattern.row_axis >= 0)) {
    Element first = element_at(number, shape, "0");
    return fmt::format("{} + layout{}.past_first(c)", at(offset, first), number);
  }
  if (!op.pattern.has_adjacent_rows || is_masked) return at(offset, element);
  Element top = element_at(number, shape, "c");
  top.row = fmt::format("layout{}.row(0)", number);
  top.row_slot = "0";
  return fmt::format("{} + ({} - {})", at(offset, top), element.row, top.row);
}

void Printer::read_into(const std::string& name, const Op& op, bool is_masked) {
  const ir::TileAccess access(op);
  const int number = op.attributes.layout;
  const Layout& layout = grid_.layouts[number];
  const Shape shape = kernel_.shape(op.result());
  const int lanes = layout.is_mma() ? 4 : layout.across;
  const bool repeats_in_each_lane = !layout.is_transposed && layout.run == 0 &&
                                    (!layout.is_mma() || layout.across == 1) &&
                                    op.pattern.equal_columns % (lanes * layout.vector) == 0;
  const int repeats = repeats_in_each_lane ? op.pattern.equal_columns / lanes : 1;
  for_elements(number, shape, vector_of(op), [&](Element& element) {
    if (repeats > 1) {
      out_.line("if (c % {0} != 0) {{ {1}[{2}] = {1}[{2} - 1]; continue; }}", repeats, name,
                slot(shape, element));
    }
    const std::string offset = offset_to_read(op, is_masked, element);
    const std::string mask =
        both(is_inside(shape, element, false), is_masked ? at(access.mask(), element) : "true");
    const int per_word = elements_per_word(op);
    out_.line("read_{}<{}>(&{}[({}){}], {}, {}, {});", group_name(per_word), vector_of(op), name,
              slot(shape, element), per_word > 1 ? fmt::format(" / {}", per_word) : "",
              code_.text(access.address()), offset, mask);
  });
}

std::set<Value> Printer::leaves_of(Value value) const {
  std::set<Value> seen{value};
  std::set<Value> leaves;
  for (std::vector<Value> parts{value}; !parts.empty();) {
    const Value part = parts.back();
    parts.pop_back();
    if (!is_fused_[part]) {
      leaves.insert(part);
      continue;
    }
    for (const Value operand : definitions_[part]->operands) {
      if (seen.insert(operand).second) parts.push_back(operand);
    }
  }
  return leaves;
}

bool Printer::needs_no_column_slot(Value value) const {
  return std::ranges::all_of(leaves_of(value), [&](Value leaf) {
    return kernel_.shape(leaf).columns == 1 || grid_.storage(leaf) == Storage::rematerialized;
  });
}

void Printer::print_write(const Op& op) {
  constexpr int part = 16;
  if (moves_runs(op)) return write_runs(op);
  if (!op.results.empty()) declare_result(op);
  std::vector<const Op*> reads;
  for (const auto& [tile, write] : streamed_) {
    if (write == &op) reads.push_back(definitions_[tile]);
  }
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const int columns = layout.column_slots(layout.orient(grid_.extent_of(op)));
  const bool has_parts = !reads.empty() && columns % part == 0;
  if (has_parts)
    out_.open("UNROLL for (int part = 0; part < {}; part += {})", columns, part_columns_ = part);
  for (const Op* read : reads) read_into(code_.text(read->result()), *read, true);
  write_elements(op);
  if (has_parts) out_.close();
  part_columns_ = 0;
}

void Printer::write_elements(const Op& op) {
  const ir::TileAccess access(op);
  const int number = op.attributes.layout;
  const Layout& layout = grid_.layouts[number];
  const Shape shape = grid_.extent_of(op);
  const int vector = vector_of(op);
  const Value value = access.value();
  if (layout.is_mma() && vector > 1 && ir::is_half(kernel_.dtype(value)) &&
      layout.warp_columns(shape) % 16 == 0 && needs_no_column_slot(access.offset()) &&
      needs_no_column_slot(access.mask())) {
    return print_wide_write(op);
  }
  if (layout.is_mma() && vector > 1 && ir::is_quarter(kernel_.dtype(value)) &&
      op.pattern.vector >= 16 && shape.columns % 16 == 0 && layout.warp_columns(shape) % 64 == 0 &&
      needs_no_column_slot(access.offset()) && needs_no_column_slot(access.mask())) {
    return print_wide_write_of_quarters(op);
  }
  for_elements(number, shape, vector, [&](Element& element) {
    const std::string offset = at(access.offset(), element);
    const std::string mask = both(is_inside(shape, element, true), at(access.mask(), element));
    const std::string target =
        fmt::format("{}, {}, {}", code_.text(access.address()), offset, mask);
    if (vector == 1 && op.is_atomic) {
      const std::string update = atomic_update(kernel_, op, target, at(value, element));
      if (op.results.empty()) return out_.line("{};", update);
      return out_.line("{}[{}] = {};", code_.name(op.result()), slot(shape, element), update);
    }
    if (vector == 1)
      return out_.line("write({}, {}({}));", target, code_.type(value), at(value, element));
    if (ir::is_half(kernel_.dtype(value))) {
      out_.line("u32 vector[{}];", vector / 2);
      out_.open("UNROLL for (int i = 0; i < {}; ++i)", vector / 2);
      out_.line("vector[i] = {};", pair_at(value, number, shape, "c + 2 * i"));
      out_.close();
    } else {
      declare_vector(value, number, shape, vector);
    }
    out_.line("{}<{}>({}, vector);", op.is_atomic ? "add_vector" : "store_vector",
              code_.type(value), target);
  });
}

// A store costs by the rows that it touches, so four lanes trade pairs until each has 16 bytes.
void Printer::print_wide_write(const Op& op) {
  const ir::TileAccess access(op);
  const int number = op.attributes.layout;
  const Shape shape = grid_.extent_of(op);
  const int columns = grid_.layouts[number].warp_columns(shape);
  const auto store = [&](Element element) {
    const std::string offset = at(access.offset(), element);
    const std::string mask = both(is_inside(shape, element, true), at(access.mask(), element));
    out_.line("store_vector<u16>({}, {}, {}, vector);", code_.text(access.address()), offset, mask);
  };
  for_elements(number, shape, 8, [&](Element& element) {
    if (columns % 32 != 0) {
      // The last 16 columns are too few to trade.
      out_.open("if (c == {})", columns / 32 * 8);
      out_.open("UNROLL for (int i = 0; i < 2; ++i)");
      out_.line("const u32 vector[1] = {{{}}};",
                pair_at(access.value(), number, shape, "c + 2 * i"));
      store(element_at(number, shape, "c + 2 * i"));
      out_.close();
      out_.line("continue;");
      out_.close();
    }
    out_.line("u32 vector[4];");
    out_.open("UNROLL for (int i = 0; i < 4; ++i)");
    out_.line("vector[i] = {};", pair_at(access.value(), number, shape, "c + 2 * i"));
    out_.close();
    out_.line("transpose_across_lanes(vector, thread);");
    store({element.row,
           fmt::format("(layout{}.first_column({}) + c * 4 + thread % 4 * 8)", number, columns),
           number, "r"});
  });
}

// Likewise, but a word holds two pairs that lie 8 columns apart, so the traded words are regrouped.
void Printer::print_wide_write_of_quarters(const Op& op) {
  const ir::TileAccess access(op);
  const int number = op.attributes.layout;
  const Shape shape = grid_.extent_of(op);
  const int columns = grid_.layouts[number].warp_columns(shape);
  for_elements(number, shape, 16, [&](const Element& own) {
    declare_vector(access.value(), number, shape, 16);
    out_.line("auto words = pack(vector);");
    out_.line("transpose_across_lanes(words.lane, thread);");
    out_.line("join_halves(words.lane);");
    Element first{
        own.row,
        fmt::format("(layout{}.first_column({}) + c * 4 + thread % 4 * 16)", number, columns),
        number, "r"};
    const std::string offset = at(access.offset(), first);
    const std::string mask = both(is_inside(shape, first, true), at(access.mask(), first));
    out_.line("store_vector<u8>({}, {}, {}, words.lane);", code_.text(access.address()), offset,
              mask);
  });
}

}  // namespace kiln::codegen::cuda
