// Dots, their waits, and the sums that they make.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "codegen/cuda/interpreter/warp.hpp"

namespace kiln::codegen::cuda::interpreter {

/// The rows of a left factor, or the columns of a right one, that a warp multiplies.
class Warp::Factor {
 public:
  Factor(Warp& warp, const Op& op, std::size_t side)
      : dot_(warp.grid_.dot_of(op)),
        depth_(round_up(dot_.depth, dot_.instruction->depth)),
        count_(side == 0 ? dot_.shape.rows : dot_.shape.columns),
        depth_runs_down_(dot_.depth_runs_down(side)) {
    if (dot_.must_transpose(side) && warp.grid_.storage(op.operands[side]) == Storage::shared)
      trap(op, "this instruction cannot transpose its factor");
    const Value tile = op.operands[side];
    if (warp.grid_.storage(tile) == Storage::shared) {
      slot = &warp.slot_of(tile);
      view.emplace(warp.block_.view(op, *slot));
      return;
    }
    Frame frame =
        Frame::in_layout(warp.grid_.layout_of(tile), warp.kernel_.shape(tile), warp.index_);
    const SharedTile values = warp.at(op, tile, frame);
    for_each_index(frame.size(), [&](Index i) {
      int line = frame.row(i);
      int k = frame.column(i);
      if (depth_runs_down_) std::swap(line, k);
      std::vector<double>& own = line_at(line);
      own.resize(depth_, NAN);
      own.at(k) = ir::Scalar{warp.kernel_.dtype(tile), (*values)[i]}.to_double();
    });
  }

  /// Tensor cores read past the tile's edge, and get whatever is there.
  const std::vector<double>& operator[](int line) {
    if (!dot_.instruction->uses_tensor_cores()) line = std::min(line, count_ - 1);
    std::vector<double>& own = line_at(line);
    for (auto k = static_cast<int>(own.size()); k < depth_; ++k) {
      own.push_back(!view ? NAN
                          : as_taken(depth_runs_down_ ? view->load(k, line) : view->load(line, k)));
    }
    return own;
  }

  /// Set if it is in shared memory.
  const Slot* slot = nullptr;
  std::optional<SlotView> view;

 private:
  [[nodiscard]] double as_taken(ir::Scalar element) const {
    if (dot_.instruction->method == DotInstruction::Method::tf32) element.bits &= tf32_bits;
    return element.to_double();
  }

  std::vector<double>& line_at(std::size_t line) {
    if (line >= lines_.size()) lines_.resize(line + 1);
    return lines_[line];
  }

  const Dot& dot_;
  int depth_, count_;
  bool depth_runs_down_;
  std::vector<std::vector<double>> lines_;
};

// In f64, as the reference interpreter does.
void Warp::dot(const Op& op) {
  Frame frame = frame_of(op);
  const bool is_async = op.code == Opcode::mma_start;
  const bool is_transposed = grid_.layouts[op.attributes.layout].is_transposed;
  // A warp's MMAs run in order, so one may add to another that is pending.
  const Held& held = values_[op.operands[2]];
  const SharedTile addend =
      grid_.can_overlap(op) && held.mma != nullptr ? held.tile : at(op, op.operands[2], frame);
  const SharedTile scale = op.operands.size() > 3 ? at(op, op.operands[3], frame) : nullptr;
  const DType dtype = kernel_.dtype(op.result());
  const auto number = [&](std::uint64_t bits) { return ir::Scalar{dtype, bits}.to_double(); };
  Factor left(*this, op, 0);
  Factor right(*this, op, 1);
  define(op, Tile::of(frame.size(), [&](Index i) {
           const std::vector<double>& a = left[is_transposed ? frame.column(i) : frame.row(i)];
           const std::vector<double>& b = right[is_transposed ? frame.row(i) : frame.column(i)];
           double total = scale ? 0 : number((*addend)[i]);
           for (std::size_t k = 0; k < a.size(); ++k) total += a[k] * b[k];
           if (scale) total = total * number((*scale)[i]) + number((*addend)[i]);
           return ir::sum_of_dot(dtype, total);
         }));
  const Access access = is_async ? Access{&op, Access::Kind::read, block_.tick(dots_), true}
                                 : by_threads(op, Access::Kind::read);
  for (Factor* factor : {&left, &right}) {
    if (factor->view) note(*factor->slot, std::move(*factor->view), access);
  }
  if (!is_async) return;
  block_.note_mma(op, index_ / 4, access.stamp.time);
  values_[op.result()].mma = std::make_shared<Mma>(Mma{&op, access.stamp});
  pending_.push_back({values_[op.result()].mma, {left.slot, right.slot}});
}

void Warp::mma_wait(const Op& op) {
  for (; std::ssize(pending_) > op.attributes.number; pending_.pop_front()) {
    pending_.front().mma->has_landed = true;
    clock_.see(pending_.front().mma->stamp);
  }
  for (const Value value : op.operands) {
    Mma* mma = values_[value].mma.get();
    if (mma == nullptr) continue;
    if (!mma->has_landed) {
      trap(op, fmt::format("this wait leaves the MMA at line {} pending, but names its result",
                           mma->op->location.line));
    }
    mma->is_named = true;
  }
}

// As SumAside in device/long_sums.cuh.
void Warp::long_sum(const Op& op) {
  const LongSum& plan = grid_.long_sums[op.attributes.number];
  Aside& aside = asides_[op.attributes.number];
  const auto f32 = [](Opcode code) { return ir::evaluator(code, DType::f32, DType::f32); };
  Frame frame = Frame::in_layout(grid_.layouts[plan.layout], plan.shape, index_);
  Tile value = *at(op, op.operands[0], frame);
  const bool has_contents = aside.steps > plan.period;
  if (op.code == Opcode::scale_aside) {
    if (has_contents) aside.factors = apply(f32(Opcode::multiply), aside.factors, value, value);
    return;
  }
  const bool is_end = op.code == Opcode::add_aside;
  const int steps = is_end ? 0 : aside.steps + static_cast<int>(scalar(op, op.operands[1]));
  const bool moves = !is_end && (steps - 1) / plan.period != (aside.steps - 1) / plan.period;
  if (has_contents && (is_end || moves))
    value = apply(f32(Opcode::fma), aside.sum, aside.factors, value);
  if (moves) aside = {std::exchange(value, Tile(0)), Tile(std::bit_cast<std::uint32_t>(1.0F))};
  aside.steps = steps;
  define(op, std::move(value));
}

}  // namespace kiln::codegen::cuda::interpreter
