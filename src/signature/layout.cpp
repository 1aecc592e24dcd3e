#include "src/signature/layout.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "ir/limits.hpp"

namespace kiln::signature {
namespace {

/// The axes of its tile along which a value may vary. Shapes are not yet known when a key is made.
struct Variation {
  bool along_rows = false, along_columns = false;

  Variation operator|(Variation other) const {
    return {along_rows || other.along_rows, along_columns || other.along_columns};
  }
  friend bool operator==(Variation, Variation) = default;
};

class TileAccesses {
 public:
  explicit TileAccesses(const ir::Kernel& kernel)
      : values_(kernel.values.size()), tensors_(kernel.parameters.size()) {
    // A loop may hand its next iteration a tile, though it started from a scalar.
    for (std::vector<Variation> before; before != values_;) {
      before = values_;
      visit(kernel.body);
    }
  }

  [[nodiscard]] const std::vector<bool>& tensors() const { return tensors_; }

 private:
  [[nodiscard]] Variation of_all(std::span<const ir::Value> values) const {
    Variation all;
    for (const ir::Value value : values) all = all | values_[value];
    return all;
  }

  [[nodiscard]] Variation of_result(const ir::Op& op) const {
    const Variation all = of_all(op.operands);
    if (op.code == ir::Opcode::row_index) return {.along_rows = true};
    if (op.code == ir::Opcode::column_index) return {.along_columns = true};
    if (op.code == ir::Opcode::transpose) return {all.along_columns, all.along_rows};
    return {all.along_rows && !is_column_reduction(op.code),
            all.along_columns && !is_row_reduction(op.code)};
  }

  [[nodiscard]] bool depends_on_layout(std::span<const ir::Value> indices) const {
    if (indices.empty()) return false;
    return of_all(indices.last(std::min<std::size_t>(indices.size(), 2))).along_columns ||
           (values_[indices.back()].along_rows && of_all(indices).along_columns);
  }

  void flow(ir::Value from, ir::Value to) { values_[to] = values_[to] | values_[from]; }

  void visit(const ir::Block& block) {
    for (const ir::Op& op : block.ops) {
      const bool is_access = op.code == ir::Opcode::load || op.code == ir::Opcode::store;
      if (is_access && depends_on_layout(indices_of(op))) tensors_[op.parameter] = true;
      if (ir::is_layout_query(op.code)) tensors_[op.parameter] = true;
      if (op.blocks.empty()) {
        for (const ir::Value result : op.results) values_[result] = of_result(op);
      }
      for (const ir::Block& inner : op.blocks) {
        for (std::size_t i = 0; op.code == ir::Opcode::loop && i < op.results.size(); ++i) {
          flow(op.operands[i + 2], op.results[i]);
          flow(op.results[i], inner.arguments[i + 1]);
        }
        visit(inner);
        for (std::size_t i = 0; i < inner.yields.size(); ++i) flow(inner.yields[i], op.results[i]);
      }
    }
  }

  std::vector<Variation> values_;
  std::vector<bool> tensors_;
};

/// A tensor that may repeat is a bias or a mask, whose rows are as ragged as the call's lengths.
/// Its alignment is worth a second binary only where reading it sets the pace.
bool is_large_table(const Tensor& tensor) {
  constexpr std::int64_t least = 256;
  const std::size_t rank = tensor.rank();
  return rank >= 2 && ir::is_float(tensor.dtype()) && tensor.shape()[rank - 2] >= least &&
         tensor.shape()[rank - 1] >= least;
}

}  // namespace

std::vector<bool> tensors_with_tile_columns(const ir::Kernel& kernel) {
  return TileAccesses(kernel).tensors();
}

bool may_be_transposed(const ir::Parameter& parameter) {
  const std::size_t rank = parameter.axes.size();
  return rank >= 2 && parameter.inner_axis() == rank - 1 && !parameter.axes[rank - 1].broadcasts &&
         !parameter.axes[rank - 2].broadcasts;
}

void classify_layout(const ir::Parameter& parameter, const Tensor& tensor,
                     ir::Specialization::Argument& specialized) {
  const std::size_t last = tensor.rank() - 1;
  for (std::size_t k = 0; k < 2 && k <= last; ++k) {
    if (parameter.axes[last - k].broadcasts && tensor.shape()[last - k] == 1)
      specialized.repeats |= 1U << k;
  }
  const auto is_dense = [&](std::size_t axis) {
    return tensor.strides()[axis] == 1 || tensor.shape()[axis] == 1;
  };
  specialized.has_unit_stride = is_dense(parameter.inner_axis());
  std::size_t inner = last;
  if (!specialized.has_unit_stride && may_be_transposed(parameter) &&
      tensor.strides()[last - 1] == 1) {
    specialized.has_unit_stride = specialized.is_transposed = true;
    inner = last - 1;
  }
  if (!specialized.has_unit_stride || tensor.size() == 0) return;
  if (parameter.axes[last].broadcasts && !is_large_table(tensor)) return;
  const auto per_vector = static_cast<std::int64_t>(16 / size_of(tensor.dtype()));
  bool is_aligned = reinterpret_cast<std::uintptr_t>(tensor.data()) % 16 == 0 &&
                    tensor.shape()[inner] % per_vector == 0;
  for (std::size_t axis = 0; axis <= last; ++axis) {
    const std::int64_t stride = tensor.strides()[axis];
    is_aligned &= tensor.shape()[axis] <= ir::highest(DType::i32);
    if (axis == inner || tensor.shape()[axis] == 1) continue;
    is_aligned &= stride % per_vector == 0 && stride >= 0 && stride < std::int64_t{1} << 36;
  }
  specialized.is_aligned = is_aligned;
}

int merge_axes(const ir::Kernel& kernel, std::span<const Bound> arguments, bool keep_order,
               std::vector<std::int64_t>& merged) {
  std::array<std::size_t, ir::limits::parameters> storage{};
  std::size_t count = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (kernel.parameters[i].is_erased && arguments[i].tensor != nullptr) storage[count++] = i;
  }
  const std::span<const std::size_t> erased(storage.data(), count);
  const Tensor& first = *arguments[erased[0]].tensor;
  const auto stride = [&](std::size_t parameter, std::size_t axis) {
    return arguments[parameter].tensor->strides()[axis];
  };

  // Innermost first.
  std::array<std::size_t, Tensor::max_rank> axes{};
  std::size_t rank = 0;
  for (std::size_t axis = first.rank(); axis-- > 0;) {
    if (first.shape()[axis] > 1) axes[rank++] = axis;
  }
  if (!keep_order) {
    std::sort(axes.begin(), axes.begin() + rank, [&](std::size_t a, std::size_t b) {
      return std::abs(first.strides()[a]) < std::abs(first.strides()[b]);
    });
  }

  std::array<std::int64_t, Tensor::max_rank> sizes{};
  std::size_t kept = 0;
  for (const std::size_t axis : std::span(axes).first(rank)) {
    const bool runs_on = kept > 0 && std::all_of(erased.begin(), erased.end(), [&](std::size_t p) {
                           return stride(p, axis) == stride(p, axes[kept - 1]) * sizes[kept - 1];
                         });
    if (runs_on) {
      sizes[kept - 1] *= first.shape()[axis];
    } else {
      sizes[kept] = first.shape()[axis];
      axes[kept++] = axis;
    }
  }
  const auto is_dense = [&](std::size_t p) { return stride(p, axes[0]) == 1; };
  if (kept == 1 && std::all_of(erased.begin(), erased.end(), is_dense)) return 0;

  // Three classes bound the number of keys, and keep the common ones short of divisions.
  std::size_t padded = Tensor::max_rank;
  if (kept <= 4) padded = kept <= 2 ? 2 : 4;
  const std::size_t start = merged.size();
  merged.resize(start + padded, 1);
  merged.resize(start + padded * (arguments.size() + 1), 0);
  for (std::size_t i = 0; i < kept; ++i) {
    const std::size_t position = start + padded - 1 - i;
    merged[position] = sizes[i];
    for (const std::size_t p : erased) merged[position + (p + 1) * padded] = stride(p, axes[i]);
  }
  return static_cast<int>(padded);
}

}  // namespace kiln::signature
