#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/emitter.hpp"
#include "ir/passes/passes.hpp"
#include "ir/reduction.hpp"

namespace kiln::ir {
namespace {

/// One `reduce each` on its way through the stages.
struct Reduction {
  Value result;
  /// Add, min or max: a bool is joined as an i32.
  Opcode combiner;
  DType dtype;
  /// The scratch in which the latest stage has left one value for each of its blocks.
  int parts = -1;
};

class Expander {
 public:
  Expander(Kernel& kernel, Location location)
      : kernel_(kernel), out_(kernel, kernel.body.ops, location) {}

  void expand(Op each) {
    Block& body = each.blocks[0];
    if (each.block_size == 0) {
      each.block_size = reduction_chunk;
      body.arguments.push_back(kernel_.new_value(DType::i64));
    }
    const std::int64_t block_size = each.block_size;
    Value count = blocks_in(each.operands[0], block_size);
    Emitter inside(kernel_, body.ops, each.location);
    for (const std::size_t i : std::views::reverse(each.member_results)) {
      Reduction& reduction = reductions_.emplace_back(reduction_of(each, i));
      leave_parts(reduction, inside.cast(body.yields[i], reduction.dtype), count, body);
      const auto at = static_cast<std::ptrdiff_t>(i);
      each.results.erase(each.results.begin() + at);
      each.combiners.erase(each.combiners.begin() + at);
      body.yields.erase(body.yields.begin() + at);
    }
    each.member_results.clear();
    kernel_.body.ops.push_back(std::move(each));

    if (block_size < reduction_chunk) {
      count = add_stage(count, reduction_chunk / block_size,
                        [](const Reduction& reduction, Value index, Emitter& out) {
                          return out.load(reduction.parts, {index});
                        });
    }
    add_stage(out_.integer(reduction_width), reduction_width,
              [&](const Reduction& reduction, Value index, Emitter& out) {
                return accumulate(reduction, index, count, out);
              });
    for (const Reduction& reduction : reductions_) {
      Value total = out_.load(reduction.parts, {out_.integer(0)});
      if (kernel_.dtype(reduction.result) == DType::boolean)
        total = out_.apply(Opcode::greater, {total, out_.integer(0, DType::i32)});
      out_.add(Opcode::cast, {total}).results = {reduction.result};
    }
  }

 private:
  [[nodiscard]] Reduction reduction_of(const Op& each, std::size_t i) const {
    const Value result = each.results[i];
    if (each.combiners[i] == Opcode::logical_and) return {result, Opcode::min, DType::i32};
    if (each.combiners[i] == Opcode::logical_or) return {result, Opcode::max, DType::i32};
    return {result, each.combiners[i], kernel_.dtype(result)};
  }

  Value blocks_in(Value count, std::int64_t size) {
    const Value some = out_.apply(Opcode::max, {count, out_.integer(0)});
    const Value rounded = out_.apply(Opcode::add, {some, out_.integer(size - 1)});
    return out_.apply(Opcode::divide, {rounded, out_.integer(size)});
  }

  /// Makes the stage with that body store each block's result to new scratch.
  void leave_parts(Reduction& reduction, Value value, Value blocks, Block& body) {
    reduction.parts = static_cast<int>(kernel_.parameters.size());
    kernel_.parameters.push_back(
        {.name = "parts",
         .kind = Parameter::Kind::scratch,
         .type = reduction.dtype,
         .is_written = true,
         .per_member = true,
         .location = out_.location(),
         .value = kernel_.new_input(DType::u64, "parts", {.index = reduction.parts}),
         .extents = {blocks}});
    out_.add(Opcode::scratch, {blocks}).parameter = reduction.parts;
    Opcode join = Opcode::block_sum;
    if (reduction.combiner != Opcode::add)
      join = reduction.combiner == Opcode::min ? Opcode::block_min : Opcode::block_max;
    Emitter inside(kernel_, body.ops, out_.location());
    inside.store(reduction.parts, {body.arguments[1]}, inside.apply(join, {value}));
  }

  /// Joins what `term` gives in blocks, and returns their number.
  template <typename Term>
  Value add_stage(Value count, std::int64_t block_size, const Term& term) {
    const Value blocks = blocks_in(count, block_size);
    Op each{.code = Opcode::each,
            .operands = {count},
            .blocks = std::vector<Block>(1),
            .location = out_.location(),
            .block_size = block_size};
    Block& body = each.blocks[0];
    body.arguments = {kernel_.new_value(DType::i64), kernel_.new_value(DType::i64)};
    Emitter inside(kernel_, body.ops, each.location);
    for (Reduction& reduction : reductions_)
      leave_parts(reduction, term(reduction, body.arguments[0], inside), blocks, body);
    kernel_.body.ops.push_back(std::move(each));
    return blocks;
  }

  /// Folds the chunks that belong to that accumulator.
  Value accumulate(const Reduction& reduction, Value accumulator, Value chunks, Emitter& out) {
    const Value rounds = blocks_in(chunks, reduction_width);
    const Value identity = out.constant(identity_of(reduction.combiner, reduction.dtype));
    Block body{.arguments = {kernel_.new_value(DType::i64), kernel_.new_value(reduction.dtype)}};
    Emitter inside(kernel_, body.ops, out.location());
    const Value start = inside.times(body.arguments[0], inside.integer(reduction_width));
    const Value chunk = inside.apply(Opcode::add, {start, accumulator});
    const Value joined = inside.apply(reduction.combiner,
                                      {body.arguments[1], inside.load(reduction.parts, {chunk})});
    const Value exists = inside.apply(Opcode::less, {chunk, chunks});
    body.yields = {inside.apply(Opcode::select, {exists, joined, body.arguments[1]})};
    Op& loop = out.add(Opcode::loop, reduction.dtype, {out.integer(0), rounds, identity});
    loop.blocks.push_back(std::move(body));
    return loop.result();
  }

  Kernel& kernel_;
  Emitter out_;
  std::vector<Reduction> reductions_;
};

}  // namespace

Kernel expand_member_reductions(Kernel kernel) {
  const auto has_some = [](const Op& op) { return !op.member_results.empty(); };
  if (std::ranges::none_of(kernel.body.ops, [&](const Op& op) { return contains(op, has_some); }))
    return kernel;
  // Scratch needs its stage at the top level.
  kernel = simplify(std::move(kernel));
  for (Op& op : std::exchange(kernel.body.ops, {})) {
    if (has_some(op)) {
      Expander expander(kernel, op.location);
      expander.expand(std::move(op));
    } else {
      kernel.body.ops.push_back(std::move(op));
    }
  }
  return kernel;
}

}  // namespace kiln::ir
