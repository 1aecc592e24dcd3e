#include "codegen/cuda/schedule/share_scalars.hpp"

#include <map>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/addressing.hpp"

namespace kiln::codegen::cuda {
namespace {

/// Follows what the copies depend on, back to the scalars that come from tiles.
class Steering {
 public:
  Steering(const Grid& grid, const Addressing& addressing)
      : kernel_(grid.kernel), addressing_(addressing), origins_(kernel_.values.size()) {
    walk(kernel_.body, [&](const Op& op) { note_origins(op); });
    walk(kernel_.body, [&](const Op& op) {
      if (op.code == Opcode::copy) need(op);
    });
    while (!pending_.empty()) {
      const Value value = pending_.back();
      pending_.pop_back();
      if (seen_.insert(value).second) trace(value);
    }
  }

  /// With the role that works each out.
  [[nodiscard]] const std::map<Value, RoleNumber>& scalars() const { return scalars_; }

 private:
  struct Origin {
    const Op* op = nullptr;
    /// Which of a branch's or a loop's results, or -1 for an index.
    std::ptrdiff_t result = -1;
  };

  void note_origins(const Op& op) {
    for (std::ptrdiff_t i = 0; i < std::ssize(op.results); ++i) origins_[op.results[i]] = {&op, i};
    if (op.code != Opcode::loop && op.code != Opcode::branch) return;
    for (const Block& block : op.blocks) {
      for (const Op& inner : block.ops) parents_[&inner] = &op;
      for (std::ptrdiff_t i = 0; i < std::ssize(block.arguments); ++i)
        origins_[block.arguments[i]] = {&op, i - 1};
    }
  }

  void need_control(const Op& op) {
    const auto parent = parents_.find(&op);
    if (parent != parents_.end()) need(*parent->second);
  }

  void need(const Op& op) {
    const std::size_t count = op.code == Opcode::loop ? 2 : op.operands.size();
    pending_.insert(pending_.end(), op.operands.data(), op.operands.data() + count);
    if (op.is_while) pending_.push_back(LoopView{op}.condition());
    need_control(op);
  }

  void trace(Value value) {
    constexpr int most_elements = 512;
    const auto [op, result] = origins_[value];
    if (op == nullptr) return;
    if (op->code == Opcode::share) return;
    const bool is_own =
        op->code == Opcode::dot || is_reduction(op->code) || op->is_atomic ||
        op->code == Opcode::gather ||
        (op->code == Opcode::read && op->parameter >= 0 && addressing_.is_written(op->parameter));
    if (is_own) {
      const Value source = op->operands[0];
      const bool is_small = is_reduction(op->code) && addressing_.is_addressable(source) &&
                            kernel_.shape(source).size() <= most_elements;
      scalars_[value] = is_small ? loader : consumers;
      return is_small ? need(*op) : need_control(*op);
    }
    need(*op);
    if (result < 0) return;
    if (op->code == Opcode::loop) pending_.push_back(LoopView{*op}.initial(result));
    for (const Block& block : op->blocks) pending_.push_back(block.yields[result]);
  }

  const ir::Kernel& kernel_;
  const Addressing& addressing_;
  std::vector<Origin> origins_;
  std::map<const Op*, const Op*> parents_;
  std::vector<Value> pending_;
  std::set<Value> seen_;
  std::map<Value, RoleNumber> scalars_;
};

}  // namespace

Grid share_scalars(Grid grid) {
  constexpr int depth = 32;
  Addressing addressing(grid);
  const std::map<Value, RoleNumber> scalars = Steering(grid, addressing).scalars();
  rewrite(grid.kernel, grid.program(), [&](Op& op, Builder& builder) {
    if (op.results.empty() || !scalars.contains(op.result())) return false;
    const Value shared = op.result();
    const RoleNumber owner = scalars.at(shared);
    const ir::Location location = op.location;
    if (owner == loader) {
      Replacements made;
      op.operands[0] = addressing.rematerialize(op.operands[0], builder, made);
      op.attributes.layout = grid.add(blocked_layout(32, grid.extent_of(op), 1));
    } else {
      grid.remark(location, "loads wait for this value, so they are not fetched ahead of it",
                  "a reduction of a small tile that is loaded, and not computed from a 'dot', "
                  "costs no wait");
    }
    const Value own = op.results[0] = grid.kernel.new_value_like(shared);
    builder.add(op.code) = std::move(op);
    Op& share = builder.add(Opcode::share, {own});
    share.results = {shared};
    share.attributes.buffer = grid.add(Buffer{.name = "scalars",
                                              .dtype = DType::u64,
                                              .fill = Buffer::Fill::words,
                                              .sync = Buffer::Sync::ring,
                                              .filler = owner,
                                              .depth = depth});
    return true;
  });
  return without_dead_code(std::move(grid));
}

}  // namespace kiln::codegen::cuda
