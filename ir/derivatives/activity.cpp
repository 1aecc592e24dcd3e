#include "ir/derivatives/activity.hpp"

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace kiln::ir::derivatives {
namespace {

bool is_step(Opcode code) {
  return code == Opcode::floor || code == Opcode::ceil || code == Opcode::trunc ||
         code == Opcode::round;
}

/// The operands that the one result of an operation changes with.
std::vector<Value> sources_of(const Kernel& kernel, const Declarations& declarations,
                              const Op& op) {
  if (const std::vector<Partial>* partials = declarations.partials_of(op)) {
    std::vector<Value> inputs;
    for (const Partial& partial : *partials) inputs.push_back(partial.input);
    return inputs;
  }
  const Type type = kernel.type(op.result());
  const bool truncates = op.code == Opcode::cast && is_real(kernel, kernel.type(op.operands[0])) &&
                         (kernel.possible_dtypes(type) & reals) == DTypeSet{};
  if (type == DType::boolean || truncates || is_step(op.code) || op.code == Opcode::load) return {};
  if (is_shape_query(op.code)) return {};
  if (op.code == Opcode::sum_to || op.code == Opcode::broadcast) return {op.operands[0]};
  return op.operands;
}

/// Follows one variable through a loop's body.
class Tracker {
 public:
  Tracker(Opcode combiner, const Values& active, const Declarations& declarations)
      : combiner_(combiner), active_(active), declarations_(declarations) {}

  bool accumulates(const Op& loop, std::size_t i) {
    const LoopView view{loop};
    running_.insert(view.current(i));
    if (!follow(view.body())) return false;
    for (std::size_t k = 0; k < view.variables(); ++k) {
      if (running_.contains(view.next(k)) != (k == i)) return false;
    }
    return true;
  }

 private:
  bool follow(const Block& block) {
    return std::ranges::all_of(block.ops, [&](const Op& op) {
      if (op.code == Opcode::branch) return follow_branch(op);
      if (op.code == Opcode::loop) return follow_loop(op);
      return follow_operation(op);
    });
  }

  bool follow_branch(const Op& op) {
    if (!follow(op.blocks[0]) || !follow(op.blocks[1])) return false;
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const bool is_passed = running_.contains(op.blocks[0].yields[i]);
      if (is_passed != running_.contains(op.blocks[1].yields[i])) return false;
      if (is_passed) running_.insert(op.results[i]);
    }
    return true;
  }

  bool follow_loop(const Op& op) {
    const LoopView inner{op};
    for (std::size_t i = 0; i < inner.variables(); ++i) {
      if (!running_.contains(inner.initial(i))) continue;
      running_.insert({inner.current(i), op.results[i]});
    }
    if (!follow(inner.body())) return false;
    for (std::size_t i = 0; i < inner.variables(); ++i) {
      if (running_.contains(inner.next(i)) != running_.contains(inner.current(i))) return false;
    }
    return true;
  }

  bool follow_operation(const Op& op) {
    const auto is_running = [&](Value value) { return running_.contains(value); };
    const auto uses = std::ranges::count_if(op.operands, is_running);
    if (!op.blocks.empty()) return std::ranges::none_of(captures_of(op), is_running);
    if (uses == 0) return true;
    if (op.code == Opcode::store || declarations_.partials_of(op) != nullptr)
      return !op.results.empty() && !active_.contains(op.result());
    if (op.results.empty() || !active_.contains(op.result())) return true;
    bool joins = op.code == combiner_;
    if (combiner_ == Opcode::add) {
      joins |= op.code == Opcode::subtract && is_running(op.operands[0]);
      joins |= (op.code == Opcode::fma || op.code == Opcode::dot) && is_running(op.operands[2]);
    }
    running_.insert(op.result());
    return joins && uses == 1;
  }

  Opcode combiner_;
  const Values& active_;
  const Declarations& declarations_;
  /// The variable, joined with anything.
  Values running_;
};

}  // namespace

Values active_values(const Kernel& kernel, const Declarations& declarations, const Block& block,
                     std::span<const Value> seeds, const std::function<bool(int)>& is_source) {
  std::vector<Value> pending(seeds.begin(), seeds.end());
  std::unordered_multimap<Value, Value> users;
  walk(block, [&](const Op& op) {
    if (op.code == Opcode::load && is_source(op.parameter)) pending.push_back(op.result());
    if (op.blocks.empty() && !op.results.empty()) {
      for (const Value source : sources_of(kernel, declarations, op))
        users.emplace(source, op.result());
    }
    for (std::size_t i = 0; !op.blocks.empty() && i < op.results.size(); ++i) {
      for (const Block& inner : op.blocks) users.emplace(inner.yields[i], op.results[i]);
      if (op.code != Opcode::loop) continue;
      users.emplace(LoopView{op}.initial(i), op.results[i]);
      users.emplace(op.results[i], LoopView{op}.current(i));
    }
  });
  Values active;
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!active.insert(value).second) continue;
    for (auto [user, end] = users.equal_range(value); user != end; ++user)
      pending.push_back(user->second);
  }
  return active;
}

std::optional<Opcode> accumulation_of(const Op& loop, std::size_t i, const Values& active,
                                      const Declarations& declarations) {
  for (const Opcode combiner : {Opcode::add, Opcode::max, Opcode::min}) {
    if (Tracker(combiner, active, declarations).accumulates(loop, i)) return combiner;
  }
  return std::nullopt;
}

}  // namespace kiln::ir::derivatives
