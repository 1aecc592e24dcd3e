// Roles, loops and branches, and the choice of what each operation does.
#include <fmt/format.h>

#include "codegen/cuda/interpreter/warp.hpp"

namespace kiln::codegen::cuda::interpreter {

Warp::Warp(GridRun& run, BlockState& block, BlockState& partner, RoleNumber role, int index)
    : run_(run),
      grid_(run.grid),
      kernel_(grid_.kernel),
      block_(block),
      partner_(partner),
      role_(role),
      index_(index),
      stack_{{nullptr, &kernel_.body}},
      values_(kernel_.values.size()),
      own_(block.new_timeline()),
      dots_(block.new_timeline()),
      copies_(block.new_timeline()),
      store_reads_(block.new_timeline()),
      store_writes_(block.new_timeline()),
      stages_(grid_.buffers.size()) {
  for (const auto& [value, bits] : run.inputs) set_scalar(value, bits);
}

bool Warp::step() {
  if (stack_.empty()) return false;
  Position& position = stack_.back();
  if (position.next == position.block->ops.size()) {
    leave();
    return true;
  }
  const Op& op = position.block->ops[position.next];
  // To arrive at a barrier is progress, even if the warp must then wait.
  const std::shared_ptr<const Meeting> before = meeting_;
  if (op.blocks.empty() && !attempt(op)) return meeting_ != before;
  ++position.next;
  if (!op.blocks.empty()) enter(op);
  return true;
}

void Warp::check_finished() const {
  if (stack_.empty()) return;
  const Op& op = stack_.back().block->ops[stack_.back().next];
  trap(op, fmt::format("deadlock: warp {} of the {} waits for ever at '{}'", index_,
                       grid_.roles[role_].name, info(op.code).name));
}

void Warp::enter(const Op& op) {
  const Block& body = op.blocks[0];
  if (op.code == Opcode::role) {
    if (op.attributes.number == role_) stack_.push_back({&op, &body});
  } else if (op.code == Opcode::branch) {
    stack_.push_back({&op, &op.blocks[scalar(op, op.operands[0]) != 0 ? 0 : 1]});
  } else if (op.code == Opcode::programs) {
    set_scalar(program_ = body.arguments[0], block_.number());
    stack_.push_back({&op, &body});
  } else {
    assign(op, std::span(body.arguments).subspan(1), std::span(op.operands).subspan(2));
    set_scalar(body.arguments[0], scalar(op, op.operands[0]));
    iterate(op);
    if (op.attributes.flag && stack_.back().owner != &op)
      trap(op, "this loop is said to run at least once, but does not");
  }
}

void Warp::leave() {
  const Position left = stack_.back();
  stack_.pop_back();
  if (left.owner == nullptr) return;
  const Op& op = *left.owner;
  if (op.code == Opcode::branch) {
    assign(op, op.results, left.block->yields);
  } else if (op.code == Opcode::programs) {
    if (grid_.is_persistent() && scalar(op, program_) < scalar(op, op.operands[0]))
      stack_.push_back({&op, left.block});
  } else if (op.code == Opcode::loop) {
    const Value index = LoopView{op}.index();
    const DType dtype = kernel_.dtype(index);
    assign(op, std::span(left.block->arguments).subspan(1), left.block->yields);
    set_scalar(index, ir::evaluator(Opcode::add, dtype, dtype)(scalar(op, index), 1, 0));
    iterate(op);
  }
}

void Warp::iterate(const Op& loop) {
  const LoopView view{loop};
  const ir::Evaluator less =
      ir::evaluator(Opcode::less, kernel_.dtype(view.index()), DType::boolean);
  if (less(scalar(loop, view.index()), scalar(loop, view.end()), 0) != 0 &&
      (!loop.is_while || scalar(loop, view.condition()) != 0)) {
    stack_.push_back({&loop, &view.body()});
  } else {
    assign(loop, loop.results, std::span(view.body().arguments).subspan(1));
  }
}

void Warp::assign(const Op& op, std::span<const Value> targets, std::span<const Value> sources) {
  // All are read before any is written, since a loop may swap its variables.
  std::vector<Held> held;
  for (const Value source : sources) {
    held.push_back(values_[source]);
    if (held.back().tile == nullptr && held.back().slot == nullptr)
      trap(op, "a tile that is in no storage is passed on");
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] != sources[i]) define(op, targets[i], std::move(held[i]));
  }
}

void Warp::define(const Op& op, Value value, Held held) {
  for (const PendingMma& pending : pending_) {
    if (held.slot != nullptr || pending.mma->op->operands[0] != value) continue;
    trap(op, fmt::format("'{}' overwrites the left operand of the MMA at line {} before its wait",
                         info(op.code).name, pending.mma->op->location.line));
  }
  values_[value] = std::move(held);
}

void Warp::define(const Op& op, Tile result) {
  const bool is_one_word = !kernel_.shape(op.result()).is_tile() && result.is_uniform();
  define(op, op.result(),
         {std::make_shared<Tile>(is_one_word ? Tile(result.front()) : std::move(result))});
}

void Warp::set_scalar(Value value, std::uint64_t bits) {
  values_[value] = {std::make_shared<Tile>(bits)};
}

std::uint64_t Warp::scalar(const Op& user, Value value) const {
  const SharedTile& tile = values_[value].tile;
  if (tile == nullptr || !tile->is_uniform())
    trap(user, fmt::format("the lanes of a warp disagree at '{}'", info(user.code).name));
  return tile->front();
}

bool Warp::attempt(const Op& op) {
  switch (op.code) {
    case Opcode::acquire: return acquire(op, slot_of(op.operands[0]));
    case Opcode::wait: return wait(op, slot_of(op.operands[0]));
    case Opcode::barrier: return meet(op, 0, role_warps());
    case Opcode::take_turn: return meet(op, 1 + index_ / 4, 8);
    case Opcode::combine: return combine(op);
    case Opcode::send: return send(op);
    case Opcode::receive: return receive(op);
    case Opcode::next_program:
      if (op.attributes.buffer >= 0) return role_ == loader ? send(op) : receive(op);
      set_scalar(program_, scalar(op, program_) + run_.blocks);
      return true;
    default: execute(op); return true;
  }
}

void Warp::execute(const Op& op) {
  switch (op.code) {
    case Opcode::constant: return set_scalar(op.result(), op.literal.bits);
    case Opcode::next_stage: {
      const int buffer = kernel_.values[op.result()].home;
      const Slot slot = op.operands.empty()
                            ? next_slot(buffer)
                            : Slot{buffer, static_cast<std::uint32_t>(scalar(op, op.operands[0]))};
      return define(op, op.result(), {.slot = std::make_shared<Slot>(slot)});
    }
    case Opcode::release: return release(op, slot_of(op.operands[0]));
    case Opcode::fence: return clock_.fence();
    case Opcode::commit_copies: return copy_groups_.push_back(block_.latest(copies_));
    case Opcode::wait_copies: return wait_copies(op);
    case Opcode::wait_stores:
      if (op.attributes.flag) clock_.see(block_.latest(store_writes_));
      return clock_.see(block_.latest(store_reads_));
    case Opcode::pass_turn: return pass_turn(op);
    case Opcode::copy: return copy(op);
    case Opcode::store_shared: return store_shared(op);
    case Opcode::load_shared: return load_shared(op);
    case Opcode::gather: return gather(op);
    case Opcode::shuffle: return shuffle(op);
    case Opcode::clear: return clear(op);
    case Opcode::store_async: return store_async(op);
    case Opcode::dot:
    case Opcode::mma_start: return dot(op);
    case Opcode::mma_wait: return mma_wait(op);
    case Opcode::set_aside:
    case Opcode::scale_aside:
    case Opcode::add_aside: return long_sum(op);
    case Opcode::vote: return vote(op);
    default: break;
  }
  if (is_reduction(op.code)) return reduce(op);
  if (op.code == Opcode::write) {
    Frame frame = frame_of(op);
    const Value value = op.operands.back();
    return write(op, kernel_.dtype(value), frame, owned(op, frame), *at(op, value, frame));
  }
  const Shape shape = kernel_.shape(op.result());
  if (shape.is_tile() && grid_.storage(op.result()) == Storage::rematerialized) return;
  Frame frame = shape.is_tile() ? frame_of(op) : Frame{};
  define(op, op.code == Opcode::read
                 ? read(op, kernel_.dtype(op.result()), frame, frame.inside(shape, false))
                 : compute(op, frame));
}

}  // namespace kiln::codegen::cuda::interpreter
