#include "ir/derivatives/reverse.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

namespace kiln::ir::derivatives {
namespace {

Value take(Adjoints& adjoints, Value value) {
  const auto entry = adjoints.extract(value);
  return entry ? entry.mapped() : no_value;
}

bool is_store(const Op& op) { return op.code == Opcode::store; }

/// Whether its condition may be a tile.
bool may_select(const Op& branch) {
  return !contains(
      branch, [](const Op& op) { return !is_arithmetic(op.code) && op.code != Opcode::branch; });
}

/// Gives a loop one more variable, whose next value the caller yields.
Value carry(Kernel& kernel, Op& loop, Value initial) {
  loop.operands.push_back(initial);
  loop.results.push_back(kernel.new_value(kernel.type(initial)));
  return loop.blocks[0].arguments.emplace_back(kernel.new_value(kernel.type(initial)));
}

}  // namespace

Reverse::Reverse(Kernel& kernel, Declarations& declarations, Gradients* gradients,
                 const Block& whole, std::span<const Value> seeds, Setting setting)
    : kernel_(kernel),
      declarations_(declarations),
      gradients_(gradients),
      active_(active_values(kernel, declarations, whole, seeds,
                            [&](int tensor) { return gradients && gradients->has(tensor); })),
      setting_(setting),
      copies_(kernel, declarations) {}

Value Reverse::shaped(Value adjoint, Value value, Emitter& out) {
  if (setting_ != Setting::grid) return adjoint;
  return out.add(Opcode::sum_to, kernel_.type(adjoint), {adjoint, copies_[value]}).result();
}

Value Reverse::zero_for(Value value, Emitter& out) {
  return out.number(0, wide(kernel_, kernel_.type(value)));
}

void Reverse::pass(Value value, Value amount, Adjoints& adjoints, Emitter& out) {
  if (amount == no_value || !active_.contains(value)) return;
  amount = shaped(out.cast(amount, wide(kernel_, kernel_.type(value))), value, out);
  const auto [known, is_first] = adjoints.try_emplace(value, amount);
  if (!is_first) known->second = out.apply(Opcode::add, {known->second, amount});
}

Adjoints Reverse::recompute_and_sweep(const Block& block, std::span<const Value> seeds,
                                      std::vector<Op>& into) {
  copies_.copy(block.ops, into);
  return sweep(block, seeds, into);
}

Adjoints Reverse::sweep(const Block& block, std::span<const Value> seeds, std::vector<Op>& into) {
  Adjoints adjoints;
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    Emitter out(kernel_, into, into.empty() ? kernel_.location : into.back().location);
    pass(block.yields[i], seeds[i], adjoints, out);
  }
  for (const Op& op : std::views::reverse(block.ops)) reverse(op, adjoints, into);
  return adjoints;
}

void Reverse::reverse(const Op& op, Adjoints& adjoints, std::vector<Op>& into) {
  std::vector<Value> seeds;
  seeds.reserve(op.results.size());
  for (const Value result : op.results) seeds.push_back(take(adjoints, result));
  Emitter out(kernel_, into, op.location);
  if (const DeclaredPass* declared = declarations_.pass_of(op))
    return reverse_declared(op, *declared, adjoints, into);
  const bool is_seeded = std::ranges::count(seeds, no_value) < std::ssize(seeds);
  if (!is_seeded && !contains(op, is_store)) return;
  if (gradients_ == nullptr && contains(op, is_store))
    fail(op.location, "a function that 'derivative' is applied to cannot store");
  if (op.code == Opcode::branch) return reverse_branch(op, seeds, adjoints, out, into);
  if (repeats_stages(op)) fail(op.location, "a 'for' round stages has no derivative");
  if (op.code == Opcode::loop) return reverse_loop(op, seeds, adjoints, out);
  if (is_stage(op) && gradients_ != nullptr) return reverse_stage(op, seeds, adjoints, out, into);
  if (!op.blocks.empty())
    fail(op.location, fmt::format("'{}' has no derivative here", info(op.code).spelling));
  if (op.code == Opcode::load || is_store(op))
    return reverse_access(op, is_seeded ? seeds[0] : no_value, adjoints, out);
  reverse_operation(op, seeds[0], adjoints, out);
}

void Reverse::reverse_access(const Op& op, Value seed, Adjoints& adjoints, Emitter& out) {
  const bool is_erased = kernel_.parameters[op.parameter].is_erased;
  if (is_erased && setting_ == Setting::grid) {
    fail(op.location, "a grid's access to a [*n] tensor has no derivative",
         "declare its axes, as in f32[size]");
  }
  if (op.code == Opcode::load && is_erased) {
    active_.insert(gradients_->element_of(op.parameter));
    return pass(gradients_->element_of(op.parameter), seed, adjoints, out);
  }
  if (op.code == Opcode::load)
    return gradients_->add(op.parameter, copies_[op.operands], op.is_masked, seed, setting_, out);
  const Value value = op.operands.back();
  if (!active_.contains(value)) return;
  if (op.is_atomic && op.combiner != Opcode::add) {
    fail(op.location, "an atomic minimum or maximum of floats has no derivative",
         "if nothing changes with it, as with a softmax's shift, pass the value through detach(x)");
  }
  Value amount =
      gradients_->of_stored(op, copies_[std::span(op.operands).first(op.operands.size() - 1)], out);
  if (amount != no_value && gradients_->is_stored_by_block(op)) {
    const Value index = copies_[stage_->blocks[0].arguments[0]];
    const Value position = out.apply(Opcode::remainder, {index, out.integer(stage_->block_size)});
    amount = out.only(out.equal(position, out.integer(0)), amount);
  }
  pass(value, amount, adjoints, out);
}

void Reverse::reverse_branch(const Op& op, std::span<const Value> seeds, Adjoints& adjoints,
                             Emitter& out, std::vector<Op>& into) {
  const Value condition = copies_[op.operands[0]];
  // Elements must be chosen before they are summed.
  if (setting_ == Setting::grid && may_select(op)) {
    for (const Block& arm : op.blocks) {
      const Value is_taken =
          &arm == op.blocks.data() ? condition : out.apply(Opcode::logical_not, {condition});
      std::vector<Value> own(seeds.begin(), seeds.end());
      for (Value& seed : own) seed = seed == no_value ? seed : out.only(is_taken, seed);
      for (const auto& [value, amount] : recompute_and_sweep(arm, own, into))
        pass(value, amount, adjoints, out);
    }
    return;
  }
  std::vector<Block> arms(2);
  std::array<Adjoints, 2> found;
  Adjoints passed;
  for (std::size_t k = 0; k < 2; ++k) {
    found[k] = recompute_and_sweep(op.blocks[k], seeds, arms[k].ops);
    passed.insert(found[k].begin(), found[k].end());
  }
  std::vector<Value> results;
  for (auto& [value, result] : passed) {
    for (std::size_t k = 0; k < 2; ++k) {
      Emitter inside(kernel_, arms[k].ops, op.location);
      arms[k].yields.push_back(found[k].contains(value) ? found[k][value]
                                                        : zero_for(value, inside));
    }
    result = results.emplace_back(kernel_.new_value(kernel_.type(result)));
  }
  Op& branch = out.add(Opcode::branch, {condition});
  branch.blocks = std::move(arms);
  branch.results = std::move(results);
  for (const auto& [value, result] : passed) pass(value, result, adjoints, out);
}

/// A loop of sums and extremes runs forward again: what an iteration adds to a result has the
/// result's gradient, or has it if it is the first to reach the extreme.
Op Reverse::replay_loop(const Op& op, std::span<const Value> seeds,
                        std::span<const Opcode> combiners, Adjoints& outer) {
  const LoopView view{op};
  const std::vector<Value> finals = copies_[op.results];
  Op loop = copies_.heading(op);
  Block& body = loop.blocks.emplace_back();
  for (const Value argument : view.body().arguments)
    body.arguments.push_back(copies_.define(argument));
  for (const Value result : op.results) loop.results.push_back(kernel_.new_value_like(result));
  copies_.copy(view.body().ops, body.ops);
  body.yields = copies_[view.body().yields];
  Emitter inside(kernel_, body.ops, op.location);
  std::vector<Value> own(seeds.begin(), seeds.end());
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i] == no_value || combiners[i] == Opcode::add) continue;
    const Value was_short =
        inside.apply(Opcode::logical_not, {inside.reaches(body.arguments[i + 1], finals[i])});
    own[i] = inside.only(was_short, inside.only(inside.reaches(body.yields[i], finals[i]), own[i]));
  }
  outer = sweep(view.body(), own, body.ops);
  for (std::size_t i = 0; i < own.size(); ++i) outer.erase(view.current(i));
  return loop;
}

Value Reverse::count_iterations(const Op& loop, Emitter& out) {
  std::vector<Op> ops;
  copies_.copy({&loop, 1}, ops);
  Op& counting = ops.back();
  const Value count = carry(kernel_, counting, out.integer(0));
  Emitter inside(kernel_, counting.blocks[0].ops, loop.location);
  counting.blocks[0].yields.push_back(inside.apply(Opcode::add, {count, inside.integer(1)}));
  return (out.add(Opcode::loop) = std::move(counting)).results.back();
}

/// Any other loop runs backward, and works out each iteration's variables again from the start. Its
/// first variables are the adjoints of the active ones.
Op Reverse::rewind_loop(const Op& op, std::span<const Value> seeds, Adjoints& outer, Emitter& out) {
  const LoopView view{op};
  const Value first = copies_[view.first()];
  const Value end = op.is_while ? count_iterations(op, out) : copies_[view.end()];
  Op loop{.code = Opcode::loop, .operands = {first, end}, .location = op.location};
  Block& body = loop.blocks.emplace_back(Block{{kernel_.new_value_like(view.index())}});
  std::vector<Value> own(seeds.size(), no_value);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (!active_.contains(op.results[i]) || !is_real(kernel_, kernel_.type(op.results[i])))
      continue;
    own[i] = carry(kernel_, loop, seeds[i] == no_value ? zero_for(op.results[i], out) : seeds[i]);
  }
  Emitter inside(kernel_, body.ops, op.location);
  const Value one = inside.cast(inside.integer(1), kernel_.type(first));
  const Value index =
      inside.apply(Opcode::subtract, {inside.apply(Opcode::subtract, {end, one}),
                                      inside.apply(Opcode::subtract, {body.arguments[0], first})});
  copies_.copy({&op, 1}, body.ops);
  LoopView{body.ops.back()}.end() = index;
  body.ops.back().is_while = false;
  copies_.rename(view.index(), index);
  for (std::size_t i = 0; i < own.size(); ++i)
    copies_.rename(view.current(i), copies_[op.results[i]]);
  outer = recompute_and_sweep(view.body(), own, body.ops);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i] == no_value) continue;
    const Value earlier = take(outer, view.current(i));
    body.yields.push_back(earlier == no_value ? zero_for(op.results[i], inside) : earlier);
  }
  return loop;
}

void Reverse::reverse_loop(const Op& op, std::span<const Value> seeds, Adjoints& adjoints,
                           Emitter& out) {
  const LoopView view{op};
  std::vector<Opcode> combiners;
  for (std::size_t i = 0; i < view.variables(); ++i) {
    const std::optional<Opcode> how = active_.contains(op.results[i])
                                          ? accumulation_of(op, i, active_, declarations_)
                                          : Opcode::add;
    if (how) combiners.push_back(*how);
  }
  const bool accumulates = combiners.size() == view.variables();
  const std::vector<Value> finals = copies_[op.results];
  Adjoints outer;
  Op loop =
      accumulates ? replay_loop(op, seeds, combiners, outer) : rewind_loop(op, seeds, outer, out);

  Emitter inside(kernel_, loop.blocks[0].ops, op.location);
  for (auto& [value, amount] : outer) {
    const Value sum = carry(kernel_, loop, zero_for(value, out));
    loop.blocks[0].yields.push_back(inside.apply(Opcode::add, {sum, amount}));
    amount = loop.results.back();
  }
  const std::vector<Value> results = loop.results;
  out.add(Opcode::loop) = std::move(loop);
  for (const auto& [value, amount] : outer) pass(value, amount, adjoints, out);
  auto rewound = results.begin();
  for (std::size_t i = 0; i < view.variables(); ++i) {
    copies_.rename(op.results[i], finals[i]);
    if (!active_.contains(op.results[i]) || !is_real(kernel_, kernel_.type(op.results[i])))
      continue;
    Value amount = accumulates ? seeds[i] : *rewound++;
    if (accumulates && amount != no_value && combiners[i] != Opcode::add)
      amount = out.only(out.reaches(copies_[view.initial(i)], finals[i]), amount);
    pass(view.initial(i), amount, adjoints, out);
  }
}

/// How many elements give reduction `i` of the stage its value.
Value Reverse::count_ties(const Op& stage, std::size_t i, std::vector<Op>& into) {
  const std::vector<Value> extremes = copies_[stage.results];
  copies_.copy({&stage, 1}, into);
  for (std::size_t k = 0; k < extremes.size(); ++k) copies_.rename(stage.results[k], extremes[k]);
  Op& counting = into.back();
  Block& body = counting.blocks[0];
  Emitter inside(kernel_, body.ops, stage.location);
  body.yields = {inside.cast(inside.reaches(body.yields[i], extremes[i]), DType::i64)};
  counting.combiners = {Opcode::add};
  counting.results = {kernel_.new_value(DType::i64)};
  return counting.result();
}

void Reverse::reverse_stage(const Op& op, std::span<const Value> seeds, Adjoints& adjoints,
                            Emitter& out, std::vector<Op>& into) {
  const auto is_extreme = [&](std::size_t i) {
    return seeds[i] != no_value && op.combiners[i] != Opcode::add;
  };
  std::vector<Value> own(seeds.begin(), seeds.end());
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (!is_extreme(i)) continue;
    own[i] = out.apply(Opcode::divide,
                       {own[i], out.cast(count_ties(op, i, into), kernel_.type(own[i]))});
  }
  Op stage = copies_.heading(op);
  stage.combiners.clear();
  Block& body = stage.blocks.emplace_back();
  for (const Value argument : op.blocks[0].arguments)
    body.arguments.push_back(copies_.define(argument));
  copies_.copy(op.blocks[0].ops, body.ops);
  Emitter inside(kernel_, body.ops, op.location);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (is_extreme(i))
      own[i] = inside.only(inside.reaches(copies_[op.blocks[0].yields[i]], copies_[op.results[i]]),
                           own[i]);
  }
  stage_ = &op;
  setting_ = op.code == Opcode::grid ? Setting::grid : Setting::each;
  Adjoints outer = sweep(op.blocks[0], own, body.ops);
  setting_ = Setting::uniform;

  // What all the workers have used gets the sum of their adjoints.
  std::vector<std::pair<Value, int>> totals;
  std::erase_if(outer, [&](const auto& entry) {
    return gradients_->add_to_element(entry.first, body.arguments[0], entry.second, true, inside);
  });
  for (auto& [value, amount] : outer) {
    if (op.code == Opcode::grid) {
      totals.emplace_back(value, gradients_->new_total(kernel_.type(amount), op.location));
      inside.store(totals.back().second, {}, amount).is_atomic = true;
      continue;
    }
    const Type type = kernel_.type(amount).is_variable() ? DType::f64 : kernel_.type(amount);
    body.yields.push_back(inside.cast(amount, type));
    stage.combiners.push_back(Opcode::add);
    amount = stage.results.emplace_back(kernel_.new_value(type));
  }
  if (!stage.results.empty() || has_effect(stage)) into.push_back(std::move(stage));
  for (const auto& [value, total] : totals) outer[value] = out.load(total, {});
  for (const auto& [value, amount] : outer) pass(value, amount, adjoints, out);
}

}  // namespace kiln::ir::derivatives
