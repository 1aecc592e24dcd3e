#include "tests/support/backend.hpp"

#include "src/runtime/devices.hpp"
#include "tests/support/skips.hpp"

namespace kiln::test {
namespace {

const runtime::OpenDevice& opened(Device device) {
  static const Options options = Options::from_environment();
  // Never destroyed, since memory may be static too.
  static auto& devices = *new runtime::Devices(options);
  return devices.open(device);
}

Options options_for(Backend::Kind kind, const TemporaryFolder& cache) {
  Options options = Options::from_environment();
  options.cache_dir = cache.path();
  options.interpret = kind == Backend::Kind::interpreter;
  return options;
}

}  // namespace

Memory::Memory(Device device, std::span<const std::byte> bytes)
    : device_(device), buffer_(opened(device), bytes.size()) {
  write(bytes);
}

Tensor Memory::tensor(DType dtype) const {
  return tensor(dtype, {static_cast<std::int64_t>(size() / size_of(dtype))});
}

Tensor Memory::tensor(DType dtype, const std::vector<std::int64_t>& shape,
                      std::int64_t offset) const {
  return {static_cast<std::byte*>(data()) + offset * size_of(dtype), dtype, shape, device_};
}

void Memory::write(std::span<const std::byte> bytes) const { buffer_.upload(bytes); }

void Memory::read(std::span<std::byte> bytes) const { buffer_.download(bytes); }

Backend::Backend(Kind kind)
    : kind_(kind),
      cache_(std::make_shared<TemporaryFolder>()),
      runtime_(options_for(kind, *cache_)) {}

std::vector<Backend> Backend::all() {
  std::vector<Backend> backends = compiled();
  backends.emplace(backends.begin(), Kind::interpreter);
  return backends;
}

std::vector<Backend> Backend::compiled() {
  std::vector<Backend> backends{Backend(Kind::cpu)};
  if (has_gpu()) backends.emplace_back(Kind::gpu);
  return backends;
}

bool Backend::has_gpu() {
  static const bool found = [] {
    try {
      return opened(Device::cuda()).describe().processors > 0;
    } catch (const DeviceError& error) {
      fail_if_required("gpu", error.what());
      note_left_out("GPU", error.what());
      return false;
    }
  }();
  return found;
}

std::string_view Backend::name() const {
  if (kind_ == Kind::interpreter) return "interpreter";
  return kind_ == Kind::cpu ? "CPU" : "GPU";
}

Device Backend::device() const { return kind_ == Kind::gpu ? Device::cuda() : Device::cpu(); }

}  // namespace kiln::test
