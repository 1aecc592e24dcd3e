#include "codegen/cuda/tiles/hopper.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "codegen/cuda/tiles/program_writer.hpp"
#include "ir/tile_access.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

class Producer {
 public:
  Producer(const GridPlan& plan, Statements statements, detail::CodeWriter& out)
      : plan_(plan), code_(std::move(statements)), fragments_(plan, code_, out), out_(out) {}

  void run() {
    for (const Box box : plan_.boxes) out_.line("prefetch(arguments.{});", map_name(plan_, box));
    open_programs(plan_, true, code_, out_);
    emit(plan_.grid.blocks[0]);
    out_.close();
    // A GPU would wait for ever.
    if (filled_ != plan_.rings.size()) throw detail::InternalError("the producer misses a ring");
  }

 private:
  [[nodiscard]] bool sees(Value value) const {
    return !plan_.dependences[value].on(ir::Dependence::element);
  }

  /// A branch or a loop without the tiles that it passes on.
  [[nodiscard]] Op without_tiles(Op op) const {
    for (auto i = std::ssize(op.results); i-- > 0;) {
      if (!sees(op.results[i])) drop_result(op, i);
    }
    return op;
  }

  void emit(const ir::Block& block) {
    for (const Op& op : block.ops) {
      if (plan_.has_ring(op)) {
        const Ring& ring = plan_.ring_of(op.result());
        ++filled_;
        code_.mark(op.location);
        out_.open();
        ring.is_row ? copy_row(ring) : copy_boxes(ring);
        out_.close();
      } else if (steers_program(plan_, op) && sees(op.result())) {
        emit_agreed_read(op, code_, out_);
      } else if (op.blocks.empty()) {
        if (!op.results.empty() && sees(op.result())) code_.emit(op);
      } else if (!plan_.dependences.of_control(op).on(ir::Dependence::element)) {
        code_.emit_control(without_tiles(op),
                           {[&](const ir::Block& inner) { emit(inner); }, [](Value) { return 0; }});
      }
    }
  }

  void copy_boxes(const Ring& ring) {
    const Op& read = *ring.read;
    const std::string name = ring_name(plan_, ring);
    const int boxes = ring.tile.rows / read.box_rows;
    // Each lane looks up one box, all at once and before the wait for the slot.
    Place place{fmt::format("int(threadIdx.x % {} * {})", boxes, read.box_rows), "0"};
    const Value rows = ir::TileAccess(read).corner()[read.row_axis];
    const std::string row = fragments_.at(rows, place);
    out_.line("const int own_row = {};", row);
    out_.line("const int first_row = {};",
              plan_.kernel.shape(rows).is_tile() ? "__shfl_sync(~0u, own_row, 0)" : "own_row");
    out_.line("const u32 ticket = {}.claim();", name);
    out_.line("if (is_elected()) {}.expect(ticket);", name);
    if (!ring.is_gathered()) return copy_box(ring, ring.tile.rows, "0", "first_row");
    out_.open("if (__all_sync(~0u, own_row == add(first_row, {})))", place.row);
    copy_box(ring, ring.tile.rows, "0", "first_row");
    out_.reopen("else");
    out_.open("_Pragma(\"unroll 1\") for (int box = 0; box < {}; ++box)", boxes);
    out_.line("const int row = __shfl_sync(~0u, own_row, box);");
    copy_box(ring, read.box_rows, "box", "row");
    out_.close();
    out_.close();
  }

  /// Fills the slot's part `number`, which has `rows` rows, from the tensor's `row` on.
  void copy_box(const Ring& ring, int rows, std::string_view number, const std::string& row) {
    const Op& read = *ring.read;
    const std::span<const Value> corner = ir::TileAccess(read).corner();
    out_.open("if (is_elected())");
    for (int panel = 0; panel < ring.tile.panels; ++panel) {
      out_.line(
          "copy_box<{0}>({1}.offset(ticket) + {2} + {3} * {4}, arguments.{5}, {1}.full(ticket), "
          "{6});",
          corner.size(), ring_name(plan_, ring), panel * ring.tile.rows * 128, number, rows * 128,
          map_name(plan_, {&read, rows}), corner_text(read, panel * 64, [&](std::size_t axis) {
            return std::cmp_equal(axis, read.row_axis) ? row : code_.text(corner[axis]);
          }));
    }
    out_.close();
  }

  void copy_row(const Ring& ring) {
    const ir::TileAccess access(*ring.read);
    const std::string name = ring_name(plan_, ring);
    out_.line("const u32 ticket = {}.claim();", name);
    out_.open("UNROLL for (int c = 0; c < {}; c += 32)", ring.bytes / 4);
    out_.line("const int column = c + threadIdx.x % 32;");
    Place place{"0", "column"};
    const std::string offset = fragments_.at(access.offset(), place);
    const std::string mask = fragments_.at(access.mask(), place);
    out_.line("copy_word({}.offset(ticket) + column * 4, {} + {} * 4, {});", name,
              code_.text(access.address()), offset, mask);
    out_.close();
    out_.line("arrive_after_copies({}.full(ticket));", name);
  }

  const GridPlan& plan_;
  Statements code_;
  Fragments fragments_;
  detail::CodeWriter& out_;
  std::size_t filled_ = 0;
};

void declare_rings(const GridPlan& plan, detail::CodeWriter& out) {
  std::vector<std::string> names;
  for (const Ring& ring : plan.rings) {
    names.push_back(ring_name(plan, ring));
    out.line("Ring<{}, {}, {}, {}, {}> {};", ring.offset, ring.bytes, ring.depth, ring.barriers,
             ring.is_row ? 32 : 1, names.back());
  }
  if (plan.is_balanced()) {
    names.emplace_back("programs");
    out.line("Ring<{}, 4, {}, {}> programs;", plan.programs_offset, program_ring_depth,
             plan.programs_barriers);
  }
  out.open("if (threadIdx.x == 0)");
  for (const std::string& name : names) out.line("{}.initialize({});", name, plan.layout.warps());
  out.line("fence_async();");
  out.close();
  out.line("__syncthreads();");
}

}  // namespace

std::string ring_name(const GridPlan& plan, const Ring& ring) {
  return fmt::format("ring{}", &ring - plan.rings.data());
}

std::string map_name(const GridPlan& plan, Box box) {
  return fmt::format("map{}",
                     std::find(plan.boxes.begin(), plan.boxes.end(), box) - plan.boxes.begin());
}

std::string corner_text(const Op& box, int first_column,
                        const std::function<std::string(std::size_t axis)>& index_of) {
  std::size_t axis = ir::TileAccess(box).corner().size() - 1;
  std::string text = fmt::format("add({}, {})", index_of(axis), first_column);
  while (axis-- > 0) text += ", " + index_of(axis);
  return text;
}

std::string step_name(const Op& dot) { return fmt::format("Step{}", dot.result()); }

void declare_step(const GridPlan& plan, const Op& dot, detail::CodeWriter& out) {
  const int columns = plan.kernel.shape(dot.result()).columns;
  const bool in_registers = plan.has_left_in_registers(dot);
  std::vector<std::string> registers;
  std::vector<std::string> outputs;
  for (int i = 0; i < columns / 2; ++i) {
    registers.push_back(fmt::format("%{}", i));
    outputs.push_back(
        fmt::format("\"+f\"(sum[{}])", i / 2 % 2 * (columns / 4) + i / 4 * 2 + i % 2));
  }
  const int next = columns / 2;
  const int row = plan.kernel.shape(dot.operands[0]).columns / 8;
  const std::string left =
      in_registers ? fmt::format("{{%{},%{},%{},%{}}}", next + 2, next + 3, next + 4, next + 5)
                   : fmt::format("%{}", next + 2);
  const std::string left_inputs =
      in_registers ? fmt::format(R"("r"(a[0]), "r"(a[{}]), "r"(a[1]), "r"(a[{}]))", row, row + 1)
                   : R"("l"(a))";
  const std::string left_major =
      in_registers ? "" : fmt::format("{:d}, ", plan.residences.operand_of(dot, 0).is_transposed);
  out.open("struct {}", step_name(dot));
  out.open("INLINE void issue(f32* sum, {} a, u64 b, int accumulates)",
           in_registers ? "const u32*" : "u64");
  out.line(R"(asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0;")", next);
  out.line(
      R"(    "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, {3}, %{4}, p, 1, 1, {5}{6:d};}}")",
      columns, name_of(plan.kernel.dtype(dot.operands[0])), fmt::join(registers, ","), left,
      next + 1, left_major, !plan.residences.operand_of(dot, 1).is_transposed);
  out.line("    : {}", fmt::join(outputs, ", "));
  out.line(R"(    : "r"(accumulates), "l"(b), {});)", left_inputs);
  out.close();
  out.close(";");
}

bool steers_program(const GridPlan& plan, const Op& op) {
  const std::vector<Op>& top = plan.grid.blocks[0].ops;
  return op.code == Opcode::read && !plan.kernel.shape(op.result()).is_tile() &&
         plan.kernel.dtype(op.result()) == DType::i32 &&
         std::any_of(top.begin(), top.end(), [&](const Op& other) { return &other == &op; });
}

void emit_agreed_read(const Op& read, Statements& statements, detail::CodeWriter& out) {
  statements.emit(read);
  const std::string agreed = statements.name_like(read.result());
  out.line("const i32 {} = __shfl_sync(~0u, {}, 0);", agreed, statements.text(read.result()));
  statements.bind(read.result(), agreed);
}

void open_programs(const GridPlan& plan, bool is_producer, Statements& statements,
                   detail::CodeWriter& out) {
  const std::string program = statements.name(plan.grid.blocks[0].arguments[0]);
  const std::string count = fmt::format("u32({})", statements.text(plan.grid.operands[0]));
  if (!plan.is_balanced()) {
    return out.open("for (u32 {0} = blockIdx.x; {0} < {1}; {0} += gridDim.x)", program, count);
  }
  if (!is_producer)
    return out.open("for (u32 {0} = blockIdx.x; {0} < {1}; {0} = programs.receive())", program,
                    count);
  out.open(
      "for (u32 {0} = blockIdx.x; {0} < {1}; {0} = programs.send_next(arguments.counter, "
      "gridDim.x))",
      program, count);
}

void emit_hopper(const GridPlan& plan, Statements& statements, detail::CodeWriter& out) {
  const int groups = plan.layout.warps() / 4;
  // Of the registers that one thread of each group has, the producer keeps what it needs.
  const int block_registers = 512 / (groups + 1) / 8 * 8 * (groups + 1);
  const int kept = groups > 2 ? 32 : 24;
  declare_rings(plan, out);
  // The shuffle tells ptxas that a warp agrees on it, which wgmma under a branch needs.
  out.line("const int group = __shfl_sync(~0u, threadIdx.x / 128, 0) - 1;");
  out.open("if (group < 0)");
  if (groups > 1) out.line("give_up_registers<{}>();", kept);
  // A whole warp runs the producer, so that its scalars live in uniform registers.
  out.open("if (__shfl_sync(~0u, threadIdx.x / 32, 0) == 0)");
  Producer(plan, statements, out).run();
  out.close();
  out.reopen("else");
  if (groups > 1) out.line("take_registers<{}>();", (block_registers - kept) / groups / 8 * 8);
  statements.forget_file();
  emit_consumer(plan, statements, out);
  out.close();
}

}  // namespace kiln::codegen::cuda::tiles
