// Finds, among many views, a written one that overlaps another, without trying every pair.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "src/signature/overlap.hpp"

namespace kiln::signature {

/// The columns of a matrix all span the same addresses, but are far apart modulo its row stride.
/// So each view gets a bounding box, whose axes are its addresses modulo several strides, and only
/// views whose boxes meet get the exact test. It keeps its memory from one search to the next.
class ConflictSearch {
 public:
  using Conflict = std::optional<std::pair<const Footprint*, const Footprint*>>;

  /// Sorts `all`.
  Conflict find(std::span<Footprint> all);
  /// How many pairs of boxes it has compared, which is the measure of its work.
  [[nodiscard]] std::size_t comparisons() const { return comparisons_; }

 private:
  static constexpr std::size_t most_axes = 8;

  /// `low` is less than the axis's modulus. `high` may be more, and then the range wraps around.
  struct Range {
    std::uint64_t low = 0, high = 0;
  };
  using Box = std::array<Range, most_axes>;
  struct View {
    const Footprint* footprint = nullptr;
    Box box;
  };
  using Views = std::span<const View*>;

  /// `cluster` is a run of views whose ranges of addresses are connected.
  Conflict find_in(std::span<const Footprint> cluster);
  void choose_moduli(std::span<const Footprint> cluster);
  [[nodiscard]] Box box_of(const Footprint& footprint) const;
  [[nodiscard]] bool meet(const Box& a, const Box& b) const;
  Conflict bisect(Views written, Views others);

  std::vector<std::uint64_t> moduli_, strides_;
  /// How many axes have each stride, and that stride.
  std::vector<std::pair<std::size_t, std::uint64_t>> counts_;
  std::vector<View> views_;
  std::vector<const View*> written_, others_;
  std::size_t comparisons_ = 0;
};

}  // namespace kiln::signature
