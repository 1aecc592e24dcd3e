#include "src/runtime/tune/rehearsal.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/scalar.hpp"
#include "src/runtime/inspect.hpp"
#include "src/runtime/interrupt.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "src/signature/overlap.hpp"

namespace kiln::runtime::tune {
namespace {

constexpr std::string_view distance_text = R"(
kernel distance<T: any>(got: T[*n], wanted: T[*n], result: out f64[2]) {
  each i in n {
    let a, b = f64(got[i]), f64(wanted[i])
    let agree = got[i] == wanted[i] or is_nan(a) and is_nan(b)
    reduce gap = max(select(agree, 0, max(abs(a - b), 1e-300)))
    reduce size = max(select(is_finite(b), abs(b), 0))
  }
  result[0], result[1] = gap, size
})";

constexpr std::string_view spoil_text = R"(
kernel spoil<T: any>(x: out T[*n]) {
  each i in n { x[i] = T(f32(nan)) }
})";

}  // namespace

Rehearsal::Rehearsal(const Kernel& reference, Kernel::Arguments arguments,
                     const signature::Call& call, const Runtime& judge, const OpenDevice& device)
    : device_(device), distance_(judge.parse(distance_text)), spoil_(judge.parse(spoil_text)) {
  device.wait_for_all_streams();
  const std::vector<ParameterInfo> parameters = parameters_of(reference);
  const std::span<const signature::Bound> bound = call.arguments(0);
  for (Argument argument : arguments) {
    const auto* given = std::get_if<const Tensor*>(&detail::variant_of(argument.value));
    const auto found = given != nullptr
                           ? std::ranges::find(bound, *given, &signature::Bound::tensor)
                           : bound.end();
    if (found != bound.end()) {
      const Tensor& tensor = **given;
      const Tensor& working = allocate_like(tensor);
      copy(tensor, working);
      argument.value = working;
      tolerance_ = std::max(tolerance_, tile_tolerance(tensor.dtype()));
      if (const ParameterInfo& parameter = parameters[found - bound.begin()]; parameter.is_written)
        outputs_.push_back(
            {parameter.name, parameter.is_read, &tensor, &working, &allocate_like(tensor)});
    }
    arguments_.push_back(argument);
  }
  verdict_ = &allocate_like({nullptr, DType::f64, {2}, call.device});
  reset_outputs();
  reference(arguments_);
  device.wait_for_all_streams();
  Access::of(reference).engine().devices.raise_failure();
  for (const Output& output : outputs_) copy(*output.working, *output.expected);

  constexpr Seconds shortest_sample = std::chrono::milliseconds(3);
  repeats_ = static_cast<int>(std::clamp(shortest_sample / time(reference), 1.0, 100.0));
}

// It keeps the strides and the alignment, which are in the key.
const Tensor& Rehearsal::allocate_like(const Tensor& tensor) {
  constexpr std::uintptr_t alignment = 256;
  if (tensor.size() == 0) return tensor;
  const signature::Footprint span = signature::footprint_of(tensor);
  const std::size_t bytes = span.end - span.begin + alignment;
  auto* start = static_cast<std::byte*>(buffers_.emplace_back(device_, bytes).data());
  start += (span.begin - reinterpret_cast<std::uintptr_t>(start)) % alignment;
  start += reinterpret_cast<std::uintptr_t>(tensor.data()) - span.begin;
  return tensors_.emplace_back(Tensor(start, tensor.dtype(), tensor.shape(), tensor.device())
                                   .with_strides(tensor.strides()));
}

void Rehearsal::copy(const Tensor& from, const Tensor& to) const {
  if (from.size() == 0) return;
  const signature::Footprint span = signature::footprint_of(from);
  const std::uintptr_t lead = reinterpret_cast<std::uintptr_t>(from.data()) - span.begin;
  device_.copy(OpenDevice::Direction::within_device, static_cast<std::byte*>(to.data()) - lead,
               static_cast<std::byte*>(from.data()) - lead, span.end - span.begin, nullptr);
}

// The caller's `out` tensor may hold the right result already, which would hide a missed write.
void Rehearsal::reset_outputs() const {
  for (const Output& output : outputs_) {
    if (output.is_read) {
      copy(*output.given, *output.working);
    } else {
      spoil_({*output.working});
    }
  }
}

std::string Rehearsal::fault_of(const Kernel& candidate) const {
  reset_outputs();
  candidate(arguments_);
  for (const Output& output : outputs_) {
    distance_({*output.working, *output.expected, *verdict_});
    std::array<double, 2> result{};
    device_.copy(OpenDevice::Direction::to_host, result.data(), verdict_->data(), sizeof result,
                 nullptr);
    device_.wait(nullptr);
    const auto [gap, size] = result;
    const DType dtype = output.given->dtype();
    const double largest = std::max(size, 0.0);
    const double margin = tolerance_ * largest + rounding_margin(dtype, largest);
    if (gap <= (ir::is_float(dtype) ? margin : 0)) continue;
    return fmt::format("'{}' differs from the defaults' result by {:.3g}", output.name, gap);
  }
  return {};
}

Seconds Rehearsal::time(const Kernel& candidate) const {
  throw_if_interrupted();
  candidate(arguments_);
  const auto calls = [&] {
    for (int i = 0; i < repeats_; ++i) candidate(arguments_);
  };
  return device_.time(calls) / repeats_;
}

}  // namespace kiln::runtime::tune
