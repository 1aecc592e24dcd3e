#include "ir/interpreter/address_space.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/interpreter/memory.hpp"

namespace kiln::ir::interpreter {

void AddressSpace::bind(int parameter, DType dtype, BoundArgument view) {
  const auto first = reinterpret_cast<std::uintptr_t>(view.data);
  Region region{.begin = first, .end = first + size_of(dtype)};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t span = (view.shape[axis] - 1) * view.strides[axis];
    (span < 0 ? region.begin : region.end) += span * size_of(dtype);
  }
  if (view.data == nullptr || std::ranges::count(view.shape, 0) > 0) region.end = region.begin;
  region.view = std::move(view);
  regions_.resize(std::max<std::size_t>(regions_.size(), parameter + 2));
  regions_[parameter + 1] = std::move(region);
}

std::uint64_t AddressSpace::allocate(int parameter, DType dtype, std::vector<std::int64_t> shape) {
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t count = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) strides[axis] = count;
  std::byte* data = allocations_.emplace_back(count * size_of(dtype), std::byte{0xff}).data();
  bind(parameter, dtype, {true, 0, data, std::move(shape), std::move(strides)});
  return reinterpret_cast<std::uintptr_t>(data);
}

void* AddressSpace::checked(const Op& op, std::uint64_t address, DType dtype) const {
  const auto holds = [&](const Region& region) {
    return region.begin <= address && address < region.end &&
           size_of(dtype) <= region.end - address;
  };
  if (op.parameter >= 0 ? !holds(regions_[op.parameter + 1])
                        : std::ranges::none_of(regions_, holds))
    trap(op, fmt::format("'{}' touches memory outside its tensor", info(op.code).name));
  return reinterpret_cast<void*>(address);
}

std::uint64_t AddressSpace::load(const Op& op, std::uint64_t address, DType dtype) const {
  return Scalar::load(dtype, checked(op, address, dtype)).bits;
}

void AddressSpace::store(const Op& op, std::uint64_t address, Scalar value) const {
  if (op.is_atomic) {
    value.bits = evaluator(op.combiner, value.dtype, value.dtype)(load(op, address, value.dtype),
                                                                  value.bits, 0);
  }
  value.store(checked(op, address, value.dtype));
}

}  // namespace kiln::ir::interpreter
