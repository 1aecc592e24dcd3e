#include "ir/accumulators.hpp"

#include <fmt/format.h>

#include <map>
#include <set>
#include <utility>

#include "ir/emitter.hpp"
#include "ir/evaluate.hpp"

namespace kiln::ir {
namespace {

bool is_access(const Op& op) { return op.code == Opcode::load || op.code == Opcode::store; }

/// With the combiner whose identity each starts from.
std::map<int, Opcode> accumulators_of(const Kernel& kernel) {
  std::set<int> reached;
  std::map<int, Opcode> accumulators;
  walk(kernel.body, [&](const Op& op) {
    // A grid may read, after a first write, elements which that has left out.
    if (op.code == Opcode::grid) {
      walk(op.blocks[0], [&](const Op& inner) {
        if (inner.code != Opcode::load || reached.contains(inner.parameter)) return;
        const Parameter& tensor = kernel.parameters[inner.parameter];
        if (tensor.kind != Parameter::Kind::scratch && !tensor.is_read)
          accumulators.emplace(inner.parameter, Opcode::add);
      });
    }
    if (!is_access(op)) return;
    const Parameter& tensor = kernel.parameters[op.parameter];
    const bool is_first = reached.insert(op.parameter).second;
    const bool uses_old_contents = op.is_atomic || (is_first && op.code == Opcode::load);
    if (tensor.kind == Parameter::Kind::scratch ? is_first && op.is_atomic
                                                : !tensor.is_read && uses_old_contents) {
      accumulators.emplace(op.parameter, op.combiner);
    }
    // The two may be alternatives, so the earlier one's start cannot be taken to serve both.
    const auto start = accumulators.find(op.parameter);
    if (!op.is_atomic || start == accumulators.end() || start->second == op.combiner) return;
    fail(op.location,
         fmt::format("'{}' has no contents at first, and 'atomic_{}' needs it to start from "
                     "another value than its earlier use does",
                     tensor.name, info(op.combiner).name),
         "use 'inout', or scratch that an earlier stage has written");
  });
  return accumulators;
}

void add_clearing(Kernel& kernel, int parameter, Opcode combiner, Location where) {
  Emitter out(kernel, kernel.body.ops, where);
  out.when(kernel.parameters[parameter].is_optional ? out.present(parameter) : no_value,
           [&](Emitter& present) {
             if (combiner == Opcode::add) return present.clear(parameter);
             // A cast saturates, so the infinities serve integers too.
             present.fill(parameter, present.constant(identity_of(combiner, DType::f64)));
           });
}

}  // namespace

void clear_accumulators(Kernel& kernel) {
  std::map<int, Opcode> pending = accumulators_of(kernel);
  if (pending.empty()) return;
  for (Op& op : std::exchange(kernel.body.ops, {})) {
    contains(op, [&](const Op& inner) {
      if (!is_access(inner)) return false;
      if (const auto entry = pending.extract(inner.parameter))
        add_clearing(kernel, inner.parameter, entry.mapped(), inner.location);
      return false;
    });
    kernel.body.ops.push_back(std::move(op));
  }
}

}  // namespace kiln::ir
