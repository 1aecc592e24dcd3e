// Keys in the words that people read, and how one differs from another.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cache/key.hpp"

namespace kiln::signature {

/// The kernel with its tensors and constants: "lion(p=f32[*], g=f32[*], m=f32[*]), list, dense".
std::string describe_call(const cache::Key& key);

struct Difference {
  /// An argument's name, or another field's.
  std::string name;
  std::string from, to;
};

/// Leaves out the axes where both have the same, and the ends of digests.
std::vector<Difference> differences(const cache::Key& from, const cache::Key& to);

/// "p: f32 -> bf16, call: single -> list"
std::string describe(const std::vector<Difference>& all);

/// Of the keys that it is shown, keeps the same kernel's that differs in the fewest fields.
class Nearest {
 public:
  explicit Nearest(const cache::Key& wanted) : wanted_(wanted) {}

  /// With `has_right_target`, its target would have served, and so is no difference.
  void consider(const cache::Key& other, bool has_right_target = false);
  [[nodiscard]] const std::optional<cache::Key>& key() const { return best_; }
  /// From that key to the wanted one.
  [[nodiscard]] const std::vector<Difference>& differences() const { return differences_; }

 private:
  const cache::Key& wanted_;
  std::optional<cache::Key> best_;
  std::vector<Difference> differences_;
  std::pair<std::size_t, std::size_t> distance_;
};

}  // namespace kiln::signature
