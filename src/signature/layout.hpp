// The classes of layout that a key tells apart.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/kernel.hpp"
#include "src/signature/call.hpp"

namespace kiln::signature {

/// What makes results depend on which element is number i: a use of the index, or a reduction.
class OrderObservers {
 public:
  explicit OrderObservers(const ir::Kernel& kernel);

  /// A use under `if present(x)`, directly inside a stage, counts only when the call gives x.
  [[nodiscard]] bool are_in(const ir::Specialization& specialization) const;

 private:
  bool always_ = false;
  std::vector<std::size_t> guards_;
};

/// For each parameter, whether the columns of some tile run along one of its last two axes. Only
/// then is its layout worth a place in the key.
std::vector<bool> tensors_with_tile_columns(const ir::Kernel& kernel);

void classify_layout(const ir::Parameter& parameter, const Tensor& tensor,
                     ir::Specialization::Argument& specialized);

/// Merges the axes along which all the tensors run on evenly, in any order unless `keep_order`.
/// Returns 0 if that leaves them dense. Otherwise returns Specialization::strided_rank, and
/// appends to `merged` what Call::merged describes.
int merge_axes(const ir::Kernel& kernel, std::span<const Bound> arguments, bool keep_order,
               std::vector<std::int64_t>& merged);

}  // namespace kiln::signature
