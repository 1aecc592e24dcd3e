#include "tests/support/backend.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "kiln/detail/internal_error.hpp"

namespace kiln::test {
namespace {

const runtime::cuda::Driver& driver() {
  static const auto& opened = runtime::cuda::Driver::open(Options::from_environment().libcuda);
  return opened;
}

Options options_for(Backend::Kind kind, const TemporaryFolder& cache) {
  Options options = Options::from_environment();
  options.cache_dir = cache.path();
  options.interpret = kind == Backend::Kind::interpreter;
  return options;
}

}  // namespace

Memory::Memory(Device device, std::span<const std::byte> bytes)
    : device_(device), size_(bytes.size()) {
  if (device.kind == Device::Kind::cuda) {
    gpu_.emplace(driver(), device.index, size_);
  } else {
    host_ = std::make_unique<std::byte[]>(size_);
  }
  write(bytes);
}

Tensor Memory::tensor(DType dtype) const {
  return tensor(dtype, {static_cast<std::int64_t>(size_ / size_of(dtype))});
}

Tensor Memory::tensor(DType dtype, const std::vector<std::int64_t>& shape,
                      std::int64_t offset) const {
  return {static_cast<std::byte*>(data()) + offset * size_of(dtype), dtype, shape, device_};
}

void Memory::write(std::span<const std::byte> bytes) const {
  if (gpu_) return gpu_->upload(bytes);
  detail::expect(bytes.size() <= size_, "an upload is larger than its memory");
  std::copy(bytes.begin(), bytes.end(), host_.get());
}

void Memory::read(std::span<std::byte> bytes) const {
  if (gpu_) return gpu_->download(bytes);
  detail::expect(bytes.size() <= size_, "a download is larger than its memory");
  std::copy_n(host_.get(), bytes.size(), bytes.begin());
}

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
      return driver().device_count() > 0;
    } catch (const DeviceError& error) {
      const std::string_view why = error.what();
      fmt::print("skipped: every run on a GPU: {}\n", why.substr(0, why.find('\n')));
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
