// All that a binary may assume about a call. The signature builder makes one; equal ones share a
// binary.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "kiln/dtype.hpp"

namespace kiln::ir {

struct Specialization {
  struct Argument {
    /// The bits of a `const` parameter.
    std::uint64_t constant = 0;
    bool is_present = false;
    /// A scalar that is a 0-d tensor on the GPU, and that tensor's dtype.
    bool on_device = false;
    DType device_dtype = DType::boolean;
    /// For a tensor that a grid reads or writes tiles of. Bit k is set if the axis k places from
    /// the last has size 1 and repeats.
    std::uint8_t repeats = 0;
    /// Its inner axis has stride 1.
    bool has_unit_stride = false;
    /// And each run along that axis starts and ends at a multiple of 16 bytes.
    bool is_aligned = false;
    /// Those two speak of the tensor with its last two axes exchanged.
    bool is_transposed = false;
    /// In place of padding, so that arguments can be compared as bytes.
    std::uint8_t unused = 0;
  };

  /// One for each type variable.
  std::vector<DType> types;
  /// One for each declared parameter.
  std::vector<Argument> arguments;
  /// One for each dimension; 0 unless it is `const`.
  std::vector<std::int64_t> dimensions;
  /// 0 when the [*n] tensors are dense in one order. Otherwise the number of axes, some perhaps of
  /// size 1, that their elements are found by.
  int strided_rank = 0;
  bool is_list = false;
  /// What `target_sm()` and its kin give. The runtime sets them, to compile.
  int sm = 0, shared_bytes = 0;
  bool has_wgmma = false;

  friend bool operator==(const Specialization& a, const Specialization& b) {
    return a.strided_rank == b.strided_rank && a.is_list == b.is_list && a.sm == b.sm &&
           a.shared_bytes == b.shared_bytes && a.has_wgmma == b.has_wgmma &&
           same_bytes(a.types, b.types) && same_bytes(a.arguments, b.arguments) &&
           same_bytes(a.dimensions, b.dimensions);
  }

 private:
  template <typename Item>
  static bool same_bytes(const std::vector<Item>& a, const std::vector<Item>& b) {
    static_assert(std::has_unique_object_representations_v<Item>);
    return a.size() == b.size() &&
           (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(Item)) == 0);
  }
};

}  // namespace kiln::ir
