// A specialized kernel, cut into the part that the host computes and the parts that it launches.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// One result of the stage before, which this stage completes by joining the chunks' results.
struct Total {
  Value value = no_value;
  Opcode combiner = Opcode::add;
  /// Its place among the words that each chunk left.
  int index = 0;
};

/// Says that a stage runs the function of an earlier one, whose inputs its own match in order.
struct Repetition {
  /// An index into Program::stages.
  std::size_t original = 0;
  /// For each tensor that the original reaches, the one that this stage does.
  std::map<int, int> tensors;
};

/// One launch. It uses nothing but its inputs and what its body defines.
struct Stage {
  /// Launches for different members of a list are interleaved by this number. It is odd for a
  /// parallel stage, and even for the scalar work before or after one.
  int number = 0;
  /// A parallel stage ends with its `each`. A scalar stage runs once for each member.
  Block body;
  std::vector<Value> shared_inputs, member_inputs;

  /// Where a parallel stage leaves its chunks' results, or where a scalar stage finds them.
  Value partials = no_value;
  Value partial_count = no_value;
  int words_per_chunk = 0;
  std::vector<Total> totals;
  /// Whether the last member writes what the others read, and so must run after them.
  bool writes_shared = false;
  /// Set if the stage has a `require`: the member to name when it fails. Such a stage stores to no
  /// argument, and runs before a scalar stage of the same number that does.
  Value checked_member = no_value;
  std::optional<Repetition> repetition;

  [[nodiscard]] bool is_parallel() const { return number % 2 == 1; }
  [[nodiscard]] bool has_checks() const { return checked_member != no_value; }
  /// Its `require`s. A failure names one by its position here.
  [[nodiscard]] std::vector<const Op*> checks() const {
    std::vector<const Op*> found;
    walk(body, [&](const Op& op) {
      if (op.code == Opcode::require) found.push_back(&op);
    });
    return found;
  }
  [[nodiscard]] std::ptrdiff_t number_of(const Op& check) const {
    const std::vector<const Op*> all = checks();
    return std::ranges::find(all, &check) - all.begin();
  }
  [[nodiscard]] const Op& parallel_op() const { return body.ops.back(); }
  [[nodiscard]] bool is_grid() const { return is_parallel() && parallel_op().code == Opcode::grid; }
};

struct Program {
  /// Its body is what the host computes for each member, before anything is launched.
  Kernel kernel;
  std::vector<Stage> stages;
  /// The words of workspace in which each member passes values from stage to stage.
  int slots = 0;
  bool is_list = false;
  /// As in Specialization.
  int sm = 0, shared_bytes = 0;
};

}  // namespace kiln::ir
