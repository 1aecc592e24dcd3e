// Seeded random functions of `query` and `key`, as kernel text. They may read `ids: i32[n]` and
// `wide: i64[n]`, also outside those tensors.
#pragma once

#include <fmt/format.h>

#include <string>

#include "tests/random/dice.hpp"

namespace kiln::test {

class RandomMask {
 public:
  explicit RandomMask(std::uint64_t seed) : dice_(seed) {}

  std::string condition(int depth) {
    if (depth > 1 && dice_.one_in(2)) {
      const std::string a = condition(depth - 1);
      const std::string b = condition(depth - 1);
      return fmt::format(
          fmt::runtime(dice_.pick({"({} and {})", "({} or {})", "(not {} and {})", "({} != {})"})),
          a, b);
    }
    const std::string a = integer(depth);
    const std::string b = integer(depth - 1);
    return fmt::format("({} {} {})", a, dice_.pick({"<", "<=", ">", ">=", "==", "!="}), b);
  }

  /// An i32.
  std::string integer(int depth) {
    if (depth <= 0) {
      return dice_.pick<std::string>({"query", "key", "(query - key)", "(key - query)",
                                      "ids[query]", "ids[key]", "(ids[query] - ids[key])",
                                      number()});
    }
    const std::string a = integer(depth - 1);
    const std::string b = dice_.one_in(2) ? number() : integer(dice_.between(0, depth - 1));
    const std::string c = dice_.one_in(2) ? "(query < key)" : condition(depth - 1);
    // clang-format off
    const char* form = dice_.pick({
        "({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} / {1})", "({0} % {1})", "({0} % {1})",
        "({0} >> {1})", "({0} << {1})", "({0} & {1})", "({0} ^ {1})", "min({0}, {1})", "max({0}, {1})",
        "abs({0})", "(-{0})", "select({2}, {0}, {1})", "i32({2})", "i32(i8({0}))", "i32(u16({0}))",
        "i32(u32({0}) / u32({1}))", "i32(u64({0}) >> 60)", "i32(f32({0}) * 0.25)", "i32(bool({0}))",
        "i32((wide[key] + i64({0})) >> 58)", "i32(abs(wide[query] - wide[key]) / 7 % 100)",
        "i32(wide[query] * i64({0}) >> 56)", "ids[{0} + key]",
        "(fn() {{ var x = {0} if {2} {{ x = x + 9 }} return x }})()",
        "(fn() {{ var x = {0} if n > 1 {{ x = x - key }} return x }})()",
        "(fn() {{ var x = {0} for j in 0..2 {{ x = x + query }} return x }})()"});
    // clang-format on
    return fmt::format(fmt::runtime(form), a, b, c);
  }

 private:
  std::string number() {
    return fmt::format("i32({})",
                       dice_.pick<std::int64_t>({0, 1, -1, 2, 3, -5, 7, 32, 64, 100, -100, 1 << 24,
                                                 2147483600, -2147483648}));
  }

  Dice dice_;
};

}  // namespace kiln::test
