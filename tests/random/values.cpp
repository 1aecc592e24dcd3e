#include "tests/random/values.hpp"

#include <cmath>
#include <limits>
#include <map>
#include <set>

namespace kiln::test {
namespace {

using ir::Scalar;
using ir::WideInt;
using BitSet = std::set<std::uint64_t>;

constexpr double infinity = std::numeric_limits<double>::infinity();

std::uint64_t mask_of(DType dtype) { return ~std::uint64_t{0} >> (64 - ir::bits_of(dtype)); }

BitSet special_integers(DType dtype) {
  const int width = ir::bits_of(dtype);
  std::vector<WideInt> values{0, 1, 2, 3, 7, width - 1, width, width + 1, 64, 256, 65519, 65520};
  for (const int power : {7, 15, 31, 32, 63}) {
    values.insert(values.end(), {(WideInt{1} << power) - 1, WideInt{1} << power});
  }
  // Ties for each float, then values that a second rounding would turn into ties.
  for (const int digits : {8, 11, 24, 53}) {
    values.insert(values.end(), {(WideInt{1} << digits) + 1, (WideInt{1} << digits) + 3});
  }
  values.insert(values.end(), {0x4040'0001, 0x4000'0040'0000'0001});
  BitSet result;
  for (const WideInt value : values) {
    result.insert(static_cast<std::uint64_t>(value) & mask_of(dtype));
    result.insert(static_cast<std::uint64_t>(-value) & mask_of(dtype));
  }
  return result;
}

BitSet special_floats(DType dtype) {
  const auto bits = [&](double value) { return Scalar::from_double(dtype, value).bits; };
  const std::uint64_t infinite = bits(infinity);
  const std::uint64_t least_normal = infinite & (0 - infinite);
  const std::uint64_t sign = bits(-0.0);
  BitSet result{0,       1, least_normal - 1, least_normal, infinite - 1, infinite, infinite + 1,
                sign - 1};
  for (const double value :
       {0.5, 1.0, 0x1p7, 0x1p8, 0x1p15, 0x1p16, 0x1p31, 0x1p32, 0x1p63, 0x1p64}) {
    result.insert({bits(value), bits(value) - 1});
  }
  // Ties for `round`, and for casts to narrower floats, at their ends too.
  for (const double tie : {1.5, 2.5, 0x1p23 - 0.5, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11,
                           1 + 0x1p-24, 1 + 0x1p-11 + 0x1p-40, 65520.0, 0x1p-25, 0x3p-25, 0x1p-134,
                           0x1p-150, 0x1.ffp127, 0x1.ffffffp127}) {
    result.insert(bits(tie));
  }
  for (const std::uint64_t positive : BitSet(result)) result.insert(positive | sign);
  return result;
}

BitSet special_bits(DType dtype) {
  if (dtype == DType::boolean) return {0, 1};
  if (ir::is_quarter(dtype)) {
    BitSet all;
    for (std::uint64_t bits = 0; bits <= mask_of(dtype); ++bits) all.insert(bits);
    return all;
  }
  return ir::is_float(dtype) ? special_floats(dtype) : special_integers(dtype);
}

}  // namespace

const std::vector<Scalar>& special_values(DType dtype) {
  static const auto table = [] {
    std::map<DType, std::vector<Scalar>> result;
    for (const DType each : ir::all_dtypes.members()) {
      for (const std::uint64_t bits : special_bits(each)) result[each].push_back({each, bits});
    }
    return result;
  }();
  return table.at(dtype);
}

Scalar random_value(Dice& dice, DType dtype) {
  if (dtype == DType::boolean || dice.one_in(5)) return dice.pick(special_values(dtype));
  if (dice.one_in(4)) return {dtype, dice.bits() & mask_of(dtype)};
  if (ir::is_integer(dtype)) return Scalar::from_integer(dtype, dice.between(-20, 70));
  const auto fraction = static_cast<double>(static_cast<std::int64_t>(dice.bits()));
  return Scalar::from_double(dtype, std::ldexp(fraction, dice.between(-66, -56)));
}

}  // namespace kiln::test
