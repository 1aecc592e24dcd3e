#include "ir/interpreter/memory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "ir/evaluate.hpp"
#include "kiln/error.hpp"

namespace kiln::ir::interpreter {
namespace {

std::int64_t size_of_shape(std::span<const std::int64_t> shape) {
  if (std::ranges::count(shape, 0) > 0) return 0;
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

}  // namespace

void trap(const Op& op, std::string_view message) { throw Error(diagnostic(op.location, message)); }

Memory::Memory(const Kernel& kernel, const BoundMember& member)
    : kernel_(&kernel), tensors_(kernel.parameters.size()) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    tensors_[i].dtype = kernel.parameters[i].type.in(member.types);
    if (i < member.arguments.size()) tensors_[i].view = member.arguments[i];
  }
}

void Memory::allocate_scratch(const Op& declaration, std::vector<std::int64_t> shape) {
  Storage& tensor = tensors_[declaration.parameter];
  const std::int64_t bytes = scratch_bytes(kernel_->name, tensor.dtype, shape);
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t count = 1;
  for (std::size_t axis = shape.size(); bytes > 0 && axis-- > 0;) {
    strides[axis] = count;
    count *= shape[axis];
  }
  tensor.scratch.resize(bytes);
  tensor.is_written.resize(count);
  tensor.view = {true, 0, tensor.scratch.data(), std::move(shape), std::move(strides)};
}

std::int64_t Memory::offset_of(const Op& op, std::span<const WideInt> indices) const {
  const Parameter& parameter = kernel_->parameters[op.parameter];
  const BoundArgument& view = tensors_[op.parameter].view;
  if (!view.is_present) refuse_absent_tensor(*kernel_, op);
  std::int64_t offset = 0;
  if (parameter.is_erased) {
    if (indices[0] < 0 || indices[0] >= size_of_shape(view.shape)) {
      trap(op, fmt::format("index [{}] is outside '{}', which has {} elements", indices[0],
                           parameter.name, size_of_shape(view.shape)));
    }
    auto rest = static_cast<std::int64_t>(indices[0]);
    for (std::size_t axis = view.shape.size(); axis-- > 0; rest /= view.shape[axis]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    return offset;
  }
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    if (indices[axis] < 0 || indices[axis] >= view.shape[axis]) {
      trap(op, fmt::format("index [{}] is outside '{}', whose shape is [{}]",
                           fmt::join(indices, ", "), parameter.name, fmt::join(view.shape, ", ")));
    }
    offset += static_cast<std::int64_t>(indices[axis]) * view.strides[axis];
  }
  return offset;
}

bool Memory::locate(const Op& op, std::span<WideInt> indices) const {
  const BoundArgument& view = tensors_[op.parameter].view;
  if (!view.is_present) refuse_absent_tensor(*kernel_, op);
  if (kernel_->parameters[op.parameter].is_erased)
    return indices[0] >= 0 && indices[0] < size_of_shape(view.shape);
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    if ((view.repeats >> axis & 1) != 0) indices[axis] = 0;
  }
  return std::equal(indices.begin(), indices.end(), view.shape.begin(),
                    [](WideInt index, std::int64_t size) { return index >= 0 && index < size; });
}

std::uint64_t Memory::load(const Op& op, std::span<const WideInt> indices) {
  const Storage& tensor = tensors_[op.parameter];
  const std::int64_t offset = offset_of(op, indices);
  if (!tensor.is_written.empty() && !tensor.is_written[offset]) {
    trap(op, fmt::format("{}[{}] is read before anything has written it",
                         kernel_->parameters[op.parameter].name, fmt::join(indices, ", ")));
  }
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype));
  return Scalar::load(tensor.dtype, tensor.view.data + offset * size).bits;
}

void Memory::store(const Op& op, std::span<const WideInt> indices, std::uint64_t bits,
                   std::int64_t writer) {
  const Parameter& parameter = kernel_->parameters[op.parameter];
  Storage& tensor = tensors_[op.parameter];
  const std::int64_t offset = offset_of(op, indices);
  if (writer != sole_writer && !op.is_atomic) {
    const std::int64_t first = tensor.writers.try_emplace(offset, writer).first->second;
    if (first != writer) {
      trap(op, fmt::format("{}[{}] is written by both {} and {} of this stage", parameter.name,
                           fmt::join(indices, ", "), first, writer));
    }
    const auto read = tensor.readers.find(offset);
    if (read != tensor.readers.end() && read->second != writer)
      report_race(op, indices, writer, read->second);
  }
  if (op.is_atomic)
    bits = evaluator(op.combiner, tensor.dtype, tensor.dtype)(load(op, indices), bits, 0);
  if (!tensor.is_written.empty()) tensor.is_written[offset] = true;
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype));
  Scalar{tensor.dtype, bits}.store(tensor.view.data + offset * size);
}

void Memory::note_read(const Op& op, std::span<const WideInt> indices, std::int64_t reader) {
  Storage& tensor = tensors_[op.parameter];
  const std::int64_t offset = offset_of(op, indices);
  tensor.readers.try_emplace(offset, reader);
  const auto written = tensor.writers.find(offset);
  if (written != tensor.writers.end() && written->second != reader)
    report_race(op, indices, written->second, reader);
}

void Memory::report_race(const Op& op, std::span<const WideInt> indices, std::int64_t writer,
                         std::int64_t reader) const {
  trap(op, fmt::format("{}[{}] is written by program {} and read by program {}",
                       kernel_->parameters[op.parameter].name, fmt::join(indices, ", "), writer,
                       reader));
}

void Memory::synchronize() {
  for (Storage& tensor : tensors_) {
    tensor.writers.clear();
    tensor.readers.clear();
  }
}

}  // namespace kiln::ir::interpreter
