#include "src/signature/presence.hpp"

#include <span>
#include <utility>
#include <vector>

namespace kiln::signature {
namespace {

/// Follows each `present` to all that depends on it. A set has a bit for each parameter.
class PresenceFlow {
 public:
  explicit PresenceFlow(const ir::Kernel& kernel) : kernel_(kernel), of_(kernel.values.size()) {}

  std::uint64_t run() {
    // A loop carries values back to its start.
    while (std::exchange(has_changed_, false)) follow(kernel_.body, 0);
    return shared_;
  }

 private:
  [[nodiscard]] std::uint64_t of_all(std::span<const ir::Value> values) const {
    std::uint64_t set = 0;
    for (const ir::Value value : values) set |= of_[value];
    return set;
  }

  void spread(std::span<const ir::Value> values, std::uint64_t set) {
    for (const ir::Value value : values) {
      has_changed_ |= (set & ~of_[value]) != 0;
      of_[value] |= set;
    }
  }

  void follow(const ir::Block& block, std::uint64_t guards) {
    for (const ir::Op& op : block.ops) {
      std::uint64_t set = of_all(op.operands);
      if (op.code == ir::Opcode::present) set = std::uint64_t{1} << op.parameter;
      if (is_stage(op)) {
        shared_ |= guards;
        continue;
      }
      if (op.code == ir::Opcode::store && !kernel_.parameters[op.parameter].per_member)
        shared_ |= guards | set;
      const std::uint64_t inner_guards = guards | set;
      for (const ir::Block& inner : op.blocks) {
        follow(inner, inner_guards);
        set |= of_all(inner.yields);
        spread(inner.arguments, set);
      }
      spread(op.results, set);
    }
  }

  const ir::Kernel& kernel_;
  std::vector<std::uint64_t> of_;
  std::uint64_t shared_ = 0;
  bool has_changed_ = true;
};

}  // namespace

std::uint64_t presences_that_members_share(const ir::Kernel& kernel) {
  return PresenceFlow(kernel).run();
}

}  // namespace kiln::signature
