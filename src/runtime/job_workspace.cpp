// Where a job's workspace holds what, and the waves that keep it bounded.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "ir/reduction.hpp"
#include "src/runtime/job.hpp"

namespace kiln::runtime {
namespace {

using Kind = ir::Input::Kind;

/// The scratch of one wave. It grows with the work that it takes to fill the device.
constexpr std::int64_t wave_bytes_per_processor = std::int64_t{8} << 20;

/// Takes `bytes` from `next`, which stays a multiple of 16. A large tensor starts a cache line.
std::uint64_t take(std::uint64_t& next, std::int64_t bytes) {
  if (bytes >= 1 << 16) next = (next + 127) / 128 * 128;
  return std::exchange(next, next + (bytes + 15) / 16 * 16);
}

/// The chunks of ir/reduction.hpp, of which a block may take several.
std::int64_t partials_of(const codegen::Launch& launch, const std::uint64_t* record) {
  const auto count = static_cast<std::int64_t>(record[launch.count]);
  return count > 0 ? (count - 1) / ir::reduction_chunk + 1 : 0;
}

bool has_map(const codegen::Plan& plan, const codegen::ScratchPlan& scratch) {
  return std::ranges::any_of(plan.launches, [&](const codegen::Launch& launch) {
    return std::ranges::count(launch.maps, scratch.address, &codegen::TensorMapPlan::address) > 0;
  });
}

}  // namespace

std::int64_t Job::bytes_of(const codegen::ScratchPlan& scratch, std::size_t member) {
  std::array<std::int64_t, Tensor::max_rank> shape{};
  for (std::size_t axis = 0; axis < scratch.extents.size(); ++axis)
    shape[axis] = static_cast<std::int64_t>(record_of(member)[scratch.extents[axis]]);
  const std::int64_t bytes =
      ir::scratch_bytes(kernel_name_, scratch.dtype, {shape.data(), scratch.extents.size()});
  // A TMA descriptor needs an element to point at, even in empty scratch.
  return bytes == 0 && has_map(plan_of(member), scratch) ? 16 : bytes;
}

bool Job::is_reusable(const codegen::ScratchPlan& scratch) const {
  return !spanning_before_.empty() &&
         spanning_before_[scratch.first] == spanning_before_[scratch.last + 1];
}

void Job::count_partials() {
  partials_.assign(steps_.empty() ? 0 : steps_.back().launch.number + 1, {});
  for_each_step([&](const Step& step) {
    if (!step.launch.is_parallel()) return;
    Partials& partials = partials_[step.launch.number];
    partials.words_per_chunk = step.launch.words_per_chunk;
    for (const std::uint64_t* record : step.records)
      partials.chunks += partials_of(step.launch, record);
  });
}

void Job::plan_waves() {
  wave_ends_.clear();
  spanning_before_.clear();
  const std::size_t members = call.members.size();
  if (members < 2 || steps_.empty()) return;
  spanning_before_.resize(partials_.size() + 1);
  for (const Step& step : steps_) {
    if (step.launch.spans_list) spanning_before_[step.launch.number + 1] = 1;
  }
  std::partial_sum(spanning_before_.begin(), spanning_before_.end(), spanning_before_.begin());

  const std::int64_t limit = wave_bytes_per_processor * variants.front()->processors;
  is_in_waves_.assign(partials_.size(), false);
  std::int64_t taken = 0;
  for (std::size_t position = 0; position < members; ++position) {
    const std::size_t member = member_at(position);
    std::int64_t bytes = 0;
    for (const codegen::ScratchPlan& scratch : plan_of(member).scratch) {
      if (!is_reusable(scratch)) continue;
      bytes += bytes_of(scratch, member);
      std::fill(is_in_waves_.begin() + scratch.first, is_in_waves_.begin() + scratch.last + 1,
                true);
    }
    if (taken > 0 && bytes > 0 && taken + bytes > limit) {
      wave_ends_.push_back(position);
      taken = 0;
    }
    taken += bytes;
  }
  wave_ends_.push_back(members);
  if (wave_ends_.size() > 1) split_steps_by_wave();
}

void Job::split_steps_by_wave() {
  grouped_steps_.swap(steps_);
  steps_.clear();
  const auto is_for_all = [&](const Step& step) { return !is_in_waves_[step.launch.number]; };
  for (auto next = grouped_steps_.begin(); next != grouped_steps_.end();) {
    if (is_for_all(*next)) {
      steps_.push_back(*next++);
      continue;
    }
    const std::span<const Step> run(next, std::find_if(next, grouped_steps_.end(), is_for_all));
    const std::uint64_t* const* start = in_group_order_.data();
    for (const std::size_t position : wave_ends_) {
      const std::uint64_t* const* const end = in_group_order_.data() + position;
      for (const Step& step : run) {
        const auto* const from = std::max(start, step.records.data());
        const auto* const to = std::min(end, step.records.data() + step.records.size());
        if (from < to) steps_.push_back({step.launch, step.function, {from, to}});
      }
      start = end;
    }
    next += std::ssize(run);
  }
}

void Job::place_workspace(void* workspace) {
  lay_out_workspace(reinterpret_cast<std::uintptr_t>(workspace));
}

std::uint64_t Job::lay_out_scratch(std::uint64_t base, std::uint64_t offset, std::size_t first,
                                   std::size_t end, bool reusable) {
  for (std::size_t position = first; position < end; ++position) {
    const std::size_t member = member_at(position);
    for (const codegen::ScratchPlan& scratch : plan_of(member).scratch) {
      if (is_reusable(scratch) == reusable)
        record_of(member)[scratch.address] = base + take(offset, bytes_of(scratch, member));
    }
  }
  return offset;
}

std::uint64_t Job::lay_out_workspace(std::uint64_t base) {
  std::uint64_t offset = 0;
  if (std::ranges::any_of(steps_, [](const Step& step) { return !step.launch.checks.empty(); }))
    verdict_ = base + take(offset, 8);
  for (Partials& stage : partials_) {
    // The CPU leaves the totals in the first chunk's words, even when there is no chunk.
    const std::array shape{std::max<std::int64_t>(stage.chunks, 1), stage.words_per_chunk};
    stage.next = stage.address =
        base + take(offset, ir::scratch_bytes(kernel_name_, DType::u64, shape));
  }
  counters_.count = 0;
  for (const Step& step : steps_)
    counters_.count += step.launch.has_counter ? step.records.size() : 0;
  counters_.address = base + take(offset, static_cast<std::int64_t>(4 * counters_.count));
  std::uint64_t counter = counters_.address;
  for (std::size_t member = 0; member < call.members.size(); ++member) {
    const codegen::Plan& plan = plan_of(member);
    std::uint64_t* record = record_of(member);
    std::uint64_t* word = record + plan.computed.size();
    for (const ir::Input& input : plan.inputs) {
      if (input.kind == Kind::slots) *word = base + take(offset, 8 * std::int64_t{plan.slots});
      if (input.kind == Kind::counter) *word = std::exchange(counter, counter + 4);
      if (input.kind == Kind::partials) *word = partials_[input.index].address;
      if (input.kind == Kind::partial_count) *word = partials_[input.index].chunks;
      if (input.kind == Kind::member_partials) *word = partials_[input.index].next;
      ++word;
    }
    for (const codegen::Launch& launch : plan.launches) {
      if (!launch.is_parallel()) continue;
      partials_[launch.number].next += 8 * partials_of(launch, record) * launch.words_per_chunk;
    }
  }
  offset = lay_out_scratch(base, offset, 0, call.members.size(), false);
  std::uint64_t size = offset;
  for (std::size_t first = 0; const std::size_t end : wave_ends_)
    size = std::max(size, lay_out_scratch(base, offset, std::exchange(first, end), end, true));
  return size;
}

}  // namespace kiln::runtime
