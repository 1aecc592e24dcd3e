// A description of memory that the host owns. Kiln never allocates, copies or frees a tensor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "kiln/detail/export.hpp"
#include "kiln/dtype.hpp"

namespace kiln {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }

  friend constexpr bool operator==(Device, Device) = default;
};

class KILN_EXPORT Tensor {
 public:
  static constexpr std::size_t max_rank = 16;

  /// A dense, row-major tensor. An empty shape makes a 0-d tensor, which also serves as a scalar.
  /// Throws ArgumentError for a negative size, too many axes, or more bytes than an int64 counts.
  Tensor(void* data, DType dtype, std::span<const std::int64_t> shape, Device device = {});
  Tensor(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {})
      : Tensor(data, dtype, std::span(shape), device) {}

  /// The same memory with other strides. They count elements, and may be zero or negative.
  [[nodiscard]] Tensor with_strides(std::span<const std::int64_t> strides) const;
  [[nodiscard]] Tensor with_strides(std::initializer_list<std::int64_t> strides) const {
    return with_strides(std::span(strides));
  }

  /// The same tensor, refused by any parameter that a kernel writes.
  [[nodiscard]] Tensor read_only() const;

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::span<const std::int64_t> shape() const { return {shape_.data(), rank_}; }
  [[nodiscard]] std::span<const std::int64_t> strides() const { return {strides_.data(), rank_}; }
  /// The number of elements.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Whether the elements lie in row-major order with no gaps.
  [[nodiscard]] bool is_contiguous() const { return contiguous_; }
  [[nodiscard]] bool is_writable() const { return writable_; }

 private:
  void* data_;
  std::int64_t size_ = 1;
  Device device_;
  DType dtype_;
  std::uint8_t rank_ = 0;
  bool contiguous_ = true;
  bool writable_ = true;
  std::array<std::int64_t, max_rank> shape_{};
  std::array<std::int64_t, max_rank> strides_{};
};

}  // namespace kiln
