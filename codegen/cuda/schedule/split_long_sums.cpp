#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/accumulation.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

class SumSplitter {
 public:
  explicit SumSplitter(Grid& grid)
      : grid_(grid), kernel_(grid.kernel), definitions_(definitions_in(kernel_, kernel_.body)) {}

  void run() {
    walk(grid_.program(), [&](Op& op) {
      for (std::size_t i = 0; op.code == Opcode::loop && i < op.results.size(); ++i)
        consider(op, i);
    });
    rewrite(kernel_, grid_.program(), [&](Op& op, Builder& builder) {
      if (op.code == Opcode::loop) return rewrite_loop(op, builder);
      if (op.results.empty() || !rescales_.contains(op.result())) return false;
      const auto [factor, attributes] = rescales_.at(op.result());
      builder.add(op.code) = std::move(op);
      builder.add(Opcode::scale_aside, {factor}).attributes = attributes;
      return true;
    });
  }

 private:
  struct Laps {
    int length = 1 << 30;
    /// The loop's variables that are long sums.
    std::map<std::size_t, ir::Attributes> sums;
  };

  /// So many terms lose less than rounding the sum to their own type does, or in f32, than 256
  /// additions. 0 stands for a dot that needs no laps.
  [[nodiscard]] int most_terms(const Op& dot) const {
    const DotInstruction& instruction = *grid_.dot_of(dot).instruction;
    if (instruction.method == DotInstruction::Method::split) return 256 * instruction.most_terms;
    if (!instruction.uses_tensor_cores() || instruction.most_terms > 0) return 0;
    return kernel_.dtype(dot.operands[0]) == DType::bf16 ? 1 << 16 : 1 << 14;
  }

  [[nodiscard]] bool is_short(const Op& loop, int iterations) const {
    const Op* first = definitions_[loop.operands[0]];
    const Op* end = definitions_[loop.operands[1]];
    const auto is_known = [](const Op* op) {
      return op != nullptr && op->code == Opcode::constant;
    };
    return is_known(first) && is_known(end) &&
           end->literal.to_integer() - first->literal.to_integer() <= iterations;
  }

  void consider(Op& loop, std::size_t variable) {
    const Value total = loop.results[variable];
    if (!grid_.is_in_mma_layout(total) || kernel_.dtype(total) != DType::f32) return;
    const Layout& layout = grid_.layout_of(total);
    const auto steps = trace_accumulation(loop, variable).value_or(std::vector<AccumulationStep>());
    std::vector<const AccumulationStep*> dots;
    std::map<const Op*, int> terms;
    int length = 1 << 30;
    for (const AccumulationStep& step : steps) {
      if (step.factor != no_value && layout.orient(kernel_.shape(step.factor)).columns > 1) return;
      const int most = step.op->code == Opcode::dot ? most_terms(*step.op) : 0;
      if (most == 0) continue;
      // Outer loops are visited first.
      if (claimed_.contains(step.op)) return;
      const int each = terms[step.loop] += grid_.dot_of(*step.op).depth;
      length =
          std::min(length, static_cast<int>(std::bit_floor<unsigned>(std::max(most / each, 1))));
      if (size_of(kernel_.dtype(step.loop->operands[0])) >= 4) dots.push_back(&step);
    }
    if (dots.empty() || (terms.size() == 1 && terms.contains(&loop) && is_short(loop, length)))
      return;
    const ir::Attributes sum{.layout = kernel_.values[total].home,
                             .number = static_cast<int>(grid_.long_sums.size())};
    grid_.long_sums.push_back({kernel_.shape(total), sum.layout, length});
    totals_[total] = sum;
    for (const AccumulationStep* dot : dots) {
      Laps& laps = laps_[LoopView{*dot->loop}.index()];
      laps.length = std::min(laps.length, length);
      laps.sums[dot->variable] = sum;
    }
    for (const AccumulationStep& step : steps) {
      claimed_.insert(step.op);
      if (step.factor != no_value) rescales_[step.op->result()] = {step.factor, sum};
    }
  }

  bool rewrite_loop(Op& op, Builder& builder) {
    std::vector<Op> after;
    for (Value& result : op.results) {
      if (!totals_.contains(result)) continue;
      Op& add = Builder(kernel_, after, op.location).add(Opcode::add_aside);
      add.attributes = totals_.at(result);
      add.results = {result};
      add.operands = {result = kernel_.new_value_like(result)};
    }
    if (const auto laps = laps_.find(LoopView{op}.index()); laps != laps_.end()) {
      cut_into_laps(std::move(op), laps->second, builder);
    } else {
      builder.add(op.code) = std::move(op);
    }
    for (Op& add : after) builder.add(add.code) = std::move(add);
    return true;
  }

  void cut_into_laps(Op op, const Laps& laps, Builder& b) {
    const LoopView loop{op};
    const DType dtype = kernel_.dtype(loop.index());
    const DType counter = size_of(dtype) == 8 ? DType::u64 : DType::u32;
    const Value first = loop.first();
    const Value end = loop.end();
    const Value length = b.integer(laps.length, counter);
    const Value one = b.integer(1, counter);
    const Value span = b.cast(b.apply(Opcode::subtract, {end, first}), counter);
    const Value whole = b.apply(Opcode::divide, {b.apply(Opcode::subtract, {span, one}), length});
    const Value zero = b.integer(0, counter);
    const Value count = b.apply(Opcode::select, {b.apply(Opcode::less, {first, end}),
                                                 b.apply(Opcode::add, {whole, one}), zero});

    Op outer{.code = Opcode::loop,
             .operands = op.operands,
             .results = op.results,
             .location = op.location,
             .is_while = op.is_while};
    outer.operands[0] = zero;
    outer.operands[1] = count;
    Block& body = outer.blocks.emplace_back();
    body.arguments = {kernel_.new_value(counter, "lap")};
    Builder in(kernel_, body.ops, op.location);
    loop.first() =
        in.apply(Opcode::add,
                 {first, in.cast(in.apply(Opcode::multiply, {body.arguments[0], length}), dtype)});
    const Value left = in.cast(in.apply(Opcode::subtract, {end, loop.first()}), counter);
    const Value steps = in.apply(Opcode::min, {left, length});
    loop.end() = in.apply(Opcode::add, {loop.first(), in.cast(steps, dtype)});
    for (std::size_t i = 0; i < loop.variables(); ++i) {
      body.arguments.push_back(loop.initial(i) = kernel_.new_value_like(op.results[i]));
      body.yields.push_back(op.results[i] = kernel_.new_value_like(op.results[i]));
      if (!laps.sums.contains(i)) continue;
      const ir::Attributes sum = laps.sums.at(i);
      const Op move{
          .code = Opcode::set_aside, .operands = {loop.initial(i), steps}, .attributes = sum};
      loop.initial(i) =
          add_tile(grid_, in, move, op.results[i], Storage::registers, sum.layout).result();
    }
    op.attributes.flag = true;
    body.ops.push_back(std::move(op));
    b.add(outer.code) = std::move(outer);
  }

  Grid& grid_;
  ir::Kernel& kernel_;
  std::vector<const Op*> definitions_;
  std::set<const Op*> claimed_;
  /// By the loop's index, by the outermost loop's result, and by the product's.
  std::map<Value, Laps> laps_;
  std::map<Value, ir::Attributes> totals_;
  std::map<Value, std::pair<Value, ir::Attributes>> rescales_;
};

}  // namespace

Grid split_long_sums(Grid grid) {
  SumSplitter(grid).run();
  return grid;
}

}  // namespace kiln::codegen::cuda
