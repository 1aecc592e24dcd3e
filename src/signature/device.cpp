#include "src/signature/device.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "src/signature/spelling.hpp"

namespace kiln::signature {
namespace {

/// In the order of Device::Kind.
constexpr auto device_kind_names = std::to_array<std::string_view>({"cpu", "cuda"});

}  // namespace

std::string describe(Device device) {
  const std::string_view kind = device_kind_names.at(static_cast<std::size_t>(device.kind));
  return is_host(device) ? std::string(kind) : fmt::format("{}:{}", kind, device.index);
}

std::optional<Device> read_device(std::string_view name) {
  const std::size_t colon = name.find(':');
  const auto* kind = std::ranges::find(device_kind_names, name.substr(0, colon));
  if (kind == device_kind_names.end()) return std::nullopt;
  Device device{static_cast<Device::Kind>(kind - device_kind_names.begin())};
  if (colon == std::string_view::npos) return device;
  device.index = read_number<int>(name.substr(colon + 1)).value_or(-1);
  return device.index >= 0 && !is_host(device) ? std::optional(device) : std::nullopt;
}

}  // namespace kiln::signature
