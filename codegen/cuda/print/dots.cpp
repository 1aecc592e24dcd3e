// Dots, their waits, and the sums that they make.
#include <set>

#include "codegen/cuda/print/grid.hpp"
#include "codegen/cuda/print/printer.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Of the struct whose `issue` is one wgmma of this dot.
std::string step_name(const Grid& grid, const Op& op) {
  const Dot& dot = grid.dot_of(op);
  return fmt::format(
      "Wgmma_{}_{}_{}{:d}{:d}", name_of(grid.kernel.dtype(op.operands[0])),
      grid.layouts[dot.layout].warp_columns(dot.shape),
      grid.storage(op.operands[0]) == Storage::packed ? fmt::format("r{}_", dot.depth) : "s",
      dot.is_transposed[0], dot.is_transposed[1]);
}

/// The instruction names every register, so it is written for each shape.
void declare_step(const Grid& grid, const Op& op, detail::CodeWriter& out) {
  const Dot& dot = grid.dot_of(op);
  const int columns = grid.layouts[dot.layout].warp_columns(dot.shape);
  const bool in_registers = grid.storage(op.operands[0]) == Storage::packed;
  std::vector<std::string> registers;
  std::vector<std::string> outputs;
  for (int i = 0; i < columns / 2; ++i) {
    registers.push_back(fmt::format("%{}", i));
    outputs.push_back(
        fmt::format("\"+f\"(sum[{}])", i / 2 % 2 * (columns / 4) + i / 4 * 2 + i % 2));
  }
  const int next = columns / 2;
  const int row = dot.depth / 8;
  const std::string left =
      in_registers ? fmt::format("{{%{},%{},%{},%{}}}", next + 2, next + 3, next + 4, next + 5)
                   : fmt::format("%{}", next + 2);
  const std::string left_inputs =
      in_registers ? fmt::format(R"("r"(a[0]), "r"(a[{}]), "r"(a[1]), "r"(a[{}]))", row, row + 1)
                   : R"("l"(a))";
  const std::string left_major = in_registers ? "" : fmt::format("{:d}, ", dot.is_transposed[0]);
  out.open("struct {}", step_name(grid, op));
  out.open("INLINE void issue(f32* sum, {} a, u64 b, int accumulates)",
           in_registers ? "const u32*" : "u64");
  out.line(R"(asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0;")", next);
  out.line(
      R"(    "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, {3}, %{4}, p, 1, 1, {5}{6:d};}}")",
      columns, name_of(grid.kernel.dtype(op.operands[0])), fmt::join(registers, ","), left,
      next + 1, left_major, !dot.is_transposed[1]);
  out.line("    : {}", fmt::join(outputs, ", "));
  out.line(R"(    : "r"(accumulates), "l"(b), {});)", left_inputs);
  out.close();
  out.close(";");
}

}  // namespace

void declare_helpers(const Grid& grid, std::set<std::string>& declared, detail::CodeWriter& out) {
  walk(grid.kernel.body, [&](const Op& op) {
    if (op.code == Opcode::mma_start && declared.insert(step_name(grid, op)).second)
      declare_step(grid, op, out);
  });
}

std::string Printer::factor_of(const Op& op, std::size_t side) {
  const Value tile = op.operands[side];
  if (grid_.storage(tile) == Storage::packed) return code_.text(tile);
  return fmt::format("InShared<{}, {}>{{{}.offset}}", grid_.buffer_of(tile).rows(),
                     grid_.dot_of(op).is_transposed[side], code_.text(tile));
}

void Printer::print_dot(const Op& op) {
  const Dot& dot = grid_.dot_of(op);
  const Layout& layout = grid_.layouts[dot.layout];
  const DType dtype = kernel_.dtype(op.operands[0]);
  const std::string sum = declare_result(op);
  const std::string left = factor_of(op, 0);
  const std::string right = factor_of(op, 1);
  const int columns = layout.warp_columns(dot.shape);
  const int depth = round_up(dot.depth, dot.instruction->depth);
  const bool accumulates =
      !dot.instruction->is_async || !is_constant(definitions_, op.operands[2], 0);
  if (accumulates || workarounds_.must_define_sum(op)) fill(sum, op, op.operands[2]);
  code_.mark(op.location);
  if (!dot.instruction->uses_tensor_cores()) {
    return out_.line(
        "dot_by_fma<{}, {}, {}, {}, {}>({}, layout{}, {}, {}, {}, []({} x) {{ return {}(x); }});",
        name_of(dtype), dot.shape.rows, dot.shape.columns, depth, layout.column_slots(dot.shape),
        sum, dot.layout, columns, left, right, name_of(dtype),
        ir::is_half(dtype) ? fmt::format("widen_{}", name_of(dtype)) : "");
  }
  if (!dot.instruction->is_async) {
    return out_.line("dot_by_mma_sync<{}, {}, {}>({}, layout{}, {}, {});", dtype == DType::bf16,
                     columns, depth, sum, dot.layout, left, right);
  }
  if (workarounds_.must_seem_to_write_left(op)) out_.line("seem_to_write({});", left);
  out_.line("pin({});", sum);
  if (workarounds_.has_fresh_left(op.operands[0])) out_.line("pin({});", left);
  const int down = layout.warps_down() / 4;
  const bool has_own_rows = layout.across == 1 && layout.threads == threads();
  out_.line("start_dot<{}, {}, {}, {}>({}, {}, {}, {} * 64, {} * {}, {});", step_name(grid_, op),
            columns, depth, layout.row_period(), sum, left, right,
            has_own_rows ? "group" : fmt::format("group % {}", down),
            layout.across == 1 ? "0" : fmt::format("group / {} % {}", down, layout.across), columns,
            accumulates);
}

void Printer::print_mma_wait(const Op& op) {
  out_.line("wait_dots<{}>();", op.attributes.number);
  for (const Value value : op.operands) {
    if (grid_.storage(value) != Storage::packed || workarounds_.has_fresh_left(value))
      out_.line("pin({});", code_.text(value));
  }
}

void Printer::declare_long_sums() {
  for (std::size_t i = 0; i < grid_.long_sums.size(); ++i) {
    const LongSum& sum = grid_.long_sums[i];
    const Layout& layout = grid_.layouts[sum.layout];
    const Shape shape = layout.orient(sum.shape);
    out_.line("SumAside<{}, {}, {}> aside{};", layout.slots(shape), layout.row_slots(shape),
              sum.period, i);
    out_.line("int steps{} = 0;", i);
  }
}

void Printer::print_long_sum(const Op& op) {
  const int number = op.attributes.number;
  if (op.code == Opcode::scale_aside) {
    const Layout& layout = grid_.layouts[op.attributes.layout];
    const Shape rows = layout.orient({layout.orient(grid_.long_sums[number].shape).rows, 1});
    const std::string factors = code_.fresh_name("factors");
    out_.line("f32 {}[{}];", factors, layout.slots(layout.orient(rows)));
    for_elements(op.attributes.layout, rows, 1, [&](Element& element) {
      out_.line("{}[r] = {};", factors, at(op.operands[0], element));
    });
    return out_.line("aside{0}.scale({1}, steps{0});", number, factors);
  }
  const std::string sum = declare_result(op);
  fill(sum, op, op.operands[0]);
  if (op.code == Opcode::add_aside)
    return out_.line("aside{0}.finish({1}, steps{0});", number, sum);
  out_.line("aside{0}.begin_lap({1}, steps{0}, {2});", number, sum, code_.text(op.operands[1]));
}

}  // namespace kiln::codegen::cuda
