#include "src/runtime/buffer.hpp"

#include "kiln/detail/internal_error.hpp"

namespace kiln::runtime {

void Buffer::transfer(OpenDevice::Direction direction, void* to, const void* from,
                      std::size_t bytes) const {
  detail::expect(bytes <= size_, "a copy is larger than its buffer");
  if (bytes == 0) return;
  const OpenDevice& device = *data_.get_deleter().device;
  const auto scope = device.make_current();
  device.copy(direction, to, from, bytes, nullptr);
  device.wait(nullptr);
}

}  // namespace kiln::runtime
