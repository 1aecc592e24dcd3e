#include "codegen/cpu/tiles/amx.hpp"

#include "codegen/cpu/tiles/amx_factors.hpp"
#include "codegen/cpu/tiles/sweep.hpp"

namespace kiln::codegen::cpu {
namespace {

constexpr int amx_registers = 8;
constexpr int amx_row_bytes = 64;

/// Four registers hold a block of 2 x 2 squares of sums, and two each hold its factors.
constexpr int block_side = 2 * amx_side;
int sum_register(int row, int column) { return row / amx_side * 2 + column / amx_side; }
int left_register(int row) { return 4 + row / amx_side; }
int right_register(int column) { return 6 + column / amx_side; }

std::pair<std::string, std::string> tmm(int number) { return {"i8", std::to_string(number)}; }

class AmxDot {
 public:
  AmxDot(TileContext& context, const Buffer& result, const ir::Op& op)
      : context_(context), result_(result), op_(op) {}

  void run() {
    for_blocks(f_, result_.shape.rows, block_side, 1, [&](const Operand& row, int rows) {
      for_blocks(f_, result_.shape.columns, block_side, 1, [&](const Operand& column, int columns) {
        emit_block(row, column, {rows, columns});
      });
    });
  }

 private:
  /// Where the sums start from, or null if from zero.
  const Buffer* place_addend() {
    const ir::Value addend = op_.operands[2];
    const ir::Op* definition = context_.fusion.definition(addend);
    const bool is_broadcast = definition != nullptr && definition->code == ir::Opcode::broadcast;
    const ir::Value repeated = is_broadcast ? definition->operands[0] : addend;
    if (!context_.kernel.shape(repeated).is_tile() &&
        context_.scalars.get(repeated).text == constant({DType::f32, 0}).text) {
      return nullptr;
    }
    const Buffer* stored = context_.buffers.find(addend);
    if (stored != nullptr && stored->shape == result_.shape) return stored;
    fill(context_, result_, addend);
    return &result_;
  }

  void emit_block(const Operand& row, const Operand& column, ir::Shape block) {
    const auto for_each_square = [&](const auto& visit) {
      for (int i = 0; i < block.rows; i += amx_side) {
        for (int j = 0; j < block.columns; j += amx_side) visit(i, j);
      }
    };
    const auto plus = [&](const Operand& x, int step) {
      return f_.binary("add", x, integer(step));
    };
    for_each_square([&](int i, int j) {
      if (addend_ == nullptr) {
        f_.call("void", "llvm.x86.tilezero", {tmm(sum_register(i, j))});
      } else {
        move("tileloadd64", sum_register(i, j), *addend_, plus(row, i), plus(column, j));
      }
    });
    for_blocks(f_, right_.shape.rows, amx_side, 2, [&](const Operand& pair, int /*pairs*/) {
      const Operand depth = f_.binary("add", pair, pair);
      for_each_square([&](int i, int j) {
        if (j == 0) move("tileloadd64", left_register(i), left_, plus(row, i), depth);
        if (i == 0) move("tileloadd64", right_register(j), right_, pair, plus(column, j));
        f_.call("void", "llvm.x86.tdpbf16ps",
                {tmm(sum_register(i, j)), tmm(left_register(i)), tmm(right_register(j))});
      });
    });
    for_each_square([&](int i, int j) {
      move("tilestored64", sum_register(i, j), result_, plus(row, i), plus(column, j));
    });
  }

  void move(const std::string& instruction, int number, const Buffer& buffer, const Operand& row,
            const Operand& column) {
    f_.call("void", "llvm.x86." + instruction,
            {tmm(number),
             {"ptr", buffer.pointer(f_, row, column)},
             {"i64", std::to_string(buffer.pitch * size_of(buffer.dtype))}});
  }

  TileContext& context_;
  const Buffer& result_;
  const ir::Op& op_;
  Function& f_ = context_.f;
  // The factors come first, since they may be worked out from what the addend then overwrites.
  Buffer left_ = pack_left(context_, op_.operands[0]);
  Buffer right_ = pack_right(context_, op_.operands[1]);
  const Buffer* addend_ = place_addend();
};

}  // namespace

bool suits_amx(const ir::Kernel& kernel, const ir::Op& op) {
  if (op.code != ir::Opcode::dot || kernel.dtype(op.operands[0]) != DType::bf16) return false;
  const ir::Shape left = kernel.shape(op.operands[0]);
  const ir::Shape right = kernel.shape(op.operands[1]);
  return left.rows % amx_side == 0 && left.columns % amx_side == 0 && right.columns % amx_side == 0;
}

bool uses_amx(const ir::Kernel& kernel, const ir::Op& grid, const Target& target) {
  bool has_suitable_dot = false;
  ir::walk(grid.blocks[0], [&](const ir::Op& op) { has_suitable_dot |= suits_amx(kernel, op); });
  return target.has_amx() && has_suitable_dot;
}

void configure_amx(Function& f) {
  // Byte 0 is the palette. From 16 on, each register's width is a u16; from 48, its rows are a u8.
  const Operand bytes = sequence({DType::u8, 64}, [](int at) {
    if (at >= 16 && at < 16 + 2 * amx_registers) return at % 2 == 0 ? amx_row_bytes : 0;
    if (at >= 48 && at < 48 + amx_registers) return amx_side;
    return at == 0 ? 1 : 0;
  });
  const Variable configuration = f.variable(bytes.type);
  f.set(configuration, bytes);
  f.call("void", "llvm.x86.ldtilecfg", {{"ptr", configuration.pointer}});
}

void release_amx(Function& f) { f.call("void", "llvm.x86.tilerelease", {}); }

void emit_amx_dot(TileContext& context, const Buffer& result, const ir::Op& dot) {
  AmxDot(context, result, dot).run();
}

}  // namespace kiln::codegen::cpu
