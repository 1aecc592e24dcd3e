// One call on its way to a device: its binaries, and each member's record (see codegen/plan.hpp).
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"
#include "src/runtime/variants.hpp"
#include "src/signature/call.hpp"

namespace kiln::runtime {

/// The members that share a binary, at one stage.
struct Step {
  const codegen::Launch& launch;
  const LoadedFunction& function;
  std::span<const std::uint64_t* const> records;
};

inline std::int64_t chunks_of(const codegen::Launch& launch, const std::uint64_t* record) {
  const auto count = static_cast<std::int64_t>(record[launch.count]);
  const int shift = __builtin_ctzll(launch.chunk);
  return count > 0 ? ((count - 1) >> shift) + 1 : 0;
}

/// A thread keeps one and uses it again, so that a warm call allocates nothing.
class Job {
 public:
  signature::Call call;
  /// One for each of the call's groups.
  std::vector<const Variant*> variants;
  /// Room for a launcher to work in.
  std::vector<std::uint64_t> buffer;

  /// Runs the host programs. Throws ArgumentError if a `require` fails for any member.
  void fill_records(const ir::Kernel& kernel);
  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }
  /// Puts the workspace's addresses into the records.
  void place_workspace(void* workspace);

  /// The address of a word of workspace if any step has checks, and otherwise 0.
  [[nodiscard]] std::uint64_t verdict() const { return verdict_; }

  /// The u32 counters of all members and stages, which lie side by side.
  struct Counters {
    std::uint64_t address = 0;
    std::size_t count = 0;
  };
  [[nodiscard]] const Counters& counters() const { return counters_; }

  /// In the order in which they must run.
  template <typename Visitor>
  void for_each_step(const Visitor& visit) const {
    for (const Step& step : steps_) visit(step);
  }

 private:
  /// The chunks' results of one stage, over all members.
  struct Partials {
    std::int64_t chunks = 0, words_per_chunk = 0;
    std::uint64_t address = 0, next = 0;
  };

  /// For the inputs that are neither arguments nor dimensions.
  [[nodiscard]] std::uint64_t derive(const ir::Kernel& kernel, const ir::Input& input,
                                     std::size_t member) const;
  [[gnu::always_inline]] inline void fill_record(const ir::Kernel& kernel, const Binary& binary,
                                                 std::size_t member, std::uint64_t* record);
  void run_host_program(const ir::Kernel& kernel, const Binary& binary, std::size_t member);
  /// Puts the steps of several groups in the order of their stages.
  void interleave_steps();

  // job_workspace.cpp
  [[nodiscard]] std::uint64_t* record_of(std::size_t member) {
    return words_.data() + record_stride_ * member;
  }
  [[nodiscard]] const codegen::Plan& plan_of(std::size_t member) const {
    return variants[call.members[member].group]->binary->plan();
  }
  [[nodiscard]] std::size_t member_at(std::size_t position) const {
    return (in_group_order_[position] - words_.data()) / record_stride_;
  }
  [[nodiscard]] std::int64_t bytes_of(const codegen::ScratchPlan& scratch, std::size_t member);
  /// Whether no stage that spans the list runs while the scratch is in use.
  [[nodiscard]] bool is_reusable(const codegen::ScratchPlan& scratch) const;
  void count_partials();
  /// Cuts a list whose scratch is large into waves, which take turns at the same memory.
  void plan_waves();
  void split_steps_by_wave();
  /// Returns the workspace's size.
  std::uint64_t lay_out_workspace(std::uint64_t base);
  /// Places the scratch of the members at those positions, either the reusable or the rest.
  std::uint64_t lay_out_scratch(std::uint64_t base, std::uint64_t offset, std::size_t first,
                                std::size_t end, bool reusable);

  std::vector<Step> steps_;
  std::vector<std::uint64_t> words_;
  /// The words from one member's record to the next's.
  std::size_t record_stride_ = 0;
  std::vector<const std::uint64_t*> in_group_order_;
  /// Whether the record being filled is the last to be launched.
  bool is_last_member_ = false;
  std::size_t workspace_size_ = 0;
  std::uint64_t verdict_ = 0;
  Counters counters_;
  /// For each stage number, how many stages before it span the list.
  std::vector<int> spanning_before_;
  /// Where each wave ends in `in_group_order_`.
  std::vector<std::size_t> wave_ends_;

  /// The host program runs again only when its binary or its inputs differ from the last time.
  std::vector<std::uint64_t> registers_;
  std::uint64_t registers_serial_ = 0;

  std::string_view kernel_name_;
  std::vector<Partials> partials_;
  std::vector<Step> grouped_steps_;
  std::vector<bool> is_in_waves_;
};

}  // namespace kiln::runtime
