#include "src/runtime/cuda/buffer.hpp"

#include <fmt/format.h>

#include <bit>
#include <utility>

#include "kiln/detail/internal_error.hpp"

namespace kiln::runtime::cuda {

Buffer::Buffer(const Driver& driver, int device, std::size_t bytes)
    : driver_(&driver), device_(device), size_(bytes) {
  const DeviceScope scope(driver, device);
  if (bytes == 0) return;
  CUdeviceptr address = 0;
  driver.check(driver.cuMemAlloc(&address, bytes),
               fmt::format("allocating {} bytes on cuda:{}", bytes, device));
  data_ = std::bit_cast<void*>(address);
}

Buffer::Buffer(Buffer&& other) noexcept
    : driver_(other.driver_),
      device_(other.device_),
      size_(std::exchange(other.size_, 0)),
      data_(std::exchange(other.data_, nullptr)) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(driver_, other.driver_);
  std::swap(device_, other.device_);
  std::swap(size_, other.size_);
  std::swap(data_, other.data_);
  return *this;
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  try {
    const DeviceScope scope(*driver_, device_);
    driver_->cuMemFree(std::bit_cast<CUdeviceptr>(data_));
  } catch (const DeviceError&) {
    // After a fork or a fatal fault there is no context, and its memory has gone with it.
  }
}

void Buffer::upload(std::span<const std::byte> bytes) const {
  detail::expect(bytes.size() <= size_, "an upload is larger than its buffer");
  if (bytes.empty()) return;
  const DeviceScope scope(*driver_, device_);
  const auto address = std::bit_cast<CUdeviceptr>(data_);
  driver_->check(driver_->cuMemcpyHtoDAsync(address, bytes.data(), bytes.size(), nullptr),
                 "copying to the GPU");
  driver_->check(driver_->cuStreamSynchronize(nullptr), "waiting for the GPU");
}

void Buffer::download(std::span<std::byte> bytes) const {
  detail::expect(bytes.size() <= size_, "a download is larger than its buffer");
  if (bytes.empty()) return;
  const DeviceScope scope(*driver_, device_);
  const auto address = std::bit_cast<CUdeviceptr>(data_);
  driver_->check(driver_->cuMemcpyDtoHAsync(bytes.data(), address, bytes.size(), nullptr),
                 "copying from the GPU");
  driver_->check(driver_->cuStreamSynchronize(nullptr), "waiting for the GPU");
}

}  // namespace kiln::runtime::cuda
