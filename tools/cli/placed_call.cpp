#include "tools/cli/placed_call.hpp"

#include <utility>

#include "src/runtime/cpu/thread_pool.hpp"
#include "src/signature/device.hpp"

namespace kiln::cli {
namespace {

void load(const Member& member, std::span<std::byte> into) {
  if (const auto* stored = std::get_if<Stored>(&member.source)) {
    stored->file->read(*stored->entry, into);
  } else {
    const auto& generated = std::get<Generated>(member.source);
    generate(generated.fill, member.type.dtype, generated.seed, into);
  }
}

}  // namespace

PlacedCall::PlacedCall(const Call& call, const Processor& processor) {
  allocate(call, /*scalars_only=*/false);
  if (processor.target().has_own_memory()) gpu_.emplace(processor.opened(), host_.bytes().size());
  load_members(processor.threads());
  if (gpu_) gpu_->upload(host_.bytes());
  bind(call, gpu_ ? static_cast<std::byte*>(gpu_->data()) : host_.bytes().data(),
       processor.device());
}

PlacedCall::PlacedCall(const Call& call, Device device) {
  if (signature::is_host(device)) {
    allocate(call, /*scalars_only=*/true);
    load_members(/*threads=*/1);
  }
  bind(call, host_.bytes().data(), device);
}

void PlacedCall::download() const {
  if (gpu_) gpu_->download(host_.bytes());
}

std::span<const std::byte> PlacedCall::bytes_of(const Member& member) const {
  return host_.bytes().subspan(offsets_.at(&member), member.byte_size());
}

void PlacedCall::allocate(const Call& call, bool scalars_only) {
  std::size_t size = 0;
  for (const Operand& operand : call.operands) {
    if (scalars_only && operand.parameter.is_tensor) continue;
    for (const Member& member : operand.members) {
      offsets_[&member] = size;
      if (__builtin_add_overflow(size, HostMemory::round_up(member.byte_size()), &size)) {
        throw Error("the tensors take more bytes than 64 bits can count");
      }
    }
  }
  host_ = HostMemory(size);
}

void PlacedCall::load_members(int threads) const {
  const std::vector<std::pair<const Member*, std::size_t>> places(offsets_.begin(), offsets_.end());
  runtime::cpu::parallel_for(std::ssize(places), threads,
                             [&](std::int64_t first, std::int64_t last) {
                               for (const auto& [member, offset] :
                                    std::span(places.begin() + first, places.begin() + last)) {
                                 load(*member, host_.bytes().subspan(offset, member->byte_size()));
                               }
                             });
}

void PlacedCall::bind(const Call& call, std::byte* base, Device device) {
  for (const Operand& operand : call.operands) {
    arguments_.emplace_back(operand.parameter.name, value_of(operand, base, device));
  }
}

Value PlacedCall::value_of(const Operand& operand, std::byte* base, Device device) {
  if (!operand.numbers.empty())
    return operand.is_list ? Value(operand.numbers) : operand.numbers.front();
  if (operand.members.empty()) return std::nullopt;

  std::vector<Tensor>& tensors = tensors_.emplace_back();
  for (const Member& member : operand.members) {
    const auto offset = offsets_.find(&member);
    tensors.push_back(
        member.tensor(offset == offsets_.end() ? nullptr : base + offset->second, device));
  }
  if (!operand.is_list) return tensors.front();
  if (operand.parameter.is_tensor) return tensors;
  return scalar_lists_.emplace_back(tensors.begin(), tensors.end());
}

}  // namespace kiln::cli
