#include "src/signature/layout.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "ir/limits.hpp"

namespace kiln::signature {
namespace {

/// The uses of `index` in `op` that do more than pick the element of a [*n] tensor.
int uses_as_number(const ir::Kernel& kernel, const ir::Op& op, ir::Value index) {
  int uses = 0;
  const auto discount = [&](const ir::Op& inner) {
    const bool is_access = inner.code == ir::Opcode::load || inner.code == ir::Opcode::store;
    if (is_access && kernel.parameters[inner.parameter].is_erased) --uses;
  };
  for_each_use(op, [&](ir::Value value) { uses += value == index ? 1 : 0; });
  discount(op);
  for (const ir::Block& block : op.blocks) walk(block, discount);
  return uses;
}

/// Marks the values that come from a column's index, and the tensors that those index.
void follow_columns(const ir::Block& block, std::vector<bool>& values, std::vector<bool>& tensors) {
  const auto follows = [&](ir::Value value) { return values[value]; };
  for (const ir::Op& op : block.ops) {
    if (op.code == ir::Opcode::load || op.code == ir::Opcode::store) {
      const std::span<const ir::Value> indices = indices_of(op);
      const auto last = indices.last(std::min<std::size_t>(indices.size(), 2));
      if (std::any_of(last.begin(), last.end(), follows)) tensors[op.parameter] = true;
    } else if (is_arithmetic(op.code) || op.code == ir::Opcode::broadcast) {
      values[op.result()] = std::any_of(op.operands.begin(), op.operands.end(), follows);
    } else if (op.code == ir::Opcode::column_index || op.code == ir::Opcode::transpose) {
      values[op.result()] = !follows(op.operands[0]);
    }
    for (const ir::Block& inner : op.blocks) {
      for (std::size_t i = 1; op.code == ir::Opcode::loop && i < inner.arguments.size(); ++i)
        values[inner.arguments[i]] = follows(op.operands[i + 1]);
      follow_columns(inner, values, tensors);
      for (std::size_t i = 0; i < inner.yields.size(); ++i) {
        if (follows(inner.yields[i])) values[op.results[i]] = true;
      }
    }
  }
}

}  // namespace

OrderObservers::OrderObservers(const ir::Kernel& kernel) {
  std::map<ir::Value, std::size_t> presences;
  walk(kernel.body, [&](const ir::Op& op) {
    if (op.code == ir::Opcode::present) presences[op.result()] = op.parameter;
  });
  walk(kernel.body, [&](const ir::Op& each) {
    if (each.code != ir::Opcode::each) return;
    const ir::Value index = each.blocks[0].arguments[0];
    int uses = uses_as_number(kernel, each, index);
    for (const ir::Op& op : each.blocks[0].ops) {
      if (op.code != ir::Opcode::branch || !presences.contains(op.operands[0])) continue;
      int guarded = 0;
      for (const ir::Op& inner : op.blocks[0].ops) guarded += uses_as_number(kernel, inner, index);
      if (guarded > 0) guards_.push_back(presences[op.operands[0]]);
      uses -= guarded;
    }
    always_ |= uses > 0 || each.block_size > 0 || !each.results.empty();
  });
}

bool OrderObservers::are_in(const ir::Specialization& specialization) const {
  return always_ || std::ranges::any_of(guards_, [&](std::size_t parameter) {
           return specialization.arguments[parameter].is_present;
         });
}

std::vector<bool> tensors_with_tile_columns(const ir::Kernel& kernel) {
  std::vector<bool> result(kernel.parameters.size());
  std::vector<bool> follows_columns(kernel.values.size());
  follow_columns(kernel.body, follows_columns, result);
  return result;
}

void classify_layout(const ir::Parameter& parameter, const Tensor& tensor,
                     ir::Specialization::Argument& specialized) {
  const std::size_t last = tensor.rank() - 1;
  for (std::size_t k = 0; k < 2 && k <= last; ++k) {
    if (parameter.axes[last - k].broadcasts && tensor.shape()[last - k] == 1)
      specialized.repeats |= 1U << k;
  }
  specialized.has_unit_stride = tensor.strides()[last] == 1 || tensor.shape()[last] == 1;
  // A tensor that may repeat is a bias or a mask, whose rows are as ragged as the call's lengths.
  if (!specialized.has_unit_stride || parameter.axes[last].broadcasts || tensor.size() == 0) return;
  const auto per_vector = static_cast<std::int64_t>(16 / size_of(tensor.dtype()));
  bool is_aligned = reinterpret_cast<std::uintptr_t>(tensor.data()) % 16 == 0 &&
                    tensor.shape()[last] % per_vector == 0;
  for (std::size_t axis = 0; axis <= last; ++axis) {
    const std::int64_t stride = tensor.strides()[axis];
    is_aligned &= tensor.shape()[axis] <= ir::highest(DType::i32);
    if (axis == last || tensor.shape()[axis] == 1) continue;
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
