// A few rows of choices in which every pair of choices occurs.
#pragma once

#include <functional>
#include <vector>

namespace kiln::test {

struct Factor {
  int choices = 0;
  /// Whether changing it costs no compile.
  bool is_free = false;
};

struct Choice {
  int factor = 0, value = 0;
};

/// A value for each factor.
using Row = std::vector<int>;
/// The first choice has the earlier factor. A value of 0 must go with anything.
using Compatible = std::function<bool(Choice, Choice)>;

/// Neighbouring rows differ only in free factors where that helps. Low values are preferred.
std::vector<Row> cover_pairs(const std::vector<Factor>& factors, const Compatible& compatible);

}  // namespace kiln::test
