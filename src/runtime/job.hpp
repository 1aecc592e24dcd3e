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
  /// Returns the address at which the workspace ends.
  std::uint64_t lay_out_workspace(std::uint64_t address);
  void count_partials();

  std::vector<Step> steps_;
  std::vector<std::uint64_t> words_;
  /// The words from one member's record to the next's.
  std::size_t record_stride_ = 0;
  std::vector<const std::uint64_t*> in_group_order_;
  /// Whether the record being filled is the last to be launched.
  bool is_last_member_ = false;
  std::size_t workspace_size_ = 0;
  std::uint64_t verdict_ = 0;

  /// The host program runs again only when its binary or its inputs differ from the last time.
  std::vector<std::uint64_t> registers_;
  std::uint64_t registers_serial_ = 0;

  std::string_view kernel_name_;
  std::vector<Partials> partials_;
  std::vector<Step> grouped_steps_;
};

}  // namespace kiln::runtime
