// A kernel's text with everything that one call passes to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/scalar.hpp"
#include "tests/support/backend.hpp"

namespace kiln::test {

using Bytes = std::vector<std::byte>;
using Shape = std::vector<std::int64_t>;

/// A tensor in Trial::memory. It owns the bytes from `begin` to `end`, with its gaps and margins.
struct View {
  DType dtype;
  Shape shape, strides;
  std::size_t begin = 0, end = 0;
  /// Where the element with all indices 0 lies.
  std::size_t origin = 0;

  [[nodiscard]] Tensor tensor(void* memory, Device device) const;
};

struct Given {
  using Item = std::variant<std::monostate, ir::Scalar, View>;

  std::string name;
  bool is_list = false;
  std::vector<Item> items;
};

struct Trial {
  std::string name;
  std::string text;
  std::vector<Given> arguments;
  Bytes memory;

  /// Adds a dense tensor of zeros, or with `strides` a strided one, `shift` elements off alignment.
  View allocate(DType dtype, const Shape& shape, Shape strides = {}, int shift = 0);

  /// The memory after a call to `kernel`, which was made from `text` by this back end.
  [[nodiscard]] Bytes run(const Kernel& kernel, const Backend& backend) const;
  /// Needs no GPU.
  void compile(const Kernel& kernel, std::string_view gpu_target) const;

  /// The first element that differs, in words, or nothing. Any NaN equals any other.
  [[nodiscard]] std::string difference(const Bytes& expected, const Bytes& actual) const;
};

}  // namespace kiln::test
