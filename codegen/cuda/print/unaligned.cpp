// Reads and writes of rows that start anywhere, by device/unaligned.cuh.
#include "codegen/cuda/print/printer.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

bool Printer::moves_runs(const Op& op) const {
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const ir::TileAccess access(op);
  const auto size = static_cast<int>(size_of(kernel_.parameters[op.parameter].type.dtype));
  return layout.run > 0 && grid_.can_realign(op) && layout.vector * size % 16 == 0 &&
         layout.column_slots(grid_.extent_of(op)) == layout.run * layout.vector &&
         needs_no_column_slot(access.offset()) && needs_no_column_slot(access.mask());
}

void Printer::print_run(const Op& op, std::string_view function, const std::string& values) {
  const ir::TileAccess access(op);
  const int number = op.attributes.layout;
  const Layout& layout = grid_.layouts[number];
  Element any{fmt::format("layout{}.row(r)", number), code_.fresh_name("column"), number, "r"};
  Element first{any.row, fmt::format("layout{}.first_of_run()", number), number, "r"};
  const std::string mask = code_.fresh_name("is_inside");
  out_.open("const auto {} = [&](int {})", mask, any.column);
  out_.line("return {};", both(is_inside(grid_.extent_of(op), any, op.code == Opcode::write),
                               at(access.mask(), any)));
  out_.close(";");
  const std::string offset = at(access.offset(), first);
  out_.line("{}<u{}, {}, {}>({}, {}, {}, {}, {});", function,
            8 * size_of(kernel_.parameters[op.parameter].type.dtype), layout.vector, layout.run,
            values, code_.text(access.address()), offset, first.column, mask);
}

void Printer::read_runs(const std::string& name, const Op& op) {
  const Shape shape = kernel_.shape(op.result());
  const int number = op.attributes.layout;
  for_elements(number, shape, grid_.layouts[number].column_slots(shape), [&](Element& element) {
    print_run(op, "read_run", fmt::format("&{}[{}]", name, slot(shape, element)));
  });
}

void Printer::write_runs(const Op& op) {
  const Value value = ir::TileAccess(op).value();
  const Shape shape = grid_.extent_of(op);
  const int number = op.attributes.layout;
  const int slots = grid_.layouts[number].column_slots(shape);
  const bool has_pairs = ir::is_half(kernel_.dtype(value));
  for_elements(number, shape, slots, [&](Element& /*first*/) {
    const int count = has_pairs ? slots / 2 : slots;
    out_.line("{} vector[{}];", has_pairs ? "u32" : code_.type(value), count);
    out_.open("UNROLL for (int i = 0; i < {}; ++i)", count);
    Element within = element_at(number, shape, "i");
    out_.line("vector[i] = {};",
              has_pairs ? pair_at(value, number, shape, "2 * i") : at(value, within));
    out_.close();
    print_run(op, "write_run", "vector");
  });
}

bool Printer::cuts_runs(const Op& op) const {
  if (op.code != Opcode::select || grid_.layouts[op.attributes.layout].run == 0) return false;
  const Op* mask = definitions_[op.operands[0]];
  return mask != nullptr && mask->code == Opcode::columns_below && is_inline(op.operands[0]);
}

// Most runs lie wholly before the row's end, which their last column shows.
void Printer::print_cut(const std::string& name, const Op& select) {
  const Shape shape = kernel_.shape(select.result());
  const int number = select.attributes.layout;
  const int slots = grid_.layouts[number].column_slots(shape);
  const auto fill_row = [&](bool is_kept) {
    out_.open("UNROLL for (int i = 0; i < {}; ++i)", slots);
    Element element = element_at(number, shape, "i");
    out_.line("{}[{}] = {};", name, slot(shape, element),
              is_kept ? at(select.operands[1], element) : compute(select, element));
    out_.close();
  };
  for_elements(number, shape, slots, [&](Element& /*first*/) {
    Element last = element_at(number, shape, std::to_string(slots - 1));
    out_.open("if (__all_sync(~0u, {}))", at(select.operands[0], last));
    fill_row(true);
    out_.reopen("else");
    fill_row(false);
    out_.close();
  });
}

}  // namespace kiln::codegen::cuda
