#include "tests/random/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "src/runtime/inspect.hpp"

namespace kiln::test {
namespace {

using ir::Scalar;

/// A store just outside a tensor lands here, and shows as a difference.
constexpr std::size_t margin = 64;

/// Owns what a call's arguments borrow.
class Call {
 public:
  Call(const Trial& trial, void* memory, Device device) : memory_(memory), device_(device) {
    for (const Given& given : trial.arguments) {
      std::vector<Value>& values = lists_.emplace_back();
      for (const Given::Item& item : given.items) {
        values.push_back(std::visit([&](const auto& held) { return value_of(held); }, item));
      }
      arguments_.emplace_back(given.name, given.is_list ? Value(values) : values.front());
    }
  }

  [[nodiscard]] Kernel::Arguments arguments() const { return arguments_; }

 private:
  static Value value_of(std::monostate /*absent*/) { return {}; }
  static Value value_of(Scalar scalar) {
    if (ir::is_float(scalar.dtype)) return scalar.to_double();
    if (ir::is_signed(scalar.dtype)) return static_cast<std::int64_t>(scalar.to_integer());
    return scalar.bits;
  }
  Value value_of(const View& view) { return tensors_.emplace_back(view.tensor(memory_, device_)); }

  void* memory_;
  Device device_;
  std::deque<Tensor> tensors_;
  std::deque<std::vector<Value>> lists_;
  std::vector<Argument> arguments_;
};

std::string difference_in(const View& view, const Bytes& expected, const Bytes& actual) {
  const std::size_t size = size_of(view.dtype);
  for (std::size_t at = view.begin; at < view.end; at += size) {
    if (std::equal(&expected[at], &expected[at] + size, &actual[at])) continue;
    const Scalar wanted = Scalar::load(view.dtype, &expected[at]);
    const Scalar got = Scalar::load(view.dtype, &actual[at]);
    if (std::isnan(wanted.to_double()) && std::isnan(got.to_double())) continue;
    return fmt::format("{}[{}] with strides [{}], at offset {}: {} ({:#x}) instead of {} ({:#x})",
                       name_of(view.dtype), fmt::join(view.shape, ","),
                       fmt::join(view.strides, ","),
                       static_cast<std::int64_t>(at / size - view.origin / size), got.to_string(),
                       got.bits, wanted.to_string(), wanted.bits);
  }
  return {};
}

}  // namespace

Tensor View::tensor(void* memory, Device device) const {
  return Tensor(static_cast<std::byte*>(memory) + origin, dtype, shape, device)
      .with_strides(strides);
}

View Trial::allocate(DType dtype, const Shape& shape, Shape strides, int shift) {
  const Tensor dense(nullptr, dtype, shape);
  if (strides.empty()) strides.assign(dense.strides().begin(), dense.strides().end());
  std::int64_t before = shift;
  std::int64_t after = 1;
  for (std::size_t axis = 0; dense.size() > 0 && axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? before : after) += std::abs(strides[axis]) * (shape[axis] - 1);
  }
  const std::size_t begin = memory.size();
  const std::size_t origin = begin + margin + before * size_of(dtype);
  memory.resize((origin + after * size_of(dtype)) / margin * margin + 2 * margin);
  return {dtype, shape, std::move(strides), begin, memory.size(), origin};
}

Bytes Trial::run(const Kernel& kernel, const Backend& backend) const {
  const Memory copy = backend.upload(memory);
  kernel(Call(*this, copy.data(), backend.device()).arguments());
  return copy.download<std::byte>();
}

void Trial::compile(const Kernel& kernel, std::string_view gpu_target) const {
  Bytes unread = memory;
  runtime::precompile(kernel, Call(*this, unread.data(), Device::cuda()).arguments(), gpu_target);
}

std::string Trial::difference(const Bytes& expected, const Bytes& actual) const {
  if (expected == actual) return {};
  for (const Given& given : arguments) {
    for (std::size_t member = 0; member < given.items.size(); ++member) {
      const View* view = std::get_if<View>(&given.items[member]);
      const std::string what = view != nullptr ? difference_in(*view, expected, actual) : "";
      if (!what.empty()) return fmt::format("'{}', member {}, {}", given.name, member, what);
    }
  }
  return {};
}

}  // namespace kiln::test
