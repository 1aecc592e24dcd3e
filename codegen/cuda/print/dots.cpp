// Dots, their waits, and the sums that they make.
#include <set>

#include "codegen/cuda/print/grid.hpp"
#include "codegen/cuda/print/printer.hpp"

namespace kiln::codegen::cuda {
namespace {

using Method = DotInstruction::Method;

/// In pairs of bytes, by which the fragments of every type lie alike.
int in_pairs(const Grid& grid, const Op& op, int depth) {
  return depth * ir::bits_of(grid.kernel.dtype(op.operands[0])) / 16;
}

int padded_depth(const Dot& dot) { return round_up(dot.depth, dot.instruction->depth); }

/// Those of one wgmma. A promoted dot's short sum must fit the registers beside its result.
int step_columns(const Grid& grid, const Dot& dot) {
  const int share = grid.layouts[dot.layout].warp_columns(dot.shape);
  const int most = grid.groups() > 2 && grid.dots.size() > 1 ? 64 : 128;
  return dot.is_promoted && share > most && share % 16 == 0 ? share / 2 : share;
}

/// As PTX spells a factor's type.
std::string_view ptx_name(DType dtype) {
  switch (dtype) {
    case DType::i8: return "s8";
    case DType::f8e4m3: return "e4m3";
    case DType::f8e5m2: return "e5m2";
    case DType::f32: return "tf32";
    default: return name_of(dtype);
  }
}

/// Of the struct whose `issue` is one wgmma of this dot.
std::string step_name(const Grid& grid, const Op& op) {
  const Dot& dot = grid.dot_of(op);
  const DType left = grid.kernel.dtype(op.operands[0]);
  const DType right = grid.kernel.dtype(op.operands[1]);
  return fmt::format(
      "Wgmma_{}{}_{}_{}{:d}{:d}", name_of(left), left == right ? "" : name_of(right),
      step_columns(grid, dot),
      grid.storage(op.operands[0]) == Storage::packed ? fmt::format("r{}_", dot.depth) : "s",
      dot.is_transposed[0], dot.is_transposed[1]);
}

/// The instruction names every register, so it is written for each shape.
void declare_step(const Grid& grid, const Op& op, detail::CodeWriter& out) {
  const Dot& dot = grid.dot_of(op);
  const int columns = step_columns(grid, dot);
  const DType sum = grid.kernel.dtype(op.result());
  const bool in_registers = grid.storage(op.operands[0]) == Storage::packed;
  std::vector<std::string> registers;
  std::vector<std::string> outputs;
  for (int i = 0; i < columns / 2; ++i) {
    registers.push_back(fmt::format("%{}", i));
    outputs.push_back(fmt::format("\"+{}\"(sum[{}])", sum == DType::f32 ? 'f' : 'r',
                                  i / 2 % 2 * (columns / 4) + i / 4 * 2 + i % 2));
  }
  const int next = columns / 2;
  const int row = in_pairs(grid, op, dot.depth) / 8;
  const std::string left =
      in_registers ? fmt::format("{{%{},%{},%{},%{}}}", next + 2, next + 3, next + 4, next + 5)
                   : fmt::format("%{}", next + 2);
  const std::string left_inputs =
      in_registers ? fmt::format(R"("r"(a[0]), "r"(a[{}]), "r"(a[1]), "r"(a[{}]))", row, row + 1)
                   : R"("l"(a))";
  // Only floats have signs to choose, and only 16-bit ones a way to lie.
  std::string modes = sum == DType::f32 ? ", 1, 1" : "";
  for (std::size_t side = in_registers ? 1 : 0; dot.instruction->transposes && side < 2; ++side)
    modes += fmt::format(", {:d}", dot.depth_runs_down(side));
  out.open("struct {}", step_name(grid, op));
  out.open("INLINE void issue({}* sum, {} a, u64 b, int accumulates)", name_of(sum),
           in_registers ? "const u32*" : "u64");
  out.line(R"(asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0;")", next);
  out.line(R"(    "wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} {{{}}}, {}, %{}, p{};}}")",
           columns, dot.instruction->depth, sum == DType::f32 ? "f32" : "s32",
           ptx_name(grid.kernel.dtype(op.operands[0])), ptx_name(grid.kernel.dtype(op.operands[1])),
           fmt::join(registers, ","), left, next + 1, modes);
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
  const std::string sum = declare_result(op);
  const bool accumulates = !grid_.can_overlap(op) || !is_constant(definitions_, op.operands[2], 0);
  if (accumulates || workarounds_.must_define_sum(op)) fill(sum, op, op.operands[2]);
  code_.mark(op.location);
  if (dot.instruction->is_async) return print_wgmma(op, sum, accumulates);

  const Layout& layout = grid_.layouts[dot.layout];
  const DType dtype = kernel_.dtype(op.operands[0]);
  const std::string types = fmt::format("{}, {}", name_of(dtype), code_.type(op.operands[1]));
  const std::string factors = fmt::format("{}, {}", factor_of(op, 0), factor_of(op, 1));
  const std::string result = fmt::format("{}, layout{}", sum, dot.layout);
  const std::string shape = fmt::format("{}, {}", dot.shape.rows, dot.shape.columns);
  const int columns = layout.warp_columns(dot.shape);
  const int slots = layout.column_slots(dot.shape);
  const int depth = padded_depth(dot);
  if (dot.instruction->method == Method::tf32) {
    out_.line("dot_in_tf32<{}, {}>({}, {});", columns, depth, result, factors);
  } else if (dot.instruction->method == Method::split) {
    out_.line("dot_by_splitting<{}, {}, {}>({}, {});", shape, columns, depth, result, factors);
  } else if (dot.instruction->uses_tensor_cores() && ir::is_integer(dtype)) {
    out_.line("dot_of_integers<{}, {}, {}>({}, {});", types, columns, in_pairs(grid_, op, depth),
              result, factors);
  } else if (ir::is_quarter(kernel_.dtype(op.operands[1]))) {
    out_.line("dot_by_widening<{}, {}>({}, {}, [](u16 x) {{ return f16_pair_of_{}(x); }});",
              columns, depth, result, factors, code_.type(op.operands[1]));
  } else if (dot.instruction->uses_tensor_cores()) {
    out_.line("dot_by_mma_sync<{}, {}, {}>({}, {});", dtype == DType::bf16, columns, depth, result,
              factors);
  } else if (ir::is_integer(dtype)) {
    out_.line("for_each_product<{}, {}, {}>({}, {}, {}, 0, {}, {});", types, shape, slots, result,
              columns, factors, depth, "[](i32 x, i32 y, i32 sum) { return add(x * y, sum); }");
  } else {
    out_.line("dot_by_fma<{}, {}, {}, {}>({}, {}, {}, []({} x) {{ return {}(x); }});",
              name_of(dtype), shape, depth, slots, result, columns, factors, name_of(dtype),
              ir::is_half(dtype) ? fmt::format("widen_{}", name_of(dtype)) : "");
  }
}

void Printer::print_wgmma(const Op& op, const std::string& sum, bool accumulates) {
  const Dot& dot = grid_.dot_of(op);
  const Layout& layout = grid_.layouts[dot.layout];
  const std::string left = factor_of(op, 0);
  const int columns = layout.warp_columns(dot.shape);
  if (workarounds_.must_seem_to_write_left(op)) out_.line("seem_to_write({});", left);
  if (!dot.is_promoted) out_.line("pin({});", sum);
  if (workarounds_.has_fresh_left(op.operands[0])) out_.line("pin({});", left);
  const int down = layout.warps_down() / 4;
  const bool has_own_rows = layout.across == 1 && layout.threads == threads();
  const std::string sizes =
      fmt::format("{}, {}, {}, {}", step_name(grid_, op), columns,
                  in_pairs(grid_, op, padded_depth(dot)), layout.row_period());
  const std::string operands = fmt::format(
      "{}, {}, {}, {} * 64, {} * {}", sum, left, factor_of(op, 1),
      has_own_rows ? "group" : fmt::format("group % {}", down),
      layout.across == 1 ? "0" : fmt::format("group / {} % {}", down, layout.across), columns);
  if (!dot.is_promoted) return out_.line("start_dot<{}>({}, {});", sizes, operands, accumulates);
  out_.open("promote_dot<{}, {}, {}>({}, [&](int r, int c, f32 late_zero)", sizes,
            step_columns(grid_, dot), in_pairs(grid_, op, dot.instruction->most_terms), operands);
  Element element = element_at(dot.layout, kernel_.shape(op.result()), "c");
  std::string scale = "1.0f";
  if (op.operands.size() > 3) {
    const Op* made = definitions_[op.operands[3]];
    if (made != nullptr && made->code == Opcode::multiply &&
        grid_.is_in_registers(made->result())) {
      const std::string first = at(made->operands[0], element);
      scale = fmt::format("fmaf({}, {}, late_zero)", first, at(made->operands[1], element));
    } else {
      scale = at(op.operands[3], element);
    }
  }
  out_.line("return {};", scale);
  out_.close(");");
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
