#include "ir/derivatives/single_assignment.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "ir/distinct_indices.hpp"
#include "ir/limits.hpp"

namespace kiln::ir::derivatives {
namespace {

/// An operation, and the blocks round it from the outside in.
struct Site {
  const Op* op;
  std::vector<std::pair<const Op*, const Block*>> path;
};

class AssignmentChecker {
 public:
  AssignmentChecker(const Kernel& kernel, const Declarations& declarations)
      : kernel_(kernel),
        declarations_(declarations),
        dependences_(kernel),
        indices_(kernel, dependences_) {}

  std::set<const Op*> run() {
    Site around{};
    visit(kernel_.body, around);
    return by_block_;
  }

 private:
  void visit(const Block& block, Site& site) {
    for (const Op& op : block.ops) {
      site.op = &op;
      if (const DeclaredPass* pass = declarations_.pass_of(op)) {
        visit_declared(*pass, site);
        continue;
      }
      if (op.code == Opcode::load) read(op.parameter, site);
      if (op.code == Opcode::store) write(op.parameter, site);
      for (const Block& inner : op.blocks) {
        site.path.emplace_back(&op, &inner);
        visit(inner, site);
        site.path.pop_back();
      }
    }
  }

  void visit_declared(const DeclaredPass& pass, const Site& site) {
    for (const auto& link : pass.links) {
      if (link.is_result) write(link.tensor, site);
    }
    walk(site.op->blocks[0], [&](const Op& inner) {
      if (inner.code == Opcode::load) reads_[inner.parameter].push_back(site);
    });
  }

  /// The position in both paths at which they part.
  static std::size_t fork_of(const Site& a, const Site& b) {
    return std::ranges::mismatch(a.path, b.path).in1 - a.path.begin();
  }

  static bool are_in_other_arms(const Site& a, const Site& b) {
    const std::size_t fork = fork_of(a, b);
    return fork < std::min(a.path.size(), b.path.size()) &&
           a.path[fork].first == b.path[fork].first;
  }

  /// The indices of the stage and the loops among the first `count` blocks round a site.
  static std::vector<Value> positions(const Site& site, std::size_t count,
                                      bool is_by_block = false) {
    std::vector<Value> result;
    for (const auto& [owner, block] : std::span(site.path).first(count)) {
      std::span<const Value> own = block->arguments;
      if (owner->code == Opcode::each && is_by_block) own = own.last(1);
      if (owner->code != Opcode::grid && !own.empty()) own = own.first(1);
      result.insert(result.end(), own.begin(), own.end());
    }
    return result;
  }

  /// Whether no call runs both.
  [[nodiscard]] bool are_alternatives(const Site& a, const Site& b) const {
    return are_in_other_arms(a, b) &&
           dependences_[a.path[fork_of(a, b)].first->operands[0]].is_constant();
  }

  [[noreturn]] void refuse_update(int tensor, const Site& write, const Site& read) const {
    fail(write.op->location,
         fmt::format("'{}' is written here, so its derivative cannot read what was read at {}",
                     kernel_.parameters[tensor].name, read.op->location.to_string()),
         "keep the value in a variable, or write it to other scratch");
  }

  void count_pair(const Site& site) {
    if (++pairs_ <= limits::access_pairs) return;
    fail(site.op->location,
         fmt::format("a derivative allows at most {} pairs of accesses to tensors that are written",
                     limits::access_pairs));
  }

  void read(int tensor, const Site& site) {
    if (!kernel_.parameters[tensor].is_written) return;
    for (const Site& earlier : writes_[tensor]) {
      count_pair(site);
      if (!positions(site, fork_of(site, earlier)).empty() && !are_alternatives(site, earlier))
        refuse_update(tensor, earlier, site);
    }
    reads_[tensor].push_back(site);
  }

  void write(int tensor, const Site& site) {
    for (const Site& earlier : reads_[tensor]) {
      count_pair(site);
      if (!are_alternatives(site, earlier)) refuse_update(tensor, site, earlier);
    }
    if (is_real(kernel_, kernel_.parameters[tensor].type)) {
      if (!is_written_once(site)) refuse_overwrite(tensor, site, site);
      for (const Site& earlier : writes_[tensor]) {
        count_pair(site);
        if (!are_apart(earlier, site)) refuse_overwrite(tensor, site, earlier);
      }
    }
    writes_[tensor].push_back(site);
  }

  [[noreturn]] void refuse_overwrite(int tensor, const Site& site, const Site& earlier) const {
    fail(site.op->location,
         fmt::format("this may overwrite an element of '{}', so its gradient cannot be told",
                     kernel_.parameters[tensor].name),
         &site == &earlier
             ? "add to it with 'atomic_add'; or, if no index repeats, say so with 'distinct(index)'"
             : fmt::format("it is also written at {}", earlier.op->location.to_string()));
  }

  bool is_written_once(const Site& site) {
    const Op& op = *site.op;
    if (op.code != Opcode::store) return true;
    if (op.is_atomic) return true;
    const DistinctIndices::Access access = indices_.access_of(op);
    if (!indices_.differ_within_tile(access)) return false;
    if (indices_.agree_on(access, access, positions(site, site.path.size()))) return true;
    const auto parts_elements = [&](const auto& around) {
      return !is_stage(*around.first) && !dependences_.of_control(*around.first).is_uniform();
    };
    if (dependences_.of_all(op.operands).on(Dependence::element) ||
        std::ranges::any_of(site.path, parts_elements)) {
      return false;
    }
    by_block_.insert(&op);
    return indices_.agree_on(access, access, positions(site, site.path.size(), true));
  }

  bool are_apart(const Site& earlier, const Site& later) {
    const Op& last = *later.op;
    const bool is_alike = earlier.op->is_atomic && earlier.op->combiner == last.combiner;
    const bool joins = last.is_atomic && (last.combiner == Opcode::add || is_alike);
    if (joins || are_alternatives(earlier, later)) return true;
    if (earlier.op->code != Opcode::store || later.op->code != Opcode::store) return false;
    const DistinctIndices::Access a = indices_.access_of(*earlier.op);
    const DistinctIndices::Access b = indices_.access_of(*later.op);
    return indices_.are_alternatives(a, b) || indices_.never_meet(a, b) ||
           (are_in_other_arms(earlier, later) &&
            indices_.agree_on(a, b, positions(later, fork_of(earlier, later))));
  }

  const Kernel& kernel_;
  const Declarations& declarations_;
  Dependences dependences_;
  DistinctIndices indices_;
  std::map<int, std::vector<Site>> reads_, writes_;
  std::set<const Op*> by_block_;
  std::size_t pairs_ = 0;
};

}  // namespace

std::set<const Op*> check_single_assignment(const Kernel& kernel,
                                            const Declarations& declarations) {
  return AssignmentChecker(kernel, declarations).run();
}

}  // namespace kiln::ir::derivatives
