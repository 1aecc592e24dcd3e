#include "codegen/cpu/tiles/grid.hpp"

#include <algorithm>
#include <set>
#include <variant>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/polling.hpp"
#include "codegen/cpu/tiles/amx.hpp"
#include "codegen/cpu/tiles/dot.hpp"
#include "codegen/cpu/tiles/reduce.hpp"
#include "codegen/cpu/tiles/sweep.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

/// Where a loop or a branch keeps one of its results.
using Home = std::variant<Variable, Buffer>;

/// The host may use AMX itself while it is asked. No sum is in a tile register between operations.
void poll(const TileContext& context, const ir::Block& body) {
  Function& f = context.f;
  if (!context.uses_amx) return poll(f, context.kernel, body, 1);
  poll(f, context.kernel, body, 1, [&] { release_amx(f); }, [&] { configure_amx(f); });
}

class GridEmitter {
 public:
  explicit GridEmitter(TileContext& context) : context_(context) {}

  void emit(const ir::Block& block) {
    for (const Op& op : block.ops) {
      context_.now = fusion_.time_of(op);
      if (op.code == Opcode::branch) {
        emit_branch(op);
      } else if (op.code == Opcode::loop) {
        emit_loop(op);
      } else if (op.code != Opcode::barrier) {
        emit_operation(op);
      }
    }
    context_.now = fusion_.end_of(block);
  }

 private:
  [[nodiscard]] bool is_tile(Value value) const { return kernel_.shape(value).is_tile(); }

  void emit_operation(const Op& op) {
    const bool has_tiles =
        (kernel_.shape_of_all(op.operands) | kernel_.shape_of_all(op.results)).is_tile();
    if (!has_tiles && !op.is_atomic && info(op.code).nature != ir::Nature::tile) {
      return context_.scalars.emit(op);
    }
    if (op.code != Opcode::write && fusion_.is_deferred(op.result())) return;
    f_.mark(op.location);
    if (op.results.empty()) return emit_write(context_, op);
    const Buffer result = buffer_for(op);
    if (op.is_atomic) {
      emit_atomic(context_, op, &result);
    } else if (context_.uses_amx && suits_amx(kernel_, op)) {
      emit_amx_dot(context_, result, op);
    } else if (op.code == Opcode::dot) {
      emit_dot(context_, result, op);
    } else if (op.code == Opcode::gather) {
      emit_gather(context_, result, op);
    } else if (is_row_reduction(op.code) || is_column_reduction(op.code)) {
      emit_reduction(context_, result, op);
    } else {
      fill(context_, result, op);
    }
    if (is_tile(op.result())) return bind(op.result(), result);
    context_.scalars.bind(op.result(),
                          load(f_, {result.dtype}, result.pointer(f_, integer(0), integer(0))));
  }

  /// A tile that its block yields is made right in its home, if what is there is done with.
  Buffer buffer_for(const Op& op) {
    if (const auto home = homes_.find(op.result()); home != homes_.end()) {
      const int needed_until = buffers_.needed_until(home->second);
      const bool works_in_place =
          is_arithmetic(op.code) ||
          (op.code == Opcode::dot && !lies_in(op.operands[0], home->second) &&
           !lies_in(op.operands[1], home->second));
      if (needed_until < context_.now || (needed_until == context_.now && works_in_place)) {
        return home->second;
      }
    }
    return context_.temporary(kernel_.dtype(op.result()), kernel_.shape(op.result()));
  }

  [[nodiscard]] bool lies_in(Value value, const Buffer& buffer) const {
    const Buffer* own = buffers_.find(value);
    return own != nullptr && own->offset == buffer.offset;
  }

  void bind(Value value, const Home& home) {
    if (const auto* buffer = std::get_if<Buffer>(&home)) {
      return buffers_.assign(value, *buffer, fusion_.last_use(value));
    }
    context_.scalars.bind(value, f_.get(std::get<Variable>(home)));
  }

  void bind(std::span<const Value> values, const std::vector<Home>& homes) {
    for (std::size_t i = 0; i < values.size(); ++i) bind(values[i], homes[i]);
  }

  /// A branch's result takes over the buffer of a tile that an arm passes on and that nothing needs
  /// afterwards. So a mask that is skipped copies nothing.
  std::vector<Home> homes_for(const Op& op) {
    const int end = fusion_.end_of(op.blocks.back());
    std::vector<Home> homes;
    std::set<std::int64_t> taken;
    const auto buffer_of_result = [&](std::size_t i) {
      const ir::Shape shape = kernel_.shape(op.results[i]);
      for (const ir::Block& arm : op.blocks) {
        const Buffer* passed = op.code == Opcode::branch ? buffers_.find(arm.yields[i]) : nullptr;
        if (passed != nullptr && passed->shape == shape && buffers_.needed_until(*passed) <= end &&
            taken.insert(passed->offset).second) {
          buffers_.reserve(*passed, end);
          return *passed;
        }
      }
      return buffers_.allocate(kernel_.dtype(op.results[i]), shape, context_.now, end);
    };
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      if (is_tile(op.results[i])) {
        homes.emplace_back(buffer_of_result(i));
      } else {
        homes.emplace_back(f_.variable({kernel_.dtype(op.results[i])}));
      }
    }
    return homes;
  }

  /// As if all were read before any is written, since a loop may swap its variables.
  void move_into(const std::vector<Home>& homes, std::span<const Value> values) {
    std::vector<std::pair<Buffer, Value>> moves;
    for (std::size_t i = 0; i < homes.size(); ++i) {
      const auto* buffer = std::get_if<Buffer>(&homes[i]);
      if (buffer == nullptr) {
        f_.set(std::get<Variable>(homes[i]), context_.scalars.get(values[i]));
      } else if (!lies_in(values[i], *buffer)) {
        moves.emplace_back(*buffer, values[i]);
      }
    }
    std::vector<std::pair<Buffer, Buffer>> staged;
    for (const auto& move : moves) {
      bool is_still_read = false;
      for (const auto* later = &move + 1; later != moves.data() + moves.size(); ++later) {
        fusion_.for_each_part(later->second,
                              [&](Value part) { is_still_read |= lies_in(part, move.first); });
      }
      const auto& [home, value] = move;
      if (is_still_read) staged.emplace_back(home, context_.temporary(home.dtype, home.shape));
      fill(context_, is_still_read ? staged.back().second : home, value);
    }
    for (const auto& [home, stage] : staged) copy(context_, home, stage);
  }

  void emit_yielding(const ir::Block& block, const std::vector<Home>& homes) {
    for (std::size_t i = 0; i < homes.size(); ++i) {
      const auto* buffer = std::get_if<Buffer>(&homes[i]);
      if (buffer != nullptr && buffer->shape == kernel_.shape(block.yields[i])) {
        homes_.emplace(block.yields[i], *buffer);
      }
    }
    emit(block);
    move_into(homes, block.yields);
  }

  void emit_branch(const Op& op) {
    const std::vector<Home> homes = homes_for(op);
    f_.when(
        context_.scalars.get(op.operands[0]), [&] { emit_yielding(op.blocks[0], homes); },
        [&] { emit_yielding(op.blocks[1], homes); });
    bind(op.results, homes);
  }

  void emit_loop(const Op& op) {
    const ir::Block& body = op.blocks[0];
    const std::vector<Home> homes = homes_for(op);
    move_into(homes, std::span(op.operands).subspan(2));
    const Variable index = f_.variable({kernel_.dtype(body.arguments[0])});
    const Operand end = context_.scalars.get(op.operands[1]);
    f_.set(index, context_.scalars.get(op.operands[0]));
    const auto goes_on = [&] {
      const Operand below = arithmetic(f_, Opcode::less, {f_.get(index), end}, DType::boolean);
      return op.is_while ? f_.binary("and", below, f_.get(std::get<Variable>(homes[0]))) : below;
    };
    f_.repeat(goes_on, [&] {
      bind(body.arguments[0], index);
      bind(std::span(body.arguments).subspan(1), homes);
      emit_yielding(body, homes);
      f_.set(index, f_.binary("add", f_.get(index), integer(1, index.type)));
      poll(context_, body);
    });
    bind(op.results, homes);
  }

  TileContext& context_;
  const ir::Kernel& kernel_ = context_.kernel;
  Function& f_ = context_.f;
  const Fusion& fusion_ = context_.fusion;
  Buffers& buffers_ = context_.buffers;
  /// For each tile that a block yields, where it will have to be.
  std::unordered_map<Value, Buffer> homes_;
};

}  // namespace

std::int64_t emit_grid(const ir::Kernel& kernel, const Op& grid, const Target& target,
                       Statements& scalars, Function& function) {
  const ir::Block& body = grid.blocks[0];
  TileContext context{.kernel = kernel,
                      .f = function,
                      .scalars = scalars,
                      .lanes = target.vector_bits() / 32,
                      .vector_registers = target.level >= 4 ? 32 : 16,
                      .uses_amx = uses_amx(kernel, grid, target),
                      .fusion = Fusion(kernel, body)};
  if (context.uses_amx) configure_amx(function);
  function.count({{DType::i64}, "%first"}, {{DType::i64}, "%end"}, 1, [&](const Operand& program) {
    scalars.bind(body.arguments[0], function.convert("trunc", program, DType::u32));
    GridEmitter(context).emit(body);
    poll(context, body);
  });
  if (context.uses_amx) release_amx(function);
  return context.buffers.bytes();
}

}  // namespace kiln::codegen::cpu
