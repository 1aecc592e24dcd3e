#include "codegen/cuda/lookups.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace kiln::codegen::cuda {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

/// Each takes up to 2 KiB of shared memory.
constexpr std::size_t most_lookups = 4;

class LookupFinder {
 public:
  LookupFinder(const ir::Kernel& kernel, const Op& each) : kernel_(kernel), each_(each) {
    note(each);
    walk(each.blocks[0], [&](const Op& op) { note(op); });
  }

  [[nodiscard]] std::vector<Lookup> run() const {
    std::vector<Lookup> lookups;
    walk(each_.blocks[0], [&](const Op& op) {
      if (op.code != Opcode::read || op.parameter < 0 || written_.contains(op.parameter) ||
          kernel_.parameters[op.parameter].is_erased || lookups.size() == most_lookups) {
        return;
      }
      Lookup lookup{.read = &op};
      if (trace_operands(op, lookup) && lookup.byte != ir::no_value)
        lookups.push_back(std::move(lookup));
    });
    return lookups;
  }

 private:
  void note(const Op& op) {
    if (op.code == Opcode::write) written_.insert(op.parameter);
    for (const Value result : op.results) sources_[result] = &op;
    for (const ir::Block& block : op.blocks) {
      for (const Value argument : block.arguments) sources_[argument] = &op;
    }
  }

  bool trace_operands(const Op& op, Lookup& lookup) const {
    return std::ranges::all_of(op.operands, [&](Value value) { return trace(value, lookup); });
  }

  bool trace(Value value, Lookup& lookup) const {
    const auto found = sources_.find(value);
    if (found == sources_.end() || std::ranges::count(lookup.steps, found->second) > 0) return true;
    const Op& source = *found->second;
    if (source.code != Opcode::constant) {
      if (kernel_.dtype(value) == DType::u8) {
        if (lookup.byte == ir::no_value) lookup.byte = value;
        return lookup.byte == value && source.blocks.empty();
      }
      if (!is_arithmetic(source.code) || !trace_operands(source, lookup)) return false;
    }
    lookup.steps.push_back(&source);
    return true;
  }

  const ir::Kernel& kernel_;
  const Op& each_;
  /// Of the values that the `each` defines.
  std::map<Value, const Op*> sources_;
  std::set<int> written_;
};

}  // namespace

std::vector<Lookup> find_lookups(const ir::Kernel& kernel, const Op& each) {
  return LookupFinder(kernel, each).run();
}

}  // namespace kiln::codegen::cuda
