#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "ir/builder.hpp"
#include "ir/dependence.hpp"
#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

std::vector<Value> captures_of(Block& body) {
  Op owner{.blocks = std::vector<Block>(1)};
  std::swap(owner.blocks[0], body);
  std::vector<Value> captures = ir::captures_of(owner);
  std::swap(owner.blocks[0], body);
  return captures;
}

class Splitter {
 public:
  explicit Splitter(Kernel kernel) : program_{std::move(kernel)}, dependences_(program_.kernel) {
    slots_ = add_input(Input::Kind::slots, 0, DType::u64, "slots");
  }

  Program run() {
    distribute();
    // Last to first, since a stage must know which of its values later stages want.
    for (std::size_t i = stages().size(); i-- > 0;) {
      save_wanted_values(stages()[i]);
      if (!stages()[i].body.ops.empty()) close_over_captures(stages()[i]);
    }
    std::erase_if(stages(), [](const Stage& stage) { return stage.body.ops.empty(); });
    program_.slots = static_cast<int>(slot_of_.size());
    return std::move(program_);
  }

 private:
  Kernel& kernel() { return program_.kernel; }
  std::vector<Stage>& stages() { return program_.stages; }

  Value add_input(Input::Kind kind, int stage, DType dtype, std::string name) {
    const Value value = kernel().new_input(dtype, std::move(name), {.kind = kind, .index = stage});
    added_.emplace(value, kind);
    return value;
  }

  /// Whether it is a `require`, or control flow around some, that reads nothing from the device.
  [[nodiscard]] bool is_host_check(const Op& op) const {
    const auto needs_device = [](const Op& inner) {
      return inner.parameter >= 0 || is_stage(inner);
    };
    return has_requirement(op) && !contains(op, needs_device) &&
           !dependences_.of_all(ir::captures_of(op)).on(Dependence::memory);
  }

  /// What the host's checks, and the sizes of stages and scratch, are worked out from.
  [[nodiscard]] std::set<Value> wanted_by_host(const std::vector<Op>& ops) const {
    std::set<Value> wanted;
    for (const Op& op : std::views::reverse(ops)) {
      if (is_stage(op) || op.code == Opcode::scratch) {
        wanted.insert(op.operands.begin(), op.operands.end());
      } else if (is_host_check(op) ||
                 std::ranges::any_of(op.results, [&](Value v) { return wanted.contains(v); })) {
        for (const Value value : ir::captures_of(op)) wanted.insert(value);
      }
    }
    return wanted;
  }

  [[nodiscard]] bool runs_on_host(const Op& op) const {
    if (is_host_check(op) || op.code == Opcode::scratch) return true;
    const std::vector<Value> needs = ir::captures_of(op);
    return is_pure(op) && std::none_of(needs.begin(), needs.end(),
                                       [&](Value v) { return on_device_.contains(v); });
  }

  [[nodiscard]] bool needs_memory(Value value) const {
    return dependences_[value].on(Dependence::memory);
  }

  /// Takes from a branch or a loop all that only the device can work out.
  void keep_host_part(Op& op) const {
    for (auto i = std::ssize(op.results); i-- > 0;) {
      if (needs_memory(op.results[i])) drop_result(op, i);
    }
    for (Block& block : op.blocks) {
      for (Op& inner : block.ops) keep_host_part(inner);
      std::erase_if(block.ops, [](const Op& inner) { return inner.results.empty(); });
    }
  }

  // Placement has ruled out tensors, but only the call says where a scalar lives.
  void require_host_sizes(const Op& op) const {
    for (const Value size : op.operands) {
      if (!needs_memory(size)) continue;
      fail(op.location, "the host works this size out, but it depends on a scalar on the GPU",
           "pass that scalar's value instead");
    }
  }

  void distribute() {
    stages().emplace_back();
    std::vector<Op> ops = std::exchange(kernel().body.ops, {});
    const std::set<Value> wanted = wanted_by_host(ops);
    const auto is_wanted = [&](Value v) { return wanted.contains(v) && !needs_memory(v); };
    for (Op& op : ops) {
      if (op.code == Opcode::constant) constants_.emplace(op.result(), op);
      if (is_stage(op) || op.code == Opcode::scratch) require_host_sizes(op);
      if (runs_on_host(op)) {
        kernel().body.ops.push_back(std::move(op));
        continue;
      }
      // A branch or a loop goes to the device whole, even if only one of its results must.
      if (std::ranges::any_of(op.results, is_wanted))
        keep_host_part(kernel().body.ops.emplace_back(op));
      on_device_.insert(op.results.begin(), op.results.end());
      if (is_stage(op)) {
        add_parallel_stage(std::move(op));
        continue;
      }
      // Nothing is stored until every member's checks have passed, which takes another launch.
      if (stages().back().has_checks() && writes_argument(kernel(), op))
        stages().push_back({.number = stages().back().number});
      append(stages().back(), std::move(op));
    }
  }

  void append(Stage& stage, Op op) {
    if (has_requirement(op) && !stage.has_checks())
      stage.checked_member = add_input(Input::Kind::member, 0, DType::i64, "checked_member");
    stage.body.ops.push_back(std::move(op));
  }

  void add_parallel_stage(Op op) {
    Stage stage{.number = stages().back().number + 1};
    Stage next{.number = stage.number + 1};
    if (!op.results.empty()) {
      stage.words_per_chunk = next.words_per_chunk = static_cast<int>(op.results.size());
      stage.partials =
          add_input(Input::Kind::member_partials, stage.number, DType::u64, "partials");
      next.partials = add_input(Input::Kind::partials, stage.number, DType::u64, "all_partials");
      next.partial_count =
          add_input(Input::Kind::partial_count, stage.number, DType::i64, "chunks");
    }
    for (int i = 0; i < next.words_per_chunk; ++i) {
      next.totals.push_back({op.results[i], op.combiners[i], i});
    }
    append(stage, std::move(op));
    stages().push_back(std::move(stage));
    stages().push_back(std::move(next));
  }

  std::vector<Value> place_of_slot(Value value, Builder& builder) {
    const int slot = slot_of_.emplace(value, static_cast<int>(slot_of_.size())).first->second;
    const auto per_word = static_cast<int>(8 / size_of(kernel().dtype(value)));
    return {slots_, builder.integer(WideInt{slot} * per_word), builder.boolean(true)};
  }

  void save_wanted_values(Stage& stage) {
    if (stage.is_parallel()) return;
    std::vector<Value> defined;
    for (const Total& total : stage.totals) defined.push_back(total.value);
    for (const Op& op : stage.body.ops) {
      defined.insert(defined.end(), op.results.begin(), op.results.end());
    }
    Builder builder(kernel(), stage.body.ops, kernel().location);
    for (const Value value : defined) {
      if (!slot_of_.contains(value)) continue;
      std::vector<Value> operands = place_of_slot(value, builder);
      operands.push_back(value);
      builder.add(Opcode::write, std::move(operands));
    }
  }

  void close_over_captures(Stage& stage) {
    std::vector<Op> head;
    Builder builder(kernel(), head, kernel().location);
    std::set<Value> inputs{stage.partials, stage.partial_count, stage.checked_member};
    inputs.erase(no_value);
    for (const Value value : captures_of(stage.body)) {
      const auto is_this = [&](const Total& total) { return total.value == value; };
      if (std::any_of(stage.totals.begin(), stage.totals.end(), is_this)) continue;
      if (constants_.contains(value)) {
        head.push_back(constants_.at(value));
      } else if (on_device_.contains(value)) {
        builder.add(Opcode::read, place_of_slot(value, builder)).results = {value};
        inputs.insert(slots_);
      } else {
        inputs.insert(value);
      }
    }
    stage.body.ops.insert(stage.body.ops.begin(), head.begin(), head.end());
    for (const Value value : inputs) {
      (is_per_member(value) ? stage.member_inputs : stage.shared_inputs).push_back(value);
    }
    stage.writes_shared =
        std::any_of(kernel().inputs.begin(), kernel().inputs.end(), [&](const Input& input) {
          return input.kind == Input::Kind::is_last_member && inputs.contains(input.value);
        });
  }

  [[nodiscard]] bool is_per_member(Value value) const {
    const auto added = added_.find(value);
    if (added == added_.end()) return dependences_[value].on(Dependence::member);
    return added->second != Input::Kind::partials && added->second != Input::Kind::partial_count;
  }

  Program program_;
  Dependences dependences_;
  Value slots_ = no_value;
  std::map<Value, Input::Kind> added_;
  std::map<Value, Op> constants_;
  std::set<Value> on_device_;
  std::map<Value, int> slot_of_;
};

}  // namespace

Program split_into_stages(Kernel kernel) { return Splitter(std::move(kernel)).run(); }

}  // namespace kiln::ir
