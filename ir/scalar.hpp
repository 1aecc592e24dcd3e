// One value of any dtype, and sets of dtypes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/dtype.hpp"

namespace kiln::ir {

/// Wide enough for every i64 and every u64.
__extension__ using WideInt = __int128;

class DTypeSet {
 public:
  constexpr DTypeSet() = default;
  constexpr DTypeSet(std::initializer_list<DType> members) {
    for (const DType member : members) bits_ |= bit(member);
  }

  [[nodiscard]] constexpr bool contains(DType dtype) const { return (bits_ & bit(dtype)) != 0; }
  [[nodiscard]] constexpr bool contains(DTypeSet other) const { return (*this | other) == *this; }
  [[nodiscard]] std::vector<DType> members() const;
  /// As kernel text writes it: "float", or "f16 | bf16".
  [[nodiscard]] std::string spelling() const;
  /// For a message: "f16, bf16 or f32".
  [[nodiscard]] std::string listing() const;

  constexpr DTypeSet operator|(DTypeSet other) const {
    other.bits_ |= bits_;
    return other;
  }
  constexpr DTypeSet operator&(DTypeSet other) const {
    other.bits_ &= bits_;
    return other;
  }
  friend constexpr bool operator==(DTypeSet, DTypeSet) = default;

 private:
  static constexpr unsigned bit(DType dtype) { return 1U << static_cast<unsigned>(dtype); }

  unsigned bits_ = 0;
};

inline constexpr DTypeSet booleans{DType::boolean};
inline constexpr DTypeSet signed_integers{DType::i8, DType::i16, DType::i32, DType::i64};
inline constexpr DTypeSet unsigned_integers{DType::u8, DType::u16, DType::u32, DType::u64};
inline constexpr DTypeSet integers = signed_integers | unsigned_integers;
inline constexpr DTypeSet halves{DType::f16, DType::bf16};
inline constexpr DTypeSet quarters{DType::f8e4m3, DType::f8e5m2};
/// Their arithmetic is done in f32.
inline constexpr DTypeSet narrow_floats = halves | quarters;
/// The language's `float`. It leaves the 8-bit floats out, since few kernels make sense in them.
inline constexpr DTypeSet floats = halves | DTypeSet{DType::f32, DType::f64};
inline constexpr DTypeSet reals = floats | quarters;
inline constexpr DTypeSet numbers = integers | reals;
inline constexpr DTypeSet all_dtypes = numbers | booleans;

/// Of any width, 8 bits included.
constexpr bool is_float(DType dtype) { return reals.contains(dtype); }
constexpr bool is_half(DType dtype) { return halves.contains(dtype); }
constexpr bool is_quarter(DType dtype) { return quarters.contains(dtype); }
constexpr bool is_narrow_float(DType dtype) { return narrow_floats.contains(dtype); }
constexpr bool is_integer(DType dtype) { return integers.contains(dtype); }
constexpr bool is_signed(DType dtype) { return signed_integers.contains(dtype); }
constexpr int bits_of(DType dtype) { return static_cast<int>(size_of(dtype)) * 8; }

/// The range of an integer dtype or of bool.
constexpr WideInt lowest(DType dtype) {
  return is_signed(dtype) ? -(WideInt{1} << (bits_of(dtype) - 1)) : 0;
}
constexpr WideInt highest(DType dtype) {
  return dtype == DType::boolean ? 1 : lowest(dtype) + (WideInt{1} << bits_of(dtype)) - 1;
}
constexpr bool fits(WideInt value, DType dtype) {
  return lowest(dtype) <= value && value <= highest(dtype);
}

/// Whether a cast to the float dtype would do no more than round: neither overflow nor saturate.
bool is_in_range(double value, DType dtype);

std::optional<DType> dtype_named(std::string_view name);
/// A dtype's name, or "float", "int", "number" or "any".
std::optional<DTypeSet> dtype_set_named(std::string_view name);

/// Decimal or 0x text, in any locale. Gives nothing for other text, or beyond the range of f64.
std::optional<double> parse_double(std::string_view text);

struct Scalar {
  DType dtype = DType::boolean;
  /// The bytes that memory would hold, extended with zeros.
  std::uint64_t bits = 0;

  /// These convert as a cast in a kernel does.
  static Scalar from_double(DType dtype, double value);
  static Scalar from_integer(DType dtype, WideInt value);

  static Scalar load(DType dtype, const void* address);
  void store(void* address) const;

  [[nodiscard]] double to_double() const;
  /// The dtype must be an integer or bool.
  [[nodiscard]] WideInt to_integer() const;
  /// Text that reads back to the same bits, NaN payloads aside.
  [[nodiscard]] std::string to_string() const;

  friend bool operator==(const Scalar&, const Scalar&) = default;
};

}  // namespace kiln::ir
