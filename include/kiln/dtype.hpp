// The element types of tensors and of the kernel language.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace kiln {

enum class DType : std::uint8_t {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  /// float8_e4m3fn in PyTorch and JAX: it reaches 448, and has NaN but no infinity.
  f8e4m3,
  /// float8_e5m2: it reaches 57344, and has both.
  f8e5m2,
};

namespace detail {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

inline constexpr std::array<DTypeInfo, 15> dtype_table{{{"bool", 1},
                                                        {"i8", 1},
                                                        {"i16", 2},
                                                        {"i32", 4},
                                                        {"i64", 8},
                                                        {"u8", 1},
                                                        {"u16", 2},
                                                        {"u32", 4},
                                                        {"u64", 8},
                                                        {"f16", 2},
                                                        {"bf16", 2},
                                                        {"f32", 4},
                                                        {"f64", 8},
                                                        {"f8e4m3", 1},
                                                        {"f8e5m2", 1}}};

}  // namespace detail

/// The type's name in the kernel language, such as "bf16".
constexpr std::string_view name_of(DType dtype) {
  return detail::dtype_table[static_cast<std::size_t>(dtype)].name;
}

/// The size of one element in bytes.
constexpr std::size_t size_of(DType dtype) {
  return detail::dtype_table[static_cast<std::size_t>(dtype)].size;
}

}  // namespace kiln
