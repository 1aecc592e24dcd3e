#include "codegen/cpu/tiles/dot.hpp"

#include <algorithm>

#include "codegen/cpu/tiles/sweep.hpp"
#include "codegen/multiples.hpp"

namespace kiln::codegen::cpu {
namespace {

/// A block of the result stays in registers while the whole depth is summed into it. Each step
/// loads a row of `b` once for all the block's rows, and an element of `a` once for all its
/// columns.
class Dot {
 public:
  Dot(TileContext& context, const Buffer& result, const ir::Op& op)
      : context_(context), result_(result), op_(op) {}

  void run() {
    // Near the square root of the registers, a block needs the fewest loads.
    const int widest = context_.vector_registers > 16 ? 5 : 2;
    const int vectors = ceil_div(result_.shape.columns, context_.lanes);
    const int width = ceil_div(vectors, ceil_div(vectors, widest));
    const int height = std::min((context_.vector_registers - width - 2) / width, 12);
    for_blocks(f_, result_.shape.columns, width * context_.lanes, 1,
               [&](const Operand& column, int columns) {
                 for_blocks(f_, result_.shape.rows, height, 1, [&](const Operand& row, int rows) {
                   emit_block(row, column, {rows, columns});
                 });
               });
  }

 private:
  struct Sum {
    Position position;
    Variable variable;
  };

  Buffer widened(ir::Value value) {
    const Buffer* stored = context_.buffers.find(value);
    if (stored != nullptr && stored->dtype == result_.dtype) return *stored;
    const Buffer buffer = context_.temporary(result_.dtype, context_.kernel.shape(value));
    fill(context_, buffer, value);
    return buffer;
  }

  std::vector<std::vector<Sum>> start_sums(const Operand& row, const Operand& column,
                                           ir::Shape block) {
    const auto direction =
        result_.shape.columns > 1 ? Position::Direction::across : Position::Direction::none;
    Elements elements(context_, false);
    std::vector<std::vector<Sum>> sums(block.rows);
    for (int i = 0; i < block.rows; ++i) {
      const Operand here = f_.binary("add", row, integer(i));
      for (int j = 0; j < block.columns; j += context_.lanes) {
        const Position position{here, f_.binary("add", column, integer(j)), direction,
                                std::min(block.columns - j, context_.lanes)};
        const Operand first = elements.spread(op_.operands[2], position);
        sums[i].push_back({position, f_.variable(first.type)});
        f_.set(sums[i].back().variable, first);
      }
    }
    return sums;
  }

  Operand multiply_add(const Operand& a, const Operand& b, const Operand& sum) {
    if (result_.dtype == DType::f32) return f_.intrinsic("fmuladd", {a, b, sum});
    return f_.binary("add", f_.binary("mul", a, b), sum);
  }

  void emit_block(const Operand& row, const Operand& column, ir::Shape block) {
    const std::vector<std::vector<Sum>> sums = start_sums(row, column, block);
    const Type type = sums[0][0].variable.type;
    f_.count(integer(0), integer(a_.shape.columns), 1, [&](const Operand& k) {
      // Constant steps from two pointers leave the other registers free.
      const std::string a = a_.pointer(f_, row, k);
      const std::string b = b_.pointer(f_, k, column);
      std::vector<Operand> right;
      for (int j = 0; j < block.columns; j += context_.lanes) {
        right.push_back(load(f_, type, advance(f_, b, result_.dtype, integer(j))));
      }
      for (int i = 0; i < block.rows; ++i) {
        const std::string element =
            advance(f_, a, result_.dtype, integer(ir::WideInt{i} * a_.pitch));
        const Operand left = f_.splat(load(f_, {result_.dtype}, element), type.lanes);
        for (std::size_t j = 0; j < right.size(); ++j) {
          const Variable& sum = sums[i][j].variable;
          f_.set(sum, multiply_add(left, right[j], f_.get(sum)));
        }
      }
    });
    for (const std::vector<Sum>& of_row : sums) {
      for (const auto& [position, variable] : of_row) {
        store(f_, f_.get(variable), result_.pointer(f_, position.row, position.column));
      }
    }
  }

  TileContext& context_;
  const Buffer& result_;
  const ir::Op& op_;
  Function& f_ = context_.f;
  Buffer a_ = widened(op_.operands[0]);
  Buffer b_ = widened(op_.operands[1]);
};

}  // namespace

void emit_dot(TileContext& context, const Buffer& result, const ir::Op& dot) {
  Dot(context, result, dot).run();
}

}  // namespace kiln::codegen::cpu
