#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "ir/scalar.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test {

/// A tensor of any float dtype on a back end, written and read as f64.
class Array {
 public:
  Array(const Backend& backend, DType dtype, const std::vector<double>& values)
      : dtype_(dtype), memory_(backend.upload(encode(dtype, values))) {}

  [[nodiscard]] Tensor tensor() const { return memory_.tensor(dtype_); }
  [[nodiscard]] Tensor scalar(std::int64_t index = 0) const {
    return memory_.tensor(dtype_, {}, index);
  }
  [[nodiscard]] Tensor slice(std::int64_t first, std::int64_t size) const {
    return memory_.tensor(dtype_, {size}, first);
  }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::vector<std::byte> bytes() const { return memory_.download<std::byte>(); }

  [[nodiscard]] std::vector<double> values() const {
    const std::vector<std::byte> stored = bytes();
    std::vector<double> result(stored.size() / size_of(dtype_));
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] = ir::Scalar::load(dtype_, &stored[i * size_of(dtype_)]).to_double();
    }
    return result;
  }

 private:
  static std::vector<std::byte> encode(DType dtype, const std::vector<double>& values) {
    std::vector<std::byte> result(values.size() * size_of(dtype));
    for (std::size_t i = 0; i < values.size(); ++i) {
      ir::Scalar::from_double(dtype, values[i]).store(&result[i * size_of(dtype)]);
    }
    return result;
  }

  DType dtype_;
  Memory memory_;
};

/// Two whole chunks and a ragged third.
inline constexpr std::size_t sample_size = 4133;

inline std::vector<double> sample(unsigned seed, double low = -1, double high = 1) {
  std::mt19937 random(seed);
  std::vector<double> values(sample_size);
  for (double& value : values) value = std::uniform_real_distribution(low, high)(random);
  return values;
}

}  // namespace kiln::test
