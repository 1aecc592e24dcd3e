// The lowering for sm_80 and later. Every thread copies its share of each staged tile, and a loop
// starts the copies for a later round before it computes this one.
#include <algorithm>
#include <map>
#include <utility>

#include "codegen/cuda/tiles/program_writer.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

class PortableWriter final : public ProgramWriter {
 public:
  using ProgramWriter::ProgramWriter;

  void run() {
    const ir::Block& body = plan_.grid.blocks[0];
    out_.line("const int thread = threadIdx.x;");
    declare_layout();
    code().bind(body.arguments[0], "blockIdx.x");
    emit_block(body);
  }

 private:
  [[nodiscard]] int threads() const { return plan_.layout.threads; }
  [[nodiscard]] static bool loads_ahead(const Ring& ring) {
    return ring.loop != nullptr && ring.depth > 1;
  }

  std::string offset_of(Value tile) override { return offsets_.at(tile); }

  void emit_block(const ir::Block& block) override {
    for (const Op& op : block.ops) {
      const auto ring = std::find_if(plan_.rings.begin(), plan_.rings.end(), [&](const Ring& r) {
        return r.loop == &op && loads_ahead(r);
      });
      if (plan_.is_staged(op)) {
        load_now(plan_.ring_of(op.result()));
      } else if (op.code == Opcode::dot) {
        emit_dot(op);
      } else if (ring != plan_.rings.end()) {
        emit_pipelined(op, ring->depth);
      } else {
        if (!op.blocks.empty() || op.code == Opcode::barrier) await_copies();
        emit_plain(op);
      }
    }
    await_copies();
  }

  void await_copies() {
    if (std::exchange(has_copies_, false)) out_.line("await_copies<0, {}>();", threads());
  }

  void load_now(const Ring& ring) {
    if (loads_ahead(ring)) return;
    offsets_[ring.read->result()] = std::to_string(ring.offset);
    // An earlier round's dot may still be reading the slot.
    if (!has_copies_) out_.line("sync_threads<{}>();", threads());
    copy(ring, std::to_string(ring.offset));
    out_.line("commit_copies();");
    has_copies_ = true;
  }

  void copy(const Ring& ring, const std::string& slot) {
    const Op& read = *ring.read;
    const ir::TileAccess access(read);
    const auto [rows, columns] = kernel_.shape(read.result());
    const std::string_view type = code().type(read.result());
    out_.open();
    // Addresses that were kept for a later round or a later store would take registers from the
    // tiles.
    out_.line("const int thread = opaque(threadIdx.x);");
    code().mark(read.location);
    if (read.run > 1) {
      // Eight threads take one row of a panel.
      out_.open("FOR_PLACES({}, {}, 1)", ceil_div(rows, threads() / 8), ring.tile.panels);
      out_.line("const int row = r * {} + thread / 8, column = (c * 8 + thread % 8) * {};",
                threads() / 8, read.run);
      out_.line("if (row >= {} || column >= {}) continue;", rows, columns);
    } else {
      out_.open("_Pragma(\"unroll 4\") for (int i = thread; i < {}; i += {})", rows * columns,
                threads());
      out_.line("const int row = i / {0}, column = i % {0};", columns);
    }
    Place place{"row", "column"};
    const std::string offset = fragments_.at(access.offset(), place);
    const std::string mask = fragments_.at(access.mask(), place);
    const std::string address = code().text(access.address());
    if (read.run > 1) {
      out_.line("copy_async({} + swizzled<{}, {}>(row, column), {} + {} * sizeof({}), {});", slot,
                type, ring.tile.rows, address, offset, type, mask);
    } else {
      out_.line("shared_at<{0}, {1}>({2}, row, column) = read<{0}>({3}, {4}, {5});", type,
                ring.tile.rows, slot, address, offset, mask);
    }
    out_.close();
    out_.close();
  }

  static std::string slot_of(const Ring& ring, const std::string& round) {
    return fmt::format("int({} + u32({}) % {} * {})", ring.offset, round, ring.depth,
                       ring.tile.bytes());
  }

  void define_index(const Op& loop, const std::string& round) {
    const Value index = loop.blocks[0].arguments[0];
    out_.line("const {0} {1} = add({2}, {0}({3}));", code().type(index), code().name(index),
              code().text(loop.operands[0]), round);
  }

  void load_ahead(const Op& loop, const std::string& round) {
    const std::set<Value> bound = bound_to_their_round(plan_, loop);
    define_index(loop, round);
    for (const Op& op : loop.blocks[0].ops) {
      if (op.results.empty() || bound.contains(op.result())) continue;
      if (plan_.is_staged(op))
        copy(plan_.ring_of(op.result()), slot_of(plan_.ring_of(op.result()), round));
      if (!is_on_tiles(kernel_, op)) code().emit(op);
    }
  }

  // The first rounds only load. A slot is refilled one barrier after its last reader.
  void emit_pipelined(const Op& loop, int depth) {
    const std::string round = code().fresh_name("round");
    const std::string rounds = code().fresh_name("rounds");
    const std::string ahead = fmt::format("{} + {}", round, depth - 1);
    const std::string_view counter = size_of(kernel_.dtype(loop.operands[0])) == 8 ? "i64" : "i32";
    begin_loop(loop);
    code().mark(loop.location);
    out_.line("const {0} {1} = {2} < {3} ? subtract<{0}>({3}, {2}) : 0;", counter, rounds,
              code().text(loop.operands[0]), code().text(loop.operands[1]));
    out_.open("_Pragma(\"unroll 1\") for ({0} {1} = {2}; {1} < {3}; ++{1})", counter, round,
              1 - depth, rounds);
    out_.line("if ({} >= 0) await_copies<{}, {}>();", round, depth - 2, threads());
    out_.open("if ({} < {})", ahead, rounds);
    fragments_.in_own_scope([&] { load_ahead(loop, ahead); });
    out_.close();
    out_.line("commit_copies();");
    out_.line("if ({} < 0) continue;", round);
    has_copies_ = false;
    define_index(loop, round);
    for (const Ring& ring : plan_.rings) {
      if (ring.loop == &loop) offsets_[ring.read->result()] = slot_of(ring, round);
    }
    emit_block(loop.blocks[0]);
    end_round(loop);
    out_.close();
    out_.line("await_copies<0, {}>();", threads());
    fragments_.join_totals(loop);
  }

  void emit_dot(const Op& dot) {
    const Value result = dot.result();
    const ir::Shape shape = kernel_.shape(result);
    const DType dtype = kernel_.dtype(dot.operands[0]);
    const int depth = kernel_.shape(dot.operands[0]).columns;
    const std::string left = prepare_operand(dot, 0);
    const std::string right = prepare_operand(dot, 1);
    const std::string sum = code().name(result);
    out_.line("f32 {}[{}];", sum, plan_.layout.slots(shape));
    code().bind(result, sum + (shape.is_tile() ? "[lane]" : "[0]"));
    fragments_.start_sum(sum, dot);
    await_copies();
    code().mark(dot.location);
    if (dtype == DType::f32) {
      out_.line("dot_in_f32<{}, {}, {}, {}>({}, places, {}, {});", shape.rows, shape.columns, depth,
                plan_.layout.column_slots(shape), sum, left, right);
    } else {
      out_.line("dot_on_tensor_cores<{}, {}, {}, {}>({}, {}, {});", dtype == DType::bf16,
                shape.columns, depth, threads(), sum, left, right);
    }
  }

  std::map<Value, std::string> offsets_;
  /// Whether copies have begun that no barrier has yet waited for.
  bool has_copies_ = false;
};

}  // namespace

void emit_portable(const GridPlan& plan, Statements& statements, detail::CodeWriter& out) {
  PortableWriter(plan, statements, out).run();
}

}  // namespace kiln::codegen::cuda::tiles
