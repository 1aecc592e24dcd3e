#include "codegen/cpu/tiles/reduce.hpp"

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/tiles/butterfly.hpp"
#include "codegen/cpu/tiles/sweep.hpp"
#include "ir/evaluate.hpp"

namespace kiln::codegen::cpu {
namespace {

class Reduction {
 public:
  Reduction(TileContext& context, const Buffer& result, const ir::Op& op)
      : context_(context), result_(result), op_(op) {}

  /// First each row to one vector, and then a square of such vectors to one.
  void along_rows() {
    const Buffer partials = context_.temporary(result_.dtype, {shape_.rows, context_.lanes});
    with_fast_path(context_, op_, [&](bool is_whole) {
      f_.count(integer(0), integer(shape_.rows), 1, [&](const Operand& row) {
        f_.set(total_, identity_);
        sweep_row(context_, is_whole, row, shape_.columns,
                  [&](Elements& elements, const Position& position) { add(elements, position); });
        store(f_, f_.get(total_), partials.pointer(f_, row, integer(0)));
      });
    });
    for_blocks(f_, shape_.rows, context_.lanes, 1, [&](const Operand& first, int count) {
      std::vector rows(context_.lanes, identity_);
      for (int i = 0; i < count; ++i) {
        const Operand row = f_.binary("add", first, integer(i));
        rows[i] = load(f_, total_.type, partials.pointer(f_, row, integer(0)));
      }
      store(f_, join_rows(f_, combiner_, rows), result_.pointer(f_, first, integer(0)));
    });
  }

  void along_columns() {
    with_fast_path(context_, op_, [&](bool is_whole) {
      for_blocks(f_, shape_.columns, context_.lanes, 1, [&](const Operand& column, int live) {
        f_.set(total_, identity_);
        f_.count(integer(0), integer(shape_.rows), 1, [&](const Operand& row) {
          Elements elements(context_, is_whole);
          add(elements, {row, column, Position::Direction::across, live});
        });
        store(f_, f_.get(total_), result_.pointer(f_, integer(0), column));
      });
    });
  }

 private:
  void add(Elements& elements, const Position& position) {
    Operand next = elements.spread(op_.operands[0], position);
    if (const Mask live = elements.live_lanes(position)) next = f_.select(*live, next, identity_);
    f_.set(total_, arithmetic(f_, combiner_, {f_.get(total_), next}, result_.dtype));
  }

  TileContext& context_;
  const Buffer& result_;
  const ir::Op& op_;
  Function& f_ = context_.f;
  ir::Shape shape_ = context_.kernel.shape(op_.operands[0]);
  ir::Opcode combiner_ = combiner_of(op_.code);
  Operand identity_ = constant(identity_of(combiner_, result_.dtype), context_.lanes);
  Variable total_ = f_.variable(identity_.type);
};

}  // namespace

void emit_reduction(TileContext& context, const Buffer& result, const ir::Op& op) {
  Reduction reduction(context, result, op);
  if (is_row_reduction(op.code)) return reduction.along_rows();
  reduction.along_columns();
}

}  // namespace kiln::codegen::cpu
