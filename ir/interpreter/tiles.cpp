#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "ir/evaluate.hpp"
#include "ir/interpreter/machine.hpp"

namespace kiln::ir::interpreter {
namespace {

/// Leaves out the read of an update, which a store to the same indices follows. That store may drop
/// what another program owns; where it does not, it is caught itself.
std::set<const Op*> loads_to_watch(const Block& body) {
  std::set<int> written;
  std::map<std::pair<int, std::vector<Value>>, std::vector<const Op*>> loads;
  walk(body, [&](const Op& op) {
    if (op.code != Opcode::load && op.code != Opcode::store) return;
    const std::span<const Value> indices = indices_of(op);
    std::vector<const Op*>& here = loads[{op.parameter, {indices.begin(), indices.end()}}];
    if (op.code == Opcode::load) return here.push_back(&op);
    written.insert(op.parameter);
    here.clear();
  });
  std::set<const Op*> watched;
  for (const auto& [element, ops] : loads) {
    if (written.contains(element.first)) watched.insert(ops.begin(), ops.end());
  }
  return watched;
}

}  // namespace

void Machine::execute_grid(const Op& grid) {
  const Block& body = grid.blocks[0];
  std::vector<std::int64_t> extents;
  WideInt programs = 1;
  for (const Value extent : grid.operands) {
    extents.push_back(static_cast<std::int64_t>(
        std::clamp<WideInt>(scalar(extent, 0).to_integer(), 0, most_programs + 1)));
    programs = std::min<WideInt>(programs * extents.back(), most_programs + 1);
  }
  if (programs > most_programs) trap(grid, too_many_programs);
  memory_.synchronize();
  stage_ = &grid;
  watched_loads_ = loads_to_watch(body);
  for (first_element_ = 0; first_element_ < programs; ++first_element_) {
    std::int64_t rest = first_element_;
    for (std::size_t axis = extents.size(); axis-- > 0; rest /= extents[axis]) {
      values_[body.arguments[axis]].bits = {static_cast<std::uint64_t>(rest % extents[axis])};
    }
    for (const Op& op : body.ops) execute(op);
  }
  stage_ = nullptr;
  first_element_ = 0;
  memory_.synchronize();
}

Scalar Machine::at(Value value, int row, int column) const {
  const auto [rows, columns] = kernel_.shape(value);
  return scalar(value, (rows > 1 ? row * columns : 0) + (columns > 1 ? column : 0));
}

bool Machine::execute_on_tiles(const Op& op) {
  if (op.code == Opcode::load || op.code == Opcode::store) {
    access_tile(op);
  } else if (op.code == Opcode::dot) {
    multiply(op);
  } else if (op.code == Opcode::scatter_add) {
    scatter_add(op);
  } else if (info(op.code).nature == Nature::tile ||
             (is_arithmetic(op.code) && kernel_.shape(op.result()).is_tile())) {
    const Shape shape = kernel_.shape(op.result());
    std::vector<std::uint64_t>& result = values_[op.result()].bits;
    result.resize(shape.size());
    for (int i = 0; i < shape.size(); ++i)
      result[i] = element_of(op, i / shape.columns, i % shape.columns);
  } else {
    return false;
  }
  return true;
}

std::uint64_t Machine::element_of(const Op& op, int row, int column) const {
  if (is_tile_index(op.code)) return row + column;
  const Value a = op.operands.front();
  if (op.code == Opcode::broadcast) return at(a, row, column).bits;
  if (op.code == Opcode::transpose) return at(a, column, row).bits;
  if (op.code == Opcode::gather) {
    const std::optional<std::size_t> lane = lane_named(op, kernel_.shape(a), row, column);
    return lane ? values_[a][*lane] : 0;
  }
  if (is_arithmetic(op.code)) {
    const Value c = op.operands.back();
    return evaluator(op.code, dtype(c), dtype(op.result()))(
        at(a, row, column).bits, at(op.operands[op.operands.size() / 2], row, column).bits,
        at(c, row, column).bits);
  }
  const Evaluator combine = evaluator(combiner_of(op.code), dtype(a), dtype(a));
  const bool along_row = is_row_reduction(op.code);
  std::uint64_t total = at(a, row, column).bits;
  for (int i = 1; i < (along_row ? kernel_.shape(a).columns : kernel_.shape(a).rows); ++i) {
    total = combine(total, (along_row ? at(a, row, i) : at(a, i, column)).bits, 0);
  }
  return total;
}

std::optional<std::size_t> Machine::lane_named(const Op& op, Shape shape, int row,
                                               int column) const {
  const WideInt down = at(op.operands[1], row, column).to_integer();
  const WideInt across = at(op.operands[2], row, column).to_integer();
  if (down < 0 || down >= shape.rows || across < 0 || across >= shape.columns) return std::nullopt;
  return static_cast<std::size_t>(down * shape.columns + across);
}

void Machine::scatter_add(const Op& op) {
  const Evaluator add = evaluator(Opcode::add, dtype(op.result()), dtype(op.result()));
  const Shape shape = kernel_.shape(op.result());
  const auto [rows, columns] = kernel_.shape_of_all(op.operands);
  std::vector<std::uint64_t> sums(shape.size());
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      if (const std::optional<std::size_t> lane = lane_named(op, shape, row, column))
        sums[*lane] = add(sums[*lane], at(op.operands[0], row, column).bits, 0);
    }
  }
  values_[op.result()].bits = std::move(sums);
}

// In f64, so that it is nearer to the truth than any target is.
void Machine::multiply(const Op& dot) {
  const auto widen = [&](Value value) {
    std::vector<double> wide(values_[value].bits.size());
    for (std::size_t i = 0; i < wide.size(); ++i) wide[i] = scalar(value, i).to_double();
    return wide;
  };
  const std::vector<double> a = widen(dot.operands[0]);
  const std::vector<double> b = widen(dot.operands[1]);
  const auto [rows, columns] = kernel_.shape(dot.result());
  const int depth = kernel_.shape(dot.operands[0]).columns;
  std::vector<std::uint64_t>& result = values_[dot.result()].bits;
  result.clear();
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      double total = at(dot.operands[2], row, column).to_double();
      for (int k = 0; k < depth; ++k) total += a[row * depth + k] * b[k * columns + column];
      result.push_back(sum_of_dot(dtype(dot.result()), total));
    }
  }
}

void Machine::access_tile(const Op& op) {
  const std::span<const Value> operands = indices_of(op);
  const Shape shape = kernel_.shape_of_all(op.operands);
  std::vector<std::uint64_t> loaded(shape.size());
  std::vector<WideInt> indices(operands.size());
  const bool is_watched = watched_loads_.contains(&op);
  for (int place = 0; place < shape.size(); ++place) {
    const auto here = [&](Value value) {
      return at(value, place / shape.columns, place % shape.columns);
    };
    if (op.is_masked && here(op.operands[operands.size()]).bits == 0) continue;
    for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = here(operands[i]).to_integer();
    // A tile may hang over the tensor's edge. A scalar index that does is a mistake.
    if (shape.is_tile() && !memory_.locate(op, indices)) continue;
    if (is_watched) memory_.note_read(op, indices, first_element_);
    if (!op.results.empty()) loaded[place] = memory_.load(op, indices);
    if (op.code == Opcode::store)
      memory_.store(op, indices, here(op.operands.back()).bits, first_element_);
  }
  if (!op.results.empty()) values_[op.result()].bits = std::move(loaded);
}

}  // namespace kiln::ir::interpreter
