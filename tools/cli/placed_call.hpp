#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "src/runtime/buffer.hpp"
#include "tools/cli/call.hpp"
#include "tools/cli/memory.hpp"
#include "tools/cli/processor.hpp"

namespace kiln::cli {

/// A call's tensors in memory, and the arguments that refer to them. The Call and the
/// Processor must outlive it.
class PlacedCall {
 public:
  /// Reads or generates every tensor. Two placements of one call start with the same bytes.
  PlacedCall(const Call& call, const Processor& processor);
  PlacedCall(const PlacedCall&) = delete;
  PlacedCall& operator=(const PlacedCall&) = delete;
  ~PlacedCall() = default;

  /// Enough to compile: only scalars on the host get data, since a constant's value is in the key.
  static PlacedCall without_data(const Call& call, Device device) { return {call, device}; }

  [[nodiscard]] Kernel::Arguments arguments() const { return arguments_; }

  /// Brings what a GPU wrote to where `bytes_of` sees it.
  void download() const;
  [[nodiscard]] std::span<const std::byte> bytes_of(const Member& member) const;

 private:
  PlacedCall(const Call& call, Device device);

  void allocate(const Call& call, bool scalars_only);
  void load_members(int threads) const;
  void bind(const Call& call, std::byte* base, Device device);
  Value value_of(const Operand& operand, std::byte* base, Device device);

  /// One block of memory holds every tensor, on the host and again on the GPU.
  std::map<const Member*, std::size_t> offsets_;
  HostMemory host_;
  std::optional<runtime::Buffer> gpu_;

  std::deque<std::vector<Tensor>> tensors_;
  std::deque<std::vector<Value>> scalar_lists_;
  std::vector<Argument> arguments_;
};

}  // namespace kiln::cli
