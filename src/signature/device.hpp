// What a call can tell of a device without opening it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kiln/tensor.hpp"

namespace kiln::signature {

/// Whether the host can read its memory. Every other device has its own, and a stream.
constexpr bool is_host(Device device) { return device.kind == Device::Kind::cpu; }

/// "cpu" or "cuda:1"
std::string describe(Device device);
/// Takes what `describe` gives, and a kind's name alone for its first device.
std::optional<Device> read_device(std::string_view name);

}  // namespace kiln::signature
