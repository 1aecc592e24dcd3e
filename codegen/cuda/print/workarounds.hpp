// Where ptxas must be told, or must not be told, something that the schedule implies.
#pragma once

#include <set>

#include "codegen/cuda/schedule/editing.hpp"

namespace kiln::codegen::cuda {

class Workarounds {
 public:
  explicit Workarounds(const Grid& grid);

  /// What follows from a value stays in uniform registers, where wgmma and TMA need their operands,
  /// only if ptxas sees that a warp agrees on it. A shuffle shows that. It is spent on the words
  /// that a program starts by reading, on what else steers asynchronous work, and on slots that a
  /// loop passes on to a dot.
  [[nodiscard]] bool agrees_on_result(const Op& read) const {
    return agreed_reads_.contains(&read);
  }
  [[nodiscard]] bool agrees_on_steering(const Op& control, Value value) const;
  /// It must also see that the warp stays together, which a vote on the condition of a loop of dots
  /// shows.
  [[nodiscard]] static bool votes_on(const Op& loop);
  [[nodiscard]] bool agrees_on_slot(Value variable) const { return dot_slots_.contains(variable); }

  /// NVRTC works out all that follows from a thread's number once, at the kernel's start, where it
  /// takes registers from every loop. So that number is hidden from it anew in each program,
  /// and before a loop of dots.
  [[nodiscard]] bool renews_thread_before(const Op& loop) const;

  /// ptxas 13.0 gives two dots the same registers for left factors of any shapes, even when one
  /// of them was filled before their loop and is needed in the next iteration. It does so unless
  /// the loop writes that one again, so the loop must seem to.
  [[nodiscard]] bool must_seem_to_write_left(const Op& dot) const {
    return endangered_.contains(&dot);
  }
  /// A dot that starts from 0 ignores its registers. But if a pending dot passes undefined ones on
  /// to the next, ptxas copies them, and serializes the two.
  [[nodiscard]] bool must_define_sum(const Op& dot) const {
    return addends_.contains(dot.result());
  }

  /// Whether the dot's left factor is in registers that its own loop fills.
  [[nodiscard]] bool has_fresh_left(Value left) const { return fresh_.contains(left); }

 private:
  void find_divergent(const Block& block);
  void find_endangered(const Op& loop);

  const Grid& grid_;
  std::set<const Op*> agreed_reads_, endangered_;
  std::set<Value> divergent_, dot_slots_, fresh_, addends_;
};

}  // namespace kiln::codegen::cuda
