#include "src/runtime/cpu/device.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "codegen/cpu/image.hpp"
#include "src/runtime/cpu/launch.hpp"
#include "src/runtime/cpu/thread_pool.hpp"

namespace kiln::runtime::cpu {
namespace {

class LoadedImage final : public LoadedCode {
 public:
  explicit LoadedImage(std::string_view binary) : image_(binary) {}

  [[nodiscard]] LoadedFunction function(const codegen::Launch& launch,
                                        int /*index*/) const override {
    return {image_.function(launch.function)};
  }

 private:
  codegen::Image image_;
};

class Host final : public OpenDevice {
 public:
  Host(int max_threads, std::optional<codegen::Target> target)
      : max_threads_(max_threads), target_(target) {}

  [[nodiscard]] DeviceDescription describe() const override {
    const int threads = available_threads();
    return {.id = Device::cpu(),
            .model = "CPU",
            .target = target_ ? *target_ : codegen::Target::host_cpu(),
            .processors = max_threads_ > 0 ? std::min(threads, max_threads_) : threads};
  }

  [[nodiscard]] std::unique_ptr<LoadedCode> load(std::string_view binary) const override {
    return std::make_unique<LoadedImage>(binary);
  }

  [[nodiscard]] std::optional<std::string> request_features(
      const codegen::Plan& plan) const override {
    if (!plan.uses_amx || codegen::request_amx()) return std::nullopt;
    return "Linux refused this process AMX, as it does if a thread has a small sigaltstack; "
           "kernels run as on x86-64-v4";
  }

  [[nodiscard]] void* allocate(std::size_t bytes) const override {
    void* memory = std::malloc(bytes);
    if (memory == nullptr)
      throw DeviceError(fmt::format("cannot allocate {} bytes on the CPU", bytes));
    return memory;
  }

  void free(void* memory) const noexcept override { std::free(memory); }

  std::uint64_t launch(Job& job, const CallOptions& options) override {
    return cpu::launch(job, options.workspace, max_threads_);
  }

  void track(void* /*stream*/, std::function<void(Waiter)> hand_over) const override {
    hand_over([] {});
  }

  [[nodiscard]] std::unique_ptr<Scope> make_current() const override { return nullptr; }

  void copy(Direction /*direction*/, void* to, const void* from, std::size_t bytes,
            void* /*stream*/) const override {
    constexpr std::size_t piece = std::size_t{1} << 18;
    const auto pieces = static_cast<std::int64_t>((bytes + piece - 1) / piece);
    parallel_for(pieces, max_threads_, [&](std::int64_t first, std::int64_t last) {
      const std::size_t begin = static_cast<std::size_t>(first) * piece;
      const std::size_t end = std::min(static_cast<std::size_t>(last) * piece, bytes);
      std::memcpy(static_cast<std::byte*>(to) + begin, static_cast<const std::byte*>(from) + begin,
                  end - begin);
    });
  }

  void wait(void* /*stream*/) const override {}
  void wait_for_all_streams() const override {}
  [[nodiscard]] bool is_capturing(void* /*stream*/) const override { return false; }
  Seconds time(const std::function<void()>& work) const override { return wall_time(work); }

 private:
  /// 0 for as many as the process may use.
  int max_threads_;
  std::optional<codegen::Target> target_;
};

}  // namespace

std::unique_ptr<OpenDevice> open(const Options& options, int /*index*/) {
  return std::make_unique<Host>(options.threads, std::nullopt);
}

std::unique_ptr<OpenDevice> open_as(const Options& options, codegen::Target target) {
  return std::make_unique<Host>(options.threads, target);
}

}  // namespace kiln::runtime::cpu
