// A call whose arguments have been checked against a kernel's parameters.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "ir/specialization.hpp"
#include "kiln/argument.hpp"
#include "src/signature/conflict.hpp"
#include "src/signature/overlap.hpp"

namespace kiln::signature {

/// Gives `items` at least `count` of them. Shrinking it would make the next call clear them again.
template <typename Item>
void grow_to(std::vector<Item>& items, std::size_t count) {
  if (items.size() < count) [[unlikely]]
    items.resize(count);
}

struct Bound {
  /// Also set for a scalar that lives on the GPU.
  const Tensor* tensor = nullptr;
  /// The tensor's address, or else a host scalar's bits in the parameter's type.
  std::uint64_t bits = 0;
};

struct Member {
  /// An index into Call::groups.
  std::uint32_t group = 0;
  /// Where its strided layout starts in Call::merged.
  std::uint32_t merged = 0;
};

/// Binding a call into one that was used before allocates nothing, once its vectors have grown.
struct Call {
  Device device;
  bool is_list = false;
  /// A call without lists has one.
  std::vector<Member> members;
  /// The distinct specializations are the first `group_count`.
  std::vector<ir::Specialization> groups;
  std::size_t group_count = 0;

  std::size_t parameter_count = 0, dimension_count = 0;
  std::vector<Bound> all_arguments;
  std::vector<std::int64_t> all_dimensions;
  /// For each strided member: the sizes of its merged axes, then each parameter's strides.
  std::vector<std::int64_t> merged;
  std::vector<Footprint> all_footprints;
  std::size_t footprint_count = 0;
  ConflictSearch conflicts;
  /// The views that stand for tensors which lack optional axes.
  std::deque<Tensor> widened;
  std::size_t widened_count = 0;

  [[nodiscard]] std::span<const Bound> arguments(std::size_t member) const {
    return {all_arguments.data() + member * parameter_count, parameter_count};
  }
  [[nodiscard]] std::span<const std::int64_t> dimensions(std::size_t member) const {
    return {all_dimensions.data() + member * dimension_count, dimension_count};
  }
  [[nodiscard]] const ir::Specialization& specialization(std::size_t member) const {
    return groups[members[member].group];
  }
  [[nodiscard]] std::int64_t merged_size(std::size_t member, int axis) const {
    return merged[members[member].merged + axis];
  }
  [[nodiscard]] std::int64_t merged_stride(std::size_t member, int parameter, int axis) const {
    return merged_size(member, (parameter + 1) * specialization(member).strided_rank + axis);
  }
};

}  // namespace kiln::signature
