// Runs a kernel as it was written, with no pass in between. It defines what a kernel means, and
// it reports what compiled code lets by: a bad index, a failed `assert`, a race, unwritten scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/kernel.hpp"

namespace kiln::ir {

/// What one parameter is bound to. All memory is the host's.
struct BoundArgument {
  bool is_present = false;
  /// A scalar's bits, in the parameter's type.
  std::uint64_t bits = 0;
  std::byte* data = nullptr;
  /// An axis that repeats has its full size here, and stride 0.
  std::vector<std::int64_t> shape, strides;
  /// Bit k is set if axis k repeats.
  unsigned repeats = 0;
};

/// One member of a list, or the whole of any other call.
struct BoundMember {
  std::vector<DType> types;
  std::vector<BoundArgument> arguments;
  std::vector<std::int64_t> dimensions;
  /// Ends the message of a failed `require`: " (member 3)" in a list.
  std::string label;
  /// If the kernel has a grid: what ir::with_shapes makes of it for this member.
  const Kernel* shaped = nullptr;
};

using PrintSink = std::function<void(std::string_view)>;
/// Called before each operation. It may throw, to end a long run.
using Poll = void (*)();

/// Throws ArgumentError for a failed `require`, and Error, at its source line, for any other fault.
void interpret(const Kernel& kernel, std::span<const BoundMember> members, const PrintSink& print,
               Poll poll = nullptr);

}  // namespace kiln::ir
