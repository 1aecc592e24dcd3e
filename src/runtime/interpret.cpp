#include "src/runtime/interpret.hpp"

#include <algorithm>
#include <optional>

#include "ir/evaluate.hpp"
#include "ir/interpreter/interpreter.hpp"
#include "ir/passes/pipeline.hpp"
#include "src/runtime/interrupt.hpp"
#include "src/signature/device.hpp"

namespace kiln::runtime {
namespace {

/// A copy on the host of the device's memory that a call touches.
class Mirror {
 public:
  Mirror(const OpenDevice& device, const ir::Kernel& kernel, const signature::Call& call,
         void* stream)
      : device_(device), scope_(device.make_current()), stream_(stream) {
    if (device.is_capturing(stream)) {
      throw DeviceError(
          "the interpreter runs on the host, which a CUDA graph cannot capture; unset "
          "KILN_INTERPRET");
    }
    std::vector<signature::Footprint> footprints = call.all_footprints;
    footprints.resize(call.footprint_count);
    std::sort(footprints.begin(), footprints.end(), signature::starts_before);
    // Views that interleave share a region, or one would undo the other.
    for (const signature::Footprint& footprint : footprints) {
      if (regions_.empty() || footprint.begin >= regions_.back().end)
        regions_.push_back({footprint.begin});
      regions_.back().end = std::max(regions_.back().end, footprint.end);
      regions_.back().is_written |= kernel.parameters[footprint.parameter].is_written;
    }
    for (Region& region : regions_) {
      region.bytes.resize(region.end - region.begin);
      device.copy(OpenDevice::Direction::to_host, region.bytes.data(), region.on_device(),
                  region.bytes.size(), stream);
    }
    device.wait(stream);
  }

  std::byte* on_host(const Tensor& tensor) {
    if (tensor.size() == 0) return nullptr;
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
    Region& region = *std::partition_point(regions_.begin(), regions_.end(),
                                           [&](const Region& r) { return r.end <= address; });
    return region.bytes.data() + (address - region.begin);
  }

  void write_back() const {
    for (const Region& region : regions_) {
      if (!region.is_written) continue;
      device_.copy(OpenDevice::Direction::to_device, region.on_device(), region.bytes.data(),
                   region.bytes.size(), stream_);
    }
    device_.wait(stream_);
  }

 private:
  struct Region {
    std::uintptr_t begin = 0, end = 0;
    bool is_written = false;
    std::vector<std::byte> bytes;

    [[nodiscard]] void* on_device() const { return reinterpret_cast<void*>(begin); }
  };

  const OpenDevice& device_;
  std::unique_ptr<OpenDevice::Scope> scope_;
  void* stream_;
  std::vector<Region> regions_;
};

void view_tensor(const ir::Parameter& parameter, const Tensor& tensor,
                 std::span<const std::int64_t> dimensions, ir::BoundArgument& view) {
  view.shape.assign(tensor.shape().begin(), tensor.shape().end());
  view.strides.assign(tensor.strides().begin(), tensor.strides().end());
  for (std::size_t i = 0; i < parameter.axes.size(); ++i) {
    const ir::Axis& axis = parameter.axes[i];
    if (!axis.broadcasts || view.shape[i] != 1) continue;
    view.shape[i] = axis.dimension < 0 ? axis.size : dimensions[axis.dimension];
    view.strides[i] = 0;
    view.repeats |= 1U << i;
  }
}

ir::BoundMember bind_member(const ir::Kernel& kernel, const signature::Call& call, std::size_t m,
                            Mirror* mirror) {
  const ir::Specialization& specialization = call.specialization(m);
  const std::span<const std::int64_t> dimensions = call.dimensions(m);
  ir::BoundMember member{specialization.types};
  member.dimensions.assign(dimensions.begin(), dimensions.end());
  if (call.is_list) member.label = " (member " + std::to_string(m) + ")";
  for (std::size_t i = 0; i < call.parameter_count; ++i) {
    const ir::Parameter& parameter = kernel.parameters[i];
    const auto& [tensor, bits] = call.arguments(m)[i];
    ir::BoundArgument& bound = member.arguments.emplace_back(
        ir::BoundArgument{specialization.arguments[i].is_present, bits});
    if (tensor == nullptr) continue;
    bound.data =
        mirror != nullptr ? mirror->on_host(*tensor) : static_cast<std::byte*>(tensor->data());
    if (parameter.is_tensor()) {
      view_tensor(parameter, *tensor, dimensions, bound);
    } else {
      bound.bits =
          ir::convert(ir::Scalar::load(tensor->dtype(), bound.data), parameter.type.dtype).bits;
    }
  }
  return member;
}

}  // namespace

ir::BoundMember bind_on_host(const ir::Kernel& kernel, const signature::Call& call) {
  return bind_member(kernel, call, 0, nullptr);
}

void interpret(Engine& engine, const ir::Kernel& kernel, const signature::Call& call,
               void* stream) {
  std::optional<Mirror> mirror;
  if (!signature::is_host(call.device)) {
    engine.messages.warn_once(
        "KILN_INTERPRET is set, so tensors on the GPU are copied to the host and back");
    mirror.emplace(engine.devices.open(call.device), kernel, call, stream);
  }
  std::vector<ir::Kernel> shaped;
  const bool needs_key =
      kernel.is_tiled() || std::ranges::any_of(kernel.body.ops, [](const ir::Op& outer) {
        return ir::contains(outer, [](const ir::Op& op) { return ir::is_layout_query(op.code); });
      });
  for (std::size_t group = 0; needs_key && group < call.group_count; ++group) {
    ir::Specialization on_host = call.groups[group];
    for (ir::Specialization::Argument& argument : on_host.arguments) argument.on_device = false;
    shaped.push_back(ir::with_shapes(kernel, on_host));
  }
  std::vector<ir::BoundMember> members;
  for (std::size_t m = 0; m < call.members.size(); ++m) {
    members.push_back(bind_member(kernel, call, m, mirror ? &*mirror : nullptr));
    if (!shaped.empty()) members.back().shaped = &shaped[call.members[m].group];
  }
  ir::interpret(
      kernel, members, [&](std::string_view line) { engine.messages.say(line); },
      throw_if_interrupted);
  if (mirror) mirror->write_back();
}

}  // namespace kiln::runtime
