#include "src/runtime/devices.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <span>

#include "src/runtime/cpu/device.hpp"
#include "src/runtime/cuda/device.hpp"

namespace kiln::runtime {
namespace {

struct DeviceKind {
  Device::Kind kind;
  codegen::Target::Kind target;
  std::unique_ptr<OpenDevice> (*open)(const Options&, int index);
  std::vector<Finding> (*diagnose)(const Options&);
};

/// The CPU is first, and the others follow in order of preference.
constexpr std::array device_kinds{
    DeviceKind{Device::Kind::cpu, codegen::Target::Kind::cpu, cpu::open, cpu::diagnose},
    DeviceKind{Device::Kind::cuda, codegen::Target::Kind::cuda, cuda::open, cuda::diagnose},
};

}  // namespace

std::unique_ptr<OpenDevice> open_device(const Options& options, Device device) {
  const auto* row = std::ranges::find(device_kinds, device.kind, &DeviceKind::kind);
  if (row == device_kinds.end()) throw DeviceError("a tensor is on a device of no known kind");
  return row->open(options, device.index);
}

std::unique_ptr<OpenDevice> open_default_device(const Options& options) {
  for (const DeviceKind& row : std::span(device_kinds).subspan(1)) {
    try {
      std::unique_ptr<OpenDevice> device = row.open(options, 0);
      // One that another process holds for itself is listed, but cannot be started.
      static_cast<void>(device->make_current());
      return device;
    } catch (const DeviceError&) {
      continue;
    }
  }
  return device_kinds.front().open(options, 0);
}

Device device_for(const codegen::Target& target) {
  return {std::ranges::find(device_kinds, target.kind, &DeviceKind::target)->kind};
}

std::vector<Finding> diagnose_devices(const Options& options) {
  std::vector<Finding> findings;
  for (const DeviceKind& row : device_kinds)
    std::ranges::move(row.diagnose(options), std::back_inserter(findings));
  return findings;
}

Devices::~Devices() {
  for (const Node* node = newest_; node != nullptr;) node = std::unique_ptr<const Node>(node)->next;
}

OpenDevice& Devices::open(Device device) {
  for (Node* node = newest_.load(std::memory_order_acquire); node != nullptr; node = node->next) {
    if (node->id == device) return *node->device;
  }
  return add(device, open_device(options_, device));
}

void Devices::use_cpu_target(codegen::Target target) {
  add(Device::cpu(), cpu::open_as(options_, target));
}

// Threads that race may open one device twice, which is harmless.
OpenDevice& Devices::add(Device id, std::unique_ptr<OpenDevice> device) {
  auto* node = new Node{id, std::move(device)};
  while (!newest_.compare_exchange_weak(node->next, node)) {
  }
  return *node->device;
}

std::optional<std::string> Devices::take_failure() {
  for (Node* node = newest_.load(std::memory_order_acquire); node != nullptr; node = node->next) {
    if (auto failure = node->device->take_failure()) return failure;
  }
  return std::nullopt;
}

void Devices::raise_reported_failure() {
  if (const auto failure = take_failure()) throw ArgumentError(*failure);
}

}  // namespace kiln::runtime
