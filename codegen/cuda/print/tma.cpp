// Boxes that TMA moves between tensors and shared memory.
#include <algorithm>
#include <numeric>
#include <utility>

#include "codegen/cuda/print/printer.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda {

std::string Printer::map_name(std::size_t number) const {
  return fmt::format("arguments.map{}{}", number, grid_.member_inputs ? "[member]" : "");
}

std::string Printer::map_name(const Op& op, int rows) const {
  const TensorMap map{kernel_.values[op.operands.back()].home, op.parameter, op.pattern.row_axis,
                      rows};
  return map_name(std::ranges::find(maps_, map) - maps_.begin());
}

std::string Printer::corner_of(const Op& op, const Indices& known, const std::string& column) {
  const std::span<const Value> corner = ir::TileAccess(op).corner();
  Element first{"0", "0"};
  std::string text = fmt::format("add({}, {})", at(corner.back(), first), column);
  for (auto axis = static_cast<int>(corner.size()) - 1; axis-- > 0;)
    text += ", " + (known.contains(axis) ? known.at(axis) : at(corner[axis], first));
  return text;
}

Printer::Indices Printer::gathered_axes(const Op& op) const {
  const std::span<const Value> corner = ir::TileAccess(op).corner();
  Indices names{{op.pattern.row_axis, "row"}};
  for (int axis = 0; axis < std::ssize(corner); ++axis) {
    if (kernel_.shape(corner[axis]).is_tile()) names.emplace(axis, fmt::format("axis{}", axis));
  }
  return names;
}

void Printer::print_tma_copy(const Op& op) {
  const Value tile = op.operands.back();
  const Buffer& buffer = grid_.buffer_of(tile);
  const int rows = buffer.shape.rows;
  const int boxes = rows / op.pattern.box_rows;
  // Each lane looks up one box, all at once and before the wait for the slot.
  Element element{fmt::format("int(threadIdx.x % {} * {})", boxes, op.pattern.box_rows), "0"};
  const Indices names = gathered_axes(op);
  Indices first;
  std::string is_one_box = fmt::format("own_row == add(first_row, {})", element.row);
  for (const auto& [axis, name] : names) {
    out_.line("const int own_{} = {};", name, at(ir::TileAccess(op).corner()[axis], element));
    out_.line("const int {} = {};", first[axis] = "first_" + name,
              boxes > 1 ? fmt::format("agreed(own_{})", name) : "own_" + name);
    if (axis != op.pattern.row_axis) is_one_box += fmt::format(" && own_{0} == first_{0}", name);
  }
  out_.line("{}", std::exchange(late_acquire_, {}));
  out_.line("if (is_elected()) expect_bytes({}.full({}), {});", buffer_name(tile), code_.text(tile),
            rows * 128 * ceil_div(buffer.shape.columns, buffer.panel_columns()));
  if (op.attributes.flag) {
    out_.line("const int half = blockIdx.x % 2;");
    first[op.pattern.row_axis] = fmt::format("add(first_row, half * {})", rows / 2);
    return print_boxes(op, rows / 2, "half", first);
  }
  if (boxes == 1) return print_boxes(op, rows, "0", first);
  out_.open("if (__all_sync(~0u, {}))", is_one_box);
  print_boxes(op, rows, "0", first);
  out_.reopen("else");
  // No shuffle moves past a copy, so several boxes' shuffles come first, and share their latency.
  const int together = std::gcd(boxes, 4);
  out_.open("_Pragma(\"unroll 1\") for (int box = 0; box < {}; box += {})", boxes, together);
  std::vector<Indices> corners(together, names);
  for (int i = 0; i < together; ++i) {
    for (auto& [axis, name] : corners[i]) {
      name = fmt::format("{}_of{}", name, i);
      out_.line("const int {} = __shfl_sync(~0u, own_{}, box + {});", name, names.at(axis), i);
    }
  }
  for (int i = 0; i < together; ++i)
    print_boxes(op, op.pattern.box_rows, fmt::format("(box + {})", i), corners[i]);
  out_.close();
  out_.close();
}

/// Fills the slot's part `number`, which has `rows` rows, from the tensor's `first` on.
void Printer::print_boxes(const Op& op, int rows, std::string_view number, const Indices& first) {
  const Value tile = op.operands.back();
  const Buffer& buffer = grid_.buffer_of(tile);
  out_.open("if (is_elected())");
  for (int column = 0; column < buffer.shape.columns; column += buffer.panel_columns()) {
    out_.line("copy_box<{0}, {8}>({1}.offset + {2} + {3} * {4}, {5}, {6}.full({1}), {7});",
              ir::TileAccess(op).corner().size(), code_.text(tile),
              column / buffer.panel_columns() * buffer.rows() * 128, number, rows * 128,
              map_name(op, rows), buffer_name(tile), corner_of(op, first, std::to_string(column)),
              op.attributes.flag);
  }
  out_.close();
}

void Printer::print_store_async(const Op& op) {
  const ir::TileAccess access(op);
  const Value tile = op.operands.back();
  const Buffer& buffer = grid_.buffer_of(tile);
  const Layout& layout = grid_.layouts[op.attributes.layout];
  const int columns = layout.warp_columns(buffer.shape);
  out_.line("__syncwarp();");
  out_.open("UNROLL for (int r = 0; r < {}; r += {})", buffer.shape.rows, layout.row_period());
  if (layout.across == 1) {
    out_.line("const int band = r + warp * 16, left = 0;");
  } else {
    out_.line("const int band = r + warp % {0} * 16, left = warp / {0} * {1};", layout.warps_down(),
              columns);
  }
  Element first{"band", "left"};
  Indices known = gathered_axes(op);
  for (auto& [axis, name] : known) {
    const Value index = access.corner()[axis];
    name.insert(0, "first_");
    out_.line("const int {} = {};", name,
              kernel_.shape(index).is_tile() ? fmt::format("agreed({})", at(index, first))
                                             : fmt::format("add({}, band)", code_.text(index)));
  }

  // TMA leaves out what lies past a tensor's end, but a box cannot start before its beginning.
  out_.open("if ((first_row | {}) < 0)", at(access.corner().back(), first));
  out_.open("_Pragma(\"unroll 1\") for (int i = thread % 32; i < {}; i += 32)", 16 * columns);
  out_.line("const int row = band + i / {0}, column = left + i % {0};", columns);
  Element element{"row", "column"};
  const std::string offset = at(access.offset(), element);
  const std::string mask = at(access.mask(), element);
  out_.line("{}({}, {}, {}, *reinterpret_cast<{}*>(shared + {}));",
            op.is_atomic ? "add_atomically" : "write", code_.text(access.address()), offset, mask,
            code_.type(tile), address_in(tile, "row", "column"));
  out_.close();
  out_.reopen("else");
  out_.open("if (thread % 32 == 0 && {})", at(access.mask(), first));
  for (int column = 0; column < columns; column += buffer.panel_columns()) {
    const std::string start = fmt::format("left + {}", column);
    out_.line("store_box<{}, {}>({}.offset + (({}) / {} * {} + band) * 128, {}, {});", op.is_atomic,
              access.corner().size(), code_.text(tile), start, buffer.panel_columns(),
              buffer.rows(), map_name(op, 16), corner_of(op, known, start));
  }
  out_.line("commit_stores();");
  out_.close();
  out_.close();
  out_.close();
}

}  // namespace kiln::codegen::cuda
