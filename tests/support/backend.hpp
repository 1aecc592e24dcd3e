// Lets one test body run on every back end:
//
//   for (const Backend& backend : Backend::all()) {
//     INFO(backend.name());
//     const Memory x = backend.upload(std::vector{1.0F, 2.0F});
//     backend.runtime().parse(text)({x.tensor(DType::f32)});
//     CHECK(x.download<float>() == std::vector{2.0F, 4.0F});
//   }
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/kiln.hpp"
#include "src/runtime/buffer.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test {

/// Bytes on a back end's device, aligned to 16. Like a pointer, a const Memory can be written.
class Memory {
 public:
  Memory(Device device, std::span<const std::byte> bytes);

  [[nodiscard]] void* data() const { return buffer_.data(); }
  [[nodiscard]] std::size_t size() const { return buffer_.size(); }

  /// All of the memory, as one axis.
  [[nodiscard]] Tensor tensor(DType dtype) const;
  /// A dense tensor that starts `offset` elements in.
  [[nodiscard]] Tensor tensor(DType dtype, const std::vector<std::int64_t>& shape,
                              std::int64_t offset = 0) const;

  /// Both copy at the start of the memory, after the work on the default stream.
  void write(std::span<const std::byte> bytes) const;
  void read(std::span<std::byte> bytes) const;

  template <typename T>
  void upload(const std::vector<T>& values) const {
    write(std::as_bytes(std::span(values)));
  }

  template <typename T>
  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> values(size() / sizeof(T));
    read(std::as_writable_bytes(std::span(values)));
    return values;
  }

 private:
  Device device_;
  runtime::Buffer buffer_;
};

/// A runtime with an empty cache folder of its own. Copies share both.
class Backend {
 public:
  enum class Kind : std::uint8_t { interpreter, cpu, gpu };

  explicit Backend(Kind kind);

  /// The interpreter, the CPU, and the GPU where there is one.
  static std::vector<Backend> all();
  /// The same without the interpreter.
  static std::vector<Backend> compiled();
  /// Where there is none, it says so and why, or throws if KILN_TEST_REQUIRE asks for one.
  static bool has_gpu();

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }

  template <typename T>
  [[nodiscard]] Memory upload(const std::vector<T>& values) const {
    return {device(), std::as_bytes(std::span(values))};
  }

  template <typename T>
  [[nodiscard]] Memory zeros(std::size_t count) const {
    return upload(std::vector<T>(count));
  }

 private:
  Kind kind_;
  std::shared_ptr<const TemporaryFolder> cache_;
  Runtime runtime_;
};

}  // namespace kiln::test
