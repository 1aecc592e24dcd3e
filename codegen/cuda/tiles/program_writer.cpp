#include "codegen/cuda/tiles/program_writer.hpp"

namespace kiln::codegen::cuda::tiles {

using ir::Op;
using ir::Opcode;
using ir::Value;

void ProgramWriter::declare_layout() {
  const Layout& layout = plan_.layout;
  out_.line("const Layout<{}, {}, {}, {}> places{{thread}};", layout.threads, layout.lanes,
            layout.run, layout.is_accumulator);
}

Statements::Style ProgramWriter::style() {
  return {[this](const ir::Block& block) {
            emit_block(block);
            for (const Value yielded : block.yields) fragments_.hold(yielded);
          },
          [this](Value value) { return fragments_.slots(value); }};
}

void ProgramWriter::emit_plain(const Op& op) {
  if (!op.results.empty()) pairs_.erase(op.result());
  if (op.code == Opcode::barrier) return out_.line("sync_threads<{}>();", plan_.layout.threads);
  if (op.blocks.empty()) return is_on_tiles(kernel_, op) ? fragments_.emit(op) : code().emit(op);
  for (const Value operand : op.operands) fragments_.hold(operand);
  code().emit_control(op, style());
  fragments_.join_totals(op);
}

void ProgramWriter::begin_loop(const Op& loop) {
  for (const Value operand : loop.operands) fragments_.hold(operand);
  code().begin_loop(loop, style());
}

void ProgramWriter::end_round(const Op& loop) {
  for (const Value yielded : loop.blocks[0].yields) fragments_.hold(yielded);
  code().end_round(loop, style());
}

std::string ProgramWriter::in_shared(DotOperand operand, const std::string& offset) const {
  const SharedTile tile(kernel_.shape(operand.tile), kernel_.dtype(operand.tile));
  return fmt::format("InShared<{}, {}>{{{}}}", tile.rows, operand.is_transposed, offset);
}

std::string ProgramWriter::declare_pairs(Value tile) {
  std::string pairs = code().fresh_name("pairs");
  out_.line("u32 {}[{}];", pairs, fragments_.slots(tile) / 2);
  return pairs;
}

std::string ProgramWriter::pairs_of(Value tile) {
  if (const auto known = pairs_.find(tile); known != pairs_.end()) return known->second;
  std::string pairs = declare_pairs(tile);
  fragments_.fill_pairs(pairs, tile);
  if (plan_.residences[tile] == Residence::fused) pairs_.emplace(tile, pairs);
  return pairs;
}

std::string ProgramWriter::prepare_operand(const Op& dot, std::size_t side,
                                           std::string_view fence) {
  const DotOperand operand = plan_.residences.operand_of(dot, side);
  if (plan_.residences[operand.tile] == Residence::staged) {
    if (plan_.ring_of(operand.tile).moves_to_registers) return code().name(operand.tile);
    return in_shared(operand, offset_of(operand.tile));
  }
  if (side == 0 && plan_.has_left_in_registers(dot)) return pairs_of(operand.tile);
  const int buffer = plan_.buffers.at({&dot, side});
  const ir::Shape shape = kernel_.shape(operand.tile);
  const int threads = plan_.layout.threads;
  if (ir::is_half(kernel_.dtype(operand.tile)) && shape.rows % plan_.layout.row_period() == 0) {
    const std::string pairs = pairs_of(operand.tile);
    out_.line("sync_threads<{}>();", threads);
    out_.line("store_pairs<{}, {}, {}, {}>({}, {}, thread);", plan_.is_hopper, shape.rows,
              shape.columns, threads, buffer, pairs);
    out_.line("{}sync_threads<{}>();", fence, threads);
  } else {
    fragments_.copy_to_shared(operand.tile, buffer, fence);
  }
  return in_shared(operand, std::to_string(buffer));
}

}  // namespace kiln::codegen::cuda::tiles
