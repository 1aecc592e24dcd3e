#include "ir/scalar.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/quarter.hpp"

namespace kiln::ir {
namespace {

static_assert(std::endian::native == std::endian::little, "Scalar::bits is a prefix of memory");

constexpr std::array<std::pair<std::string_view, DTypeSet>, 4> named_sets{
    {{"float", floats}, {"int", integers}, {"number", numbers}, {"any", all_dtypes}}};

}  // namespace

std::vector<DType> DTypeSet::members() const {
  std::vector<DType> result;
  for (std::size_t i = 0; i < detail::dtype_table.size(); ++i) {
    if (contains(static_cast<DType>(i))) result.push_back(static_cast<DType>(i));
  }
  return result;
}

std::string DTypeSet::spelling() const {
  for (const auto& [name, set] : named_sets) {
    if (set == *this) return std::string(name);
  }
  std::string result;
  for (const DType member : members()) {
    result += fmt::format("{}{}", result.empty() ? "" : " | ", name_of(member));
  }
  return result;
}

std::string DTypeSet::listing() const {
  const std::vector<DType> all = members();
  std::string result;
  for (const DType member : all) {
    if (!result.empty()) result += member == all.back() ? " or " : ", ";
    result += name_of(member);
  }
  return result;
}

bool is_in_range(double value, DType dtype) {
  if (is_quarter(dtype) && std::isfinite(value))
    return std::abs(value) <= format_of(dtype).largest();
  return std::isinf(Scalar::from_double(dtype, value).to_double()) == std::isinf(value);
}

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < detail::dtype_table.size(); ++i) {
    if (detail::dtype_table[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::optional<DTypeSet> dtype_set_named(std::string_view name) {
  for (const auto& [candidate, set] : named_sets) {
    if (candidate == name) return set;
  }
  if (const auto dtype = dtype_named(name)) return DTypeSet{*dtype};
  return std::nullopt;
}

Scalar Scalar::from_double(DType dtype, double value) {
  return convert({DType::f64, std::bit_cast<std::uint64_t>(value)}, dtype);
}

Scalar Scalar::from_integer(DType dtype, WideInt value) {
  return convert({value < 0 ? DType::i64 : DType::u64, static_cast<std::uint64_t>(value)}, dtype);
}

Scalar Scalar::load(DType dtype, const void* address) {
  Scalar result{dtype};
  std::memcpy(&result.bits, address, size_of(dtype));
  if (dtype == DType::boolean) result.bits = result.bits != 0 ? 1 : 0;
  return result;
}

void Scalar::store(void* address) const { std::memcpy(address, &bits, size_of(dtype)); }

double Scalar::to_double() const { return std::bit_cast<double>(convert(*this, DType::f64).bits); }

WideInt Scalar::to_integer() const {
  return bits > highest(dtype) ? WideInt{bits} - (WideInt{1} << bits_of(dtype)) : WideInt{bits};
}

std::string Scalar::to_string() const {
  if (dtype == DType::boolean) return bits != 0 ? "true" : "false";
  if (is_integer(dtype)) return fmt::format("{}", to_integer());
  const double value = to_double();
  if (std::isnan(value)) return "nan";
  std::string text = fmt::format("{}", static_cast<float>(value));
  // A literal is read as f64 first, and the shortest f32 text does not always survive that.
  if (dtype == DType::f64 || from_double(dtype, parse_double(text).value_or(0)) != *this) {
    text = fmt::format("{}", value);
  }
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::optional<double> parse_double(std::string_view text) {
  auto format = std::chars_format::general;
  if (text.starts_with("0x")) {
    text.remove_prefix(2);
    format = std::chars_format::hex;
  }
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, format);
  if (error != std::errc{} || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace kiln::ir
