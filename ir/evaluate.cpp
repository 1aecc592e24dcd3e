#include "ir/evaluate.hpp"

#include <bit>
#include <cmath>
#include <concepts>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ir/half.hpp"
#include "ir/quarter.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::ir {
namespace {

using Bits = std::uint64_t;

template <typename T>
concept Half = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

template <typename T>
concept Quarter = std::same_as<T, Float8<DType::f8e4m3>> || std::same_as<T, Float8<DType::f8e5m2>>;

/// Narrow floats come out as the f32 in which their arithmetic is done.
template <typename T>
auto get(Bits bits) {
  T value{};
  std::memcpy(&value, &bits, sizeof value);
  if constexpr (Half<T> || Quarter<T>) {
    return value.widen();
  } else {
    return value;
  }
}

template <typename T, typename From>
Bits put(From from) {
  T value{};
  if constexpr (Half<T>) {
    value = T::nearest(static_cast<float>(from));
  } else if constexpr (Quarter<T>) {
    value = T::nearest(static_cast<double>(from));
  } else {
    value = static_cast<T>(from);
  }
  Bits bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

template <typename Visitor>
Evaluator with_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::boolean: return visit(bool{});
    case DType::i8: return visit(std::int8_t{});
    case DType::i16: return visit(std::int16_t{});
    case DType::i32: return visit(std::int32_t{});
    case DType::i64: return visit(std::int64_t{});
    case DType::u8: return visit(std::uint8_t{});
    case DType::u16: return visit(std::uint16_t{});
    case DType::u32: return visit(std::uint32_t{});
    case DType::u64: return visit(std::uint64_t{});
    case DType::f16: return visit(Float16{});
    case DType::bf16: return visit(BFloat16{});
    case DType::f32: return visit(float{});
    case DType::f64: return visit(double{});
    case DType::f8e4m3: return visit(Float8<DType::f8e4m3>{});
    case DType::f8e5m2: return visit(Float8<DType::f8e5m2>{});
  }
  return nullptr;
}

template <typename From, typename To>
Bits cast(Bits bits, Bits /*unused*/, Bits /*unused*/) {
  const auto value = get<From>(bits);
  if constexpr (!std::integral<From> && std::integral<To> && !std::same_as<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<double>(Limits::min())) return put<To>(Limits::min());
    if (value >= static_cast<double>(Limits::max())) return put<To>(Limits::max());
  }
  return put<To>(value);
}

template <typename F>
F minimum(F a, F b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

template <typename T>
Bits shift_right(T value, Bits count) {
  if (count < sizeof(T) * 8) return put<T>(value >> count);
  return put<T>(WideInt{value} < 0 ? -1 : 0);
}

template <typename T>
Bits multiply_high(T a, T b) {
  __extension__ using Unsigned = unsigned __int128;
  return put<T>(static_cast<Unsigned>(a) * static_cast<Unsigned>(b) >> (sizeof(T) * 8));
}

// `x`, `y` and `z` are the operands' bits, and `a`, `b` and `c` their values.
#define KILN_RULE(code, Result, ...)                                           \
  case Opcode::code:                                                           \
    return [](Bits x, Bits y, Bits z) {                                        \
      [[maybe_unused]] const auto a = get<T>(x), b = get<T>(y), c = get<T>(z); \
      return put<Result>(__VA_ARGS__);                                         \
    }

template <typename T>
Evaluator comparison(Opcode code) {
  switch (code) {
    KILN_RULE(equal, bool, a == b);
    KILN_RULE(not_equal, bool, a != b);
    KILN_RULE(less, bool, a < b);
    KILN_RULE(less_equal, bool, a <= b);
    KILN_RULE(greater, bool, a > b);
    KILN_RULE(greater_equal, bool, a >= b);
    default: return nullptr;
  }
}

template <std::same_as<bool> T>
Evaluator arithmetic(Opcode code) {
  switch (code) {
    KILN_RULE(logical_not, T, !a);
    KILN_RULE(logical_and, T, a && b);
    KILN_RULE(logical_or, T, a || b);
    default: return nullptr;
  }
}

template <typename T>
  requires(std::integral<T> && !std::same_as<T, bool>)
Evaluator arithmetic(Opcode code) {
  constexpr int width = sizeof(T) * 8;
  switch (code) {
    KILN_RULE(negate, T, 0 - x);
    KILN_RULE(bit_not, T, ~x);
    KILN_RULE(bit_or, T, x | y);
    KILN_RULE(bit_xor, T, x ^ y);
    KILN_RULE(bit_and, T, x & y);
    KILN_RULE(shift_left, T, y < width ? x << y : 0);
    KILN_RULE(shift_right, T, shift_right(a, y));
    KILN_RULE(add, T, x + y);
    KILN_RULE(subtract, T, x - y);
    KILN_RULE(multiply, T, x * y);
    KILN_RULE(divide, T, b == 0 ? 0 : WideInt{a} / b);
    KILN_RULE(remainder, T, b == 0 ? a : WideInt{a} % b);
    KILN_RULE(abs, T, WideInt{a} < 0 ? 0 - x : x);
    KILN_RULE(min, T, a < b ? a : b);
    KILN_RULE(max, T, a < b ? b : a);
    KILN_RULE(popcount, T, std::popcount(x));
    KILN_RULE(leading_zeros, T, std::countl_zero(x) - (64 - width));
    KILN_RULE(multiply_high, T, multiply_high(a, b));
    default: return nullptr;
  }
}

template <typename T>
  requires(!std::integral<T>)
Evaluator arithmetic(Opcode code) {
  switch (code) {
    KILN_RULE(negate, T, -a);
    KILN_RULE(add, T, a + b);
    KILN_RULE(subtract, T, a - b);
    KILN_RULE(multiply, T, a * b);
    KILN_RULE(divide, T, a / b);
    KILN_RULE(abs, T, std::fabs(a));
    KILN_RULE(min, T, minimum(a, b));
    KILN_RULE(max, T, -minimum(-a, -b));
    KILN_RULE(fma, T, std::fma(a, b, c));
    KILN_RULE(sqrt, T, std::sqrt(a));
    KILN_RULE(floor, T, std::floor(a));
    KILN_RULE(ceil, T, std::ceil(a));
    KILN_RULE(trunc, T, std::trunc(a));
    KILN_RULE(round, T, std::nearbyint(a));
    KILN_RULE(fast_exp2, T, std::exp2(a));
    KILN_RULE(fast_log2, T, std::log2(a));
    KILN_RULE(fast_tanh, T, std::tanh(a));
    KILN_RULE(fast_divide, T, a / b);
    KILN_RULE(approximable, T, a);
    default: return nullptr;
  }
}

#undef KILN_RULE

}  // namespace

Evaluator evaluator(Opcode code, DType operand, DType result) {
  if (code == Opcode::select) return [](Bits x, Bits y, Bits z) { return x != 0 ? y : z; };
  if (code == Opcode::bitcast || code == Opcode::distinct ||
      (code == Opcode::cast && operand == result)) {
    return [](Bits x, Bits /*unused*/, Bits /*unused*/) { return x; };
  }
  return with_type(operand, [&]<typename T>(T) {
    if (code == Opcode::cast) {
      return with_type(result, []<typename To>(To) -> Evaluator { return cast<T, To>; });
    }
    return is_comparison(code) ? comparison<T>(code) : arithmetic<T>(code);
  });
}

Scalar convert(Scalar value, DType dtype) {
  return {dtype, evaluator(Opcode::cast, value.dtype, dtype)(value.bits, 0, 0)};
}

Scalar identity_of(Opcode combiner, DType dtype) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  switch (combiner) {
    case Opcode::add: return Scalar::from_double(dtype, -0.0);
    case Opcode::min: return Scalar::from_double(dtype, infinity);
    case Opcode::max: return Scalar::from_double(dtype, -infinity);
    case Opcode::logical_and: return {DType::boolean, 1};
    case Opcode::logical_or: return {DType::boolean, 0};
    default: throw detail::InternalError("not a combiner");
  }
}

std::uint64_t sum_of_dot(DType dtype, double total) {
  if (dtype == DType::i32) return static_cast<std::uint32_t>(std::llrint(total));
  return std::bit_cast<std::uint32_t>(static_cast<float>(total));
}

}  // namespace kiln::ir
