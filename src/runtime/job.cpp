#include "src/runtime/job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "kiln/error.hpp"

namespace kiln::runtime {
namespace {

using Kind = ir::Input::Kind;

}  // namespace

std::uint64_t Job::derive(const ir::Kernel& kernel, const ir::Input& input,
                          std::size_t member) const {
  const std::span<const signature::Bound> arguments = call.arguments(member);
  // The outer axes that a binary has and its call lacks are of size 1.
  const auto merged_axis = [&] {
    const Variant& variant = *variants[call.members[member].group];
    return input.axis + variant.specialization.strided_rank - variant.binary->strided_rank();
  };
  switch (input.kind) {
    case Kind::merged_size: return merged_axis() < 0 ? 1 : call.merged_size(member, merged_axis());
    case Kind::stride: {
      if (kernel.parameters[input.index].is_erased)
        return merged_axis() < 0 ? 0 : call.merged_stride(member, input.index, merged_axis());
      const Tensor& tensor = *arguments[input.index].tensor;
      return tensor.shape()[input.axis] == 1 ? 0 : tensor.strides()[input.axis];
    }
    case Kind::is_last_member: return is_last_member_ ? 1 : 0;
    case Kind::member: return call.is_list ? member : ~std::uint64_t{0};
    case Kind::extent: return arguments[input.index].tensor->shape()[input.axis];
    case Kind::processors: return variants.front()->processors;
    case Kind::argument:
    case Kind::dimension:
    case Kind::counter:
    case Kind::slots:
    case Kind::member_partials:
    case Kind::partials:
    case Kind::partial_count: break;
  }
  return 0;
}

[[gnu::noinline]] void Job::run_host_program(const ir::Kernel& kernel, const Binary& binary,
                                             std::size_t member) {
  registers_serial_ = 0;
  if (const auto failure = binary.compute(registers_.data())) {
    throw ArgumentError(fmt::format("{}: {}{}", kernel.name, *failure,
                                    call.is_list ? fmt::format(" (member {})", member) : ""));
  }
  registers_serial_ = binary.serial();
}

void Job::fill_record(const ir::Kernel& kernel, const Binary& binary, std::size_t member,
                      std::uint64_t* record) {
  const std::span<const signature::Bound> arguments = call.arguments(member);
  const std::span<const std::int64_t> dimensions = call.dimensions(member);
  const auto fetch = [&](const ir::Input& input) -> std::uint64_t {
    const auto index = static_cast<std::size_t>(input.index);
    // The parameters past the arguments are scratch, which the workspace gives an address later.
    if (input.kind == Kind::argument) return index < arguments.size() ? arguments[index].bits : 0;
    return input.kind == Kind::dimension ? dimensions[index] : derive(kernel, input, member);
  };
  const codegen::Plan& plan = binary.plan();
  signature::grow_to(registers_, plan.host.registers + 1);
  std::uint64_t* const registers = registers_.data();
  std::uint64_t changes = registers_serial_ ^ binary.serial();
  for (const ir::Input& input : plan.host.inputs) {
    const std::uint64_t word = fetch(input);
    changes |= std::exchange(registers[input.value], word) ^ word;
  }
  if (changes != 0) run_host_program(kernel, binary, member);
  for (const ir::Value value : plan.computed) *record++ = registers[value];
  for (const ir::Input& input : plan.inputs) *record++ = fetch(input);
}

void Job::interleave_steps() {
  grouped_steps_.swap(steps_);
  steps_.clear();
  for (int number = 0; steps_.size() < grouped_steps_.size(); ++number) {
    for (const bool has_checks : {true, false}) {
      for (const Step& step : grouped_steps_) {
        if (step.launch.number == number && step.launch.checks.empty() != has_checks)
          steps_.push_back(step);
      }
    }
  }
}

void Job::fill_records(const ir::Kernel& kernel) {
  std::size_t stride = 0;
  bool needs_workspace = false;
  for (const Variant* variant : variants) {
    stride = std::max(stride, variant->binary->plan().record_size());
    needs_workspace |= variant->binary->needs_workspace();
  }
  const std::span<const signature::Member> members = call.members;
  record_stride_ = stride;
  signature::grow_to(words_, stride * members.size());
  signature::grow_to(in_group_order_, members.size());
  steps_.clear();
  std::size_t filled = 0;
  for (std::size_t group = 0; const Variant* variant : variants) {
    const std::size_t first = filled;
    for (std::size_t member = 0; member < members.size(); ++member) {
      if (members[member].group != group) continue;
      std::uint64_t* record = words_.data() + stride * member;
      in_group_order_[filled++] = record;
      is_last_member_ = filled == members.size();
      fill_record(kernel, *variant->binary, member, record);
    }
    const auto records = std::span(in_group_order_).subspan(first, filled - first);
    auto function = variant->functions.begin();
    for (const codegen::Launch& launch : variant->binary->plan().launches)
      steps_.push_back({launch, *function++, records});
    ++group;
  }
  if (variants.size() > 1) interleave_steps();
  workspace_size_ = verdict_ = 0;
  if (!needs_workspace) return;
  kernel_name_ = kernel.name;
  count_partials();
  plan_waves();
  workspace_size_ = lay_out_workspace(0);
}

}  // namespace kiln::runtime
