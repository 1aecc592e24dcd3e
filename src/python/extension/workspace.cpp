#include "src/python/extension/workspace.hpp"

#include <fmt/format.h>

#include <string>

#include "kiln/error.hpp"
#include "src/python/extension/dlpack.hpp"
#include "src/signature/device.hpp"

namespace kiln::python {

Workspace::~Workspace() {
  if (memory_ != nullptr && memory_->deleter != nullptr) memory_->deleter(memory_);
}

void* Workspace::allocate(std::size_t bytes) {
  auto size = static_cast<std::int64_t>(bytes);
  DLTensor wanted{
      .device = to_dlpack(device_), .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  std::string reason;
  const auto set_reason = [](void* to, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(to) = message;
  };
  if (exchange_.managed_tensor_allocator(&wanted, &memory_, &reason, set_reason) != 0) {
    throw DeviceError(fmt::format("cannot allocate {} bytes of workspace on {}: {}", bytes,
                                  signature::describe(device_), reason));
  }
  return static_cast<char*>(memory_->dl_tensor.data) + memory_->dl_tensor.byte_offset;
}

}  // namespace kiln::python
