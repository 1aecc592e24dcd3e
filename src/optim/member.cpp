#include "src/optim/member.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

namespace kiln::optim {
namespace {

using Shape = std::span<const std::int64_t>;

std::int64_t product(Shape sizes) {
  return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

/// One axis, or several neighbours that count as one.
struct Axis {
  std::int64_t size = 1, stride = 1;
};

Axis axis_of(Shape shape, std::size_t first, std::size_t count = 1) {
  return {product(shape.subspan(first, count)), product(shape.subspan(first + count))};
}

/// The parameter as a batch of matrices, whose items lie along all other axes.
struct Matrices {
  std::int64_t items = 0;
  Axis rows, columns;
};

Matrices matrices_of(Shape shape, Axis rows, Axis columns) {
  const std::int64_t size = product(shape);
  return size == 0 ? Matrices{} : Matrices{size / (rows.size * columns.size), rows, columns};
}

Matrices last_two_axes(Shape shape) {
  if (shape.size() < 2) return matrices_of(shape, {1, product(shape)}, {product(shape), 1});
  return matrices_of(shape, axis_of(shape, shape.size() - 2), axis_of(shape, shape.size() - 1));
}

/// The columns are the largest axis, and the rows the next. Of equal axes the later is the larger.
Matrices largest_two_axes(Shape shape, double least_size) {
  if (shape.size() < 2) return {};
  std::vector<std::size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t axis) { return std::pair(shape[axis], axis); });
  const Axis rows = axis_of(shape, order.rbegin()[1]);
  if (static_cast<double>(rows.size) < least_size) return {};
  return matrices_of(shape, rows, axis_of(shape, order.back()));
}

Matrices labelled_axes(Shape shape, const Label& label) {
  const auto refusal = [&](std::string_view problem) {
    return ArgumentError(fmt::format(
        "muon: a parameter of shape {} has the reduction axes {} and the output axes {}, but {}",
        shape, label.reduction_axes, label.output_axes, problem));
  };
  const auto rank = std::ssize(shape);
  if (rank < 2) throw refusal("it must be a matrix, or a batch of them");
  std::vector<bool> is_taken(shape.size());
  const auto joined = [&](std::vector<std::int64_t> axes) {
    if (axes.empty()) throw refusal("it needs one of each");
    for (std::int64_t& axis : axes) {
      if (axis < -rank || axis >= rank) throw refusal("it has no such axis");
      axis = (axis + rank) % rank;
      if (is_taken[axis]) throw refusal("no axis may come twice");
      is_taken[axis] = true;
    }
    const auto [first, last] = std::ranges::minmax(axes);
    if (last - first + 1 != std::ssize(axes))
      throw refusal("the axes of one kind must be neighbours");
    return axis_of(shape, first, axes.size());
  };
  const Axis rows = joined(label.reduction_axes);
  return matrices_of(shape, rows, joined(label.output_axes));
}

class MemberBuilder {
 public:
  MemberBuilder(const Layout& layout, const Member& member) : layout_(layout), member_(member) {}

  MemberLayout build() && {
    add(layout_.root, {}, true);
    if (const State* master = layout_.find_state("master")) add_state(*master, {});
    if (layout_.takes_size) result_.extents["size"] = product(member_.shape);
    return std::move(result_);
  }

 private:
  void add(const Part& part, const Label& outer, bool is_chosen) {
    if (is_chosen && !part.choice.empty()) result_.choices.push_back(part.choice);
    const Matrices matrices = is_chosen ? matrices_for(part, outer) : Matrices{};
    if (part.has_matrices()) add_extents(part, matrices);
    for (std::size_t i = part.first_state; is_chosen && i < part.end_state; ++i)
      add_state(layout_.state[i], matrices);
    if (layout_.usage.is_sharded) add_partials(part, matrices);
    const bool has_branches = part.node->kind == Node::Kind::partition;
    const Label label = has_branches ? label_for(part) : outer;
    for (std::int64_t branch = 0; const Part& inner : part.inner)
      add(inner, label, is_chosen && (!has_branches || branch++ == label.branch));
  }

  [[nodiscard]] Label label_for(const Part& part) const {
    if (!part.node->labels) return {.branch = member_.shape.size() == 2 ? 1 : 0};
    return member_.labels.at(part.name_of("labels"));
  }

  [[nodiscard]] Matrices matrices_for(const Part& part, const Label& label) const {
    if (!part.has_matrices()) return {};
    if (part.has(Extent::orthogonal)) return labelled_axes(member_.shape, label);
    if (part.has(Extent::factor)) return largest_two_axes(member_.shape, part.node->least_factored);
    return last_two_axes(member_.shape);
  }

  void add_extents(const Part& part, const Matrices& matrices) {
    const std::array values{matrices.items, matrices.rows.size, matrices.rows.stride,
                            matrices.columns.size, matrices.columns.stride};
    for (std::size_t i = 0; i < values.size(); ++i)
      result_.extents[matrix_input(part, matrix_extents[i])] = values[i];
  }

  void add_state(const State& state, const Matrices& matrices) {
    using enum State::Role;
    if (state.shape != State::Shape::tensor && state.shape != State::Shape::vector) return;
    const std::optional<DType> dtype = state.dtype_for(member_.dtype, member_.state_dtype);
    const bool is_factored = matrices.items > 0;
    if (!dtype || (state.is_unfactored && is_factored)) return;
    std::optional<std::int64_t> length;
    if (state.role == scales) {
      const auto coded = result_.state.find(state.counter);
      if (coded == result_.state.end() || !is_code(coded->second.dtype)) return;
      length = (member_.local_size + code_block - 1) / code_block;
    } else if (state.role == row_squares || state.role == column_squares) {
      if (!is_factored) return;
      length = matrices.items * (state.role == row_squares ? matrices.rows : matrices.columns).size;
    }
    result_.state[state.name] = {*dtype, length};
  }

  void add_partials(const Part& part, const Matrices& matrices) {
    for (const Sum& sum : part.sums) {
      if (sum.extent == Extent::member) result_.partials[sum.name] = 1;
      if (sum.extent == Extent::orthogonal && matrices.items > 0)
        result_.partials[sum.name] = member_.local_size;
      if (!sum.is_of_lines()) continue;
      result_.partials[sum.name + "_rows"] = matrices.items * matrices.rows.size;
      result_.partials[sum.name + "_columns"] = matrices.items * matrices.columns.size;
    }
  }

  const Layout& layout_;
  const Member& member_;
  MemberLayout result_;
};

}  // namespace

MemberLayout lay_out_member(const Layout& layout, const Member& member) {
  return MemberBuilder(layout, member).build();
}

}  // namespace kiln::optim
