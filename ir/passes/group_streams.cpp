#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "ir/passes/passes.hpp"

namespace kiln::ir {
namespace {

void group(Block& block) {
  std::vector<Op> reads;
  std::vector<Op> rest;
  std::map<int, Value> contents;
  std::map<int, Op> unwritten;
  // Tensors that an inner block may have written, whose reads must stay behind it.
  std::set<int> pinned;
  for (Op& op : block.ops) {
    const int tensor = op.parameter;
    if (op.code == Opcode::stream_write) {
      contents[tensor] = op.operands[1];
      unwritten[tensor] = std::move(op);
    } else if (op.code == Opcode::stream_read && contents.contains(tensor)) {
      rest.push_back({Opcode::cast, {contents[tensor]}, op.results, {}, op.location});
    } else if (op.code == Opcode::stream_read) {
      contents[tensor] = op.result();
      (pinned.contains(tensor) ? rest : reads).push_back(std::move(op));
    } else {
      for (Block& inner : op.blocks) group(inner);
      contains(op, [&](const Op& inner) {
        if (!is_stream(inner)) return false;
        if (auto write = unwritten.extract(inner.parameter)) {
          rest.push_back(std::move(write.mapped()));
        }
        if (inner.code == Opcode::stream_write) {
          contents.erase(inner.parameter);
          pinned.insert(inner.parameter);
        }
        return false;
      });
      rest.push_back(std::move(op));
    }
  }
  block.ops = std::move(reads);
  std::move(rest.begin(), rest.end(), std::back_inserter(block.ops));
  for (auto& [tensor, write] : unwritten) block.ops.push_back(std::move(write));
}

}  // namespace

Kernel group_streams(Kernel kernel) {
  group(kernel.body);
  return kernel;
}

}  // namespace kiln::ir
