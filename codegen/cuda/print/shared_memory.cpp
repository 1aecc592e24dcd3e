// What threads move into and out of shared memory themselves.
#include <algorithm>
#include <utility>

#include "codegen/cuda/print/printer.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {
namespace {

/// The elements that a thread can move at once.
int vector_between(const Layout& layout, const Buffer& buffer, bool is_transposed) {
  const int vector = std::min(layout.vector, 16 / static_cast<int>(size_of(buffer.dtype)));
  return is_transposed == layout.is_transposed && buffer.shape.columns % vector == 0 ? vector : 1;
}

}  // namespace

std::string Printer::buffer_name(Value tile) const {
  return fmt::format("buffer{}", kernel_.values[tile].home);
}

std::string Printer::address_in(Value tile, const std::string& row, const std::string& column) {
  const Buffer& buffer = grid_.buffer_of(tile);
  return fmt::format("{}.offset + swizzled<{}, {}, {}>({}, {})", code_.text(tile), code_.type(tile),
                     buffer.rows(), buffer.swizzle_rows, row, column);
}

void Printer::print_store_shared(const Op& op) {
  const Value value = op.operands[0];
  const Value tile = op.operands[1];
  const Buffer& buffer = grid_.buffer_of(tile);
  const int number = op.attributes.layout;
  const Layout& layout = grid_.layouts[number];
  const Shape shape = kernel_.shape(value);
  if (grid_.storage(value) == Storage::packed) {
    return out_.line("store_pairs<{}, {}, {}>({}.offset, {}, layout{});",
                     grid_.features.has_stmatrix, buffer.rows(), layout.warp_columns(buffer.shape),
                     code_.text(tile), code_.text(value), number);
  }
  if (buffer.sync == Buffer::Sync::warp) {
    const std::string words = code_.fresh_name("words");
    out_.line("f32 {}[{}];", words, layout.slots(shape));
    for_elements(number, shape, 1, [&](Element& element) {
      out_.line("{}[{}] = {};", words, slot(shape, element), at(value, element));
    });
    return out_.line("store_words<{}, {}>({}.offset, {}, layout{});", buffer.rows(),
                     layout.warp_columns(shape), code_.text(tile), words, number);
  }
  const int vector = vector_between(layout, buffer, op.attributes.flag);
  for_elements(number, shape, vector, [&](Element& element) {
    declare_vector(value, number, shape, vector);
    const std::string inside = is_inside(shape, element, true);
    if (op.attributes.flag) std::swap(element.row, element.column);
    out_.line("write_vector(shared + {}, {}, vector);",
              address_in(tile, element.row, element.column), inside);
  });
  if (!buffer.pads_with_zeros) return;
  print_clear(tile, buffer.padded, [&](const Element& element) {
    return fmt::format("{} < {} && {} < {}", element.row, buffer.shape.rows, element.column,
                       buffer.shape.columns);
  });
}

void Printer::print_clear(Value tile, Shape extent,
                          const std::function<std::string(Element&)>& is_kept, bool by_rows) {
  const int step = by_rows ? 16 / static_cast<int>(size_of(kernel_.dtype(tile))) : 1;
  out_.open("_Pragma(\"unroll 1\") for (int i = thread{}; i < {}; i += {})",
            by_rows ? fmt::format(" * {}", step) : "", extent.size(), threads() * step);
  out_.line("const int row = i / {0}, column = i % {0};", extent.columns);
  Element element{"row", "column"};
  out_.line("if (!({})) *reinterpret_cast<{}*>(shared + {}) = {};", is_kept(element),
            by_rows ? "Packet<u32, 4>" : code_.type(tile), address_in(tile, "row", "column"),
            by_rows ? "{}" : "0");
  out_.close();
}

void Printer::print_load_shared(const Op& op) {
  const Value tile = op.operands[0];
  const Buffer& buffer = grid_.buffer_of(tile);
  const int number = op.attributes.layout;
  const Layout& layout = grid_.layouts[number];
  const Shape shape = kernel_.shape(op.result());
  const std::string name = declare_result(op);
  if (grid_.storage(op.result()) == Storage::packed) {
    out_.line("load_pairs<{}, {}>({}, {}.offset, layout{});", buffer.rows(), shape.columns, name,
              code_.text(tile), number);
    return out_.line("pin({});", name);
  }
  const int vector = vector_between(layout, buffer, op.attributes.flag);
  const Shape padded = layout.orient(layout.padded(layout.orient(shape)));
  // One by one, each pair of a row would keep an address in a register.
  const bool takes_blocks = ir::is_half(buffer.dtype) && layout.is_mma() && layout.across == 1 &&
                            !layout.is_transposed && !op.attributes.flag && shape == padded &&
                            shape == buffer.shape && shape.columns % 16 == 0 &&
                            buffer.fill == Buffer::Fill::tma;
  if (takes_blocks) {
    const std::string pairs = code_.fresh_name("pairs");
    out_.line("u32 {}[{}];", pairs, layout.slots(shape) / 2);
    out_.line("load_pairs<{}, {}>({}, {}.offset, layout{});", buffer.rows(), shape.columns, pairs,
              code_.text(tile), number);
    return out_.line("UNROLL for (int i = 0; i < {}; ++i) {}[i] = {}[i / 2] >> i % 2 * 16;",
                     layout.slots(shape), name, pairs);
  }
  if (shape == buffer.shape && shape.rows == 1 && shape.columns == padded.columns &&
      !layout.is_transposed) {
    const std::string first = code_.fresh_name("first");
    out_.line("const int {} = as_base({});", first,
              address_in(tile, "0", element_at(number, shape, "0").column));
    return for_elements(number, shape, vector, [&](const Element&) {
      out_.line("read_vector<{}>(&{}[c], shared + {}, layout{}.past_first(c), true);", vector, name,
                first, number);
    });
  }
  for_elements(number, shape, vector, [&](Element& element) {
    // Slots past the edge read what is at the edge.
    const auto clamped = [&](const std::string& index, int size, int covered, int step) {
      if (size == 1) return std::string("0");
      return size == covered ? index : fmt::format("minimum({}, {})", index, size - step);
    };
    std::string row =
        clamped(element.row, shape.rows, padded.rows, layout.is_transposed ? vector : 1);
    std::string column =
        clamped(element.column, shape.columns, padded.columns, layout.is_transposed ? 1 : vector);
    if (op.attributes.flag) std::swap(row, column);
    if (op.attributes.number > 1) row = fmt::format("u32({}) / {}", row, op.attributes.number);
    const std::string address = address_in(tile, row, column);
    if (ir::is_quarter(buffer.dtype) && vector % 4 == 0) {
      // NVRTC would take a vector of bytes apart, and join them again to widen them in pairs.
      out_.line("u32 quads[{}];", vector / 4);
      out_.line("read_quads<{}>(quads, shared + {}, 0, true);", vector, address);
      return out_.line(
          "UNROLL for (int i = 0; i < {}; ++i) {}[{} + i] = quads[i / 4] >> i % 4 * 8;", vector,
          name, slot(shape, element));
    }
    out_.line("read_vector<{}>(&{}[{}], shared + {}, 0, true);", vector, name, slot(shape, element),
              address);
  });
}

void Printer::print_gather(const Op& op) {
  const Value tile = op.operands[0];
  const auto [rows, columns] = kernel_.shape(tile);
  const Shape shape = kernel_.shape(op.result());
  const std::string name = declare_result(op);
  for_elements(op.attributes.layout, shape, 1, [&](Element& element) {
    std::string row = at(op.operands[1], element);
    std::string column = at(op.operands[2], element);
    if (op.attributes.flag) std::swap(row, column);
    // As unsigned, a negative index is too large as well.
    out_.line("const u64 row = {}, column = {};", row, column);
    out_.line("{}[{}] = read<{}>(shared + {}, 0, row < {} && column < {});", name,
              slot(shape, element), code_.type(tile), address_in(tile, "int(row)", "int(column)"),
              rows, columns);
  });
}

// No read moves past a cp.async, so each row would wait for a lookup of its own.
Printer::Indices Printer::look_up_boxes(const Op& copy) {
  const int boxes = kernel_.shape(copy.operands.back()).rows / copy.pattern.box_rows;
  Indices arrays = gathered_axes(copy);
  for (auto& [axis, name] : arrays) out_.line("int {}[{}];", name += "_of_box", boxes);
  out_.open("UNROLL for (int box = 0; box < {}; ++box)", boxes);
  Element first{fmt::format("(box * {})", copy.pattern.box_rows), "0"};
  for (const auto& [axis, name] : arrays)
    out_.line("{}[box] = {};", name, at(ir::TileAccess(copy).corner()[axis], first));
  out_.close();
  return arrays;
}

void Printer::print_copy(const Op& op) {
  const Value tile = op.operands.back();
  const Buffer& buffer = grid_.buffer_of(tile);
  out_.open();
  if (buffer.fill == Buffer::Fill::tma) {
    print_tma_copy(op);
    return out_.close();
  }
  // Addresses that were kept for a later iteration would take registers from the tiles.
  // A lone warp makes many copies, each of which would test its row in a branch of its own.
  if (role_ == consumers)
    out_.line("const int thread = opaque(threadIdx.x){};", threads() == 32 ? " % 32" : "");
  const Shape extent = buffer.pads_with_zeros ? buffer.padded : buffer.shape;
  const int vector = std::max(buffer.vector_bytes / static_cast<int>(size_of(buffer.dtype)), 1);
  const int across = ceil_div(extent.columns, vector);
  const std::string_view unroll =
      role_ == consumers && vector > 1 ? "UNROLL" : "_Pragma(\"unroll 4\")";
  const bool goes_by_panels = buffer.vector_bytes == 16 && across >= 8 && extent.rows > 1;
  const int box_vectors = op.pattern.box_rows * (goes_by_panels ? 8 : across);
  const bool has_boxes =
      op.pattern.row_axis >= 0 && extent == buffer.shape && box_vectors % threads() == 0;
  const Indices arrays = has_boxes ? look_up_boxes(op) : Indices();
  if (goes_by_panels) {
    // Eight threads take one row of a panel.
    out_.open("{} for (int r = 0; r < {}; r += {}) UNROLL for (int c = 0; c < {}; c += 8)", unroll,
              extent.rows, threads() / 8, across);
    out_.line("const int row = r + thread / 8, column = (c + thread % 8) * {};", vector);
  } else {
    out_.open("{} for (int i = 0; i < {}; i += {})", unroll, extent.rows * across, threads());
    out_.line("const int row = (i + thread) / {0}, column = (i + thread) % {0} * {1};", across,
              vector);
  }
  out_.line("if (row >= {} || column >= {}) continue;", extent.rows, extent.columns);
  const ir::TileAccess access(op);
  Element element{
      op.pattern.equal_rows > 1 ? fmt::format("(row * {})", op.pattern.equal_rows) : "row",
      "column"};
  for (const auto& [axis, name] : arrays) {
    const std::string first = goes_by_panels ? fmt::format("{}[r / {}]", name, op.pattern.box_rows)
                                             : fmt::format("{}[i / {}]", name, box_vectors);
    element.known[access.corner()[axis]] =
        axis == op.pattern.row_axis ? fmt::format("add({}, row % {})", first, op.pattern.box_rows)
                                    : first;
  }
  const std::string offset = at(access.offset(), element);
  std::string mask = at(access.mask(), element);
  if (extent != buffer.shape)
    mask =
        both(fmt::format("row < {} && column < {}", buffer.shape.rows, buffer.shape.columns), mask);
  out_.line("copy_{}<{}, {}>({}, {}, {}, {});",
            buffer.fill == Buffer::Fill::vectors ? "async" : "now", code_.type(tile), vector,
            address_in(tile, "row", "column"), code_.text(access.address()), offset, mask);
  out_.close();
  if (buffer.sync == Buffer::Sync::ring) {
    out_.line("{}({}.full({}));",
              buffer.fill == Buffer::Fill::vectors ? "arrive_after_copies" : "arrive",
              buffer_name(tile), code_.text(tile));
  }
  out_.close();
}

}  // namespace kiln::codegen::cuda
