#include "ir/interpreter/interpreter.hpp"

#include <map>

#include "ir/interpreter/machine.hpp"
#include "ir/reduction.hpp"

namespace kiln::ir {
namespace {

using interpreter::Lanes;
using interpreter::Machine;

/// One member's way through its kernel, into and out of the branches and loops round stages.
class MemberRun {
 public:
  MemberRun(const Kernel& kernel, const BoundMember& member, Machine machine)
      : kernel_(kernel), member_(member), machine_(std::move(machine)), frames_{{&kernel.body}} {}

  /// Runs up to the next stage, or with `may_store` false, to an earlier store to an argument.
  void run_to_stage(bool may_store) {
    for (const Op* op = next(); op != nullptr && !is_stage(*op); op = next()) {
      if (!may_store && writes_argument(kernel_, *op)) return;
      machine_.execute(*op);
      ++frames_.back().position;
    }
  }

  /// Runs the stage that it has come to, and returns it, or null at the kernel's end.
  const Op* run_stage(std::vector<std::uint64_t>& partials) {
    stage_ = next();
    if (stage_ == nullptr) return nullptr;
    ++frames_.back().position;
    if (stage_->code == Opcode::grid) {
      machine_.execute_grid(*stage_);
      return stage_;
    }
    const std::size_t earlier = partials.size();
    machine_.execute_each(*stage_, partials);
    for (const std::size_t i : stage_->member_results)
      set_total(i, total_of(i, std::span(partials).subspan(earlier)));
    return stage_;
  }

  /// Joins result `i` of the stage that has just run.
  [[nodiscard]] std::uint64_t total_of(std::size_t i,
                                       std::span<const std::uint64_t> partials) const {
    const auto words = std::ssize(stage_->results);
    return join_chunks(stage_->combiners[i], dtype(stage_->results[i]),
                       partials.empty() ? nullptr : &partials[i], std::ssize(partials) / words,
                       words);
  }

  void set_total(std::size_t i, std::uint64_t total) {
    machine_[stage_->results[i]].bits = {total};
  }

 private:
  struct Frame {
    const Block* block;
    const Op* owner = nullptr;
    std::size_t position = 0;
  };

  [[nodiscard]] DType dtype(Value value) const { return kernel_.type(value).in(member_.types); }
  WideInt integer(Value value) { return Scalar{dtype(value), machine_[value][0]}.to_integer(); }

  /// The next operation that is a stage or holds none.
  const Op* next() {
    while (true) {
      Frame& frame = frames_.back();
      if (frame.position == frame.block->ops.size()) {
        if (frame.owner == nullptr) return nullptr;
        leave();
        continue;
      }
      const Op& op = frame.block->ops[frame.position];
      if (is_stage(op) || !contains(op, is_stage)) return &op;
      ++frame.position;
      if (op.code == Opcode::branch) {
        frames_.push_back({&op.blocks[machine_[op.operands[0]][0] != 0 ? 0 : 1], &op});
      } else {
        iterate(op, integer(op.operands[0]), std::span(op.operands).subspan(2));
      }
    }
  }

  void leave() {
    const auto [block, owner, position] = frames_.back();
    frames_.pop_back();
    if (owner->code == Opcode::branch) return assign(owner->results, block->yields);
    iterate(*owner, integer(block->arguments[0]) + 1, block->yields);
  }

  void iterate(const Op& op, WideInt index, std::span<const Value> variables) {
    const LoopView loop{op};
    if (index >= integer(loop.end())) return assign(op.results, variables);
    assign(std::span(loop.body().arguments).subspan(1), variables);
    machine_[loop.index()].bits = {Scalar::from_integer(dtype(loop.index()), index).bits};
    frames_.push_back({&loop.body(), &op});
  }

  /// All are read before any is written, since a loop may swap its variables.
  void assign(std::span<const Value> targets, std::span<const Value> sources) {
    std::vector<Lanes> values;
    for (const Value source : sources) values.push_back(machine_[source]);
    for (std::size_t i = 0; i < targets.size(); ++i) machine_[targets[i]] = std::move(values[i]);
  }

  const Kernel& kernel_;
  const BoundMember& member_;
  Machine machine_;
  std::vector<Frame> frames_;
  const Op* stage_ = nullptr;
};

/// Takes all members through their next stage. Returns false if there was none.
bool advance(std::vector<MemberRun>& runs) {
  // Nothing is stored until every member's checks have passed.
  for (const bool may_store : {false, true}) {
    for (MemberRun& run : runs) run.run_to_stage(may_store);
  }
  const Op* stage = nullptr;
  std::vector<std::uint64_t> partials;
  for (MemberRun& run : runs) stage = run.run_stage(partials);
  if (stage == nullptr) return false;
  for (std::size_t i = 0; i < stage->results.size(); ++i) {
    if (stage->is_member_result(i)) continue;
    const std::uint64_t total = runs.back().total_of(i, partials);
    for (MemberRun& run : runs) run.set_total(i, total);
  }
  return true;
}

}  // namespace

void interpret(const Kernel& kernel, std::span<const BoundMember> members, const PrintSink& print,
               Poll poll) {
  std::map<const Kernel*, Dependences> dependences;
  std::vector<MemberRun> runs;
  runs.reserve(members.size());
  for (const BoundMember& member : members) {
    const Kernel& own = member.shaped != nullptr ? *member.shaped : kernel;
    const Dependences& known = dependences.try_emplace(&own, own).first->second;
    runs.emplace_back(own, member,
                      Machine(own, known, member, &member == &members.back(), print, poll));
  }
  while (advance(runs)) {
    if (poll != nullptr) poll();
  }
}

}  // namespace kiln::ir
