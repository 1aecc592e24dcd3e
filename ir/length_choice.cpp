#include "ir/length_choice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace kiln::ir {
namespace {

/// Empty if they are not known, or are many.
using Candidates = std::set<std::uint64_t>;

Candidates results_of(Evaluator evaluate, const std::array<Candidates, 3>& operands, bool is_bool) {
  Candidates results;
  for (const std::uint64_t a : operands[0]) {
    for (const std::uint64_t b : operands[1]) {
      for (const std::uint64_t c : operands[2]) results.insert(evaluate(a, b, c));
    }
  }
  if (results.empty() && is_bool) return {0, 1};
  return results;
}

Candidates candidates_of(const Kernel& kernel, const Op& op, Evaluator evaluate,
                         const std::map<Value, Candidates>& known) {
  if (op.code == Opcode::constant) return {op.literal.bits};
  std::array<Candidates, 3> operands{{{0}, {0}, {0}}};
  for (std::size_t i = 0; i < op.operands.size(); ++i)
    operands[i] = known.contains(op.operands[i]) ? known.at(op.operands[i]) : Candidates();
  return results_of(evaluate, operands, kernel.dtype(op.result()) == DType::boolean);
}

bool is_threshold(const std::vector<Op>& ops, Value result) {
  return ops.size() == 2 && ops[0].code == Opcode::constant && ops[1].result() == result &&
         ops[1].code == Opcode::less_equal && ops[1].operands[1] == ops[0].result();
}

std::string literal_text(DType dtype, std::uint64_t bits) {
  const std::string text = Scalar{dtype, bits}.to_string();
  return dtype == DType::boolean ? text : fmt::format("{}({})", name_of(dtype), text);
}

std::string expression_text(const Kernel& kernel, const Op& op,
                            const std::map<Value, std::string>& texts) {
  std::vector<std::string_view> operands;
  operands.reserve(op.operands.size());
  for (const Value operand : op.operands) operands.emplace_back(texts.at(operand));
  const OpcodeInfo& row = info(op.code);
  const std::string_view type = name_of(kernel.dtype(op.result()));
  if (op.code == Opcode::cast) return fmt::format("{}({})", type, operands[0]);
  if (op.code == Opcode::bitcast) return fmt::format("bitcast({}, {})", type, operands[0]);
  if (row.notation == Notation::infix)
    return fmt::format("{} {} {}", operands[0], row.spelling, operands[1]);
  return fmt::format("{}({})", row.spelling, fmt::join(operands, ", "));
}

}  // namespace

LengthChoice::LengthChoice(const Kernel& kernel, const std::vector<Op>& ops, Value result,
                           Location where) {
  const auto refuse = [&](std::string_view problem) {
    fail(where, fmt::format("a default must be a literal, or for a 'const' {}", problem),
         "such as: length <= 8, or: select(length <= 128, 128, i32(1024))");
  };
  std::map<Value, std::size_t> registers;
  std::vector<std::string_view> names;
  std::vector<std::string> parameters;
  std::map<Value, std::string> texts;
  std::map<std::string, std::string> locals;
  std::string body;
  const auto register_of = [&](Value value) {
    if (registers.contains(value)) return registers[value];
    const auto found = std::ranges::find(kernel.dimensions, value, &Dimension::value);
    if (found == kernel.dimensions.end()) refuse("depend on dimensions alone");
    texts[value] = fmt::format("d{}", names.size());
    parameters.push_back(texts[value] + ": i64");
    names.push_back(found->name);
    steps_.push_back({.dimension = static_cast<int>(found - kernel.dimensions.begin())});
    return registers[value] = steps_.size() - 1;
  };
  std::map<Value, Candidates> known;
  for (const Op& op : ops) {
    const bool is_literal = op.code == Opcode::constant;
    if (!is_arithmetic(op.code) || (op.operands.empty() && !is_literal) ||
        kernel.type(op.result()).is_variable()) {
      refuse("be arithmetic on dimensions, with 'select' in place of 'if'");
    }
    Step step{.bits = op.literal.bits};
    for (std::size_t i = 0; i < op.operands.size(); ++i)
      step.operands.at(i) = register_of(op.operands[i]);
    if (!is_literal) {
      step.operand_count = op.operands.size();
      step.is_bool = kernel.dtype(op.result()) == DType::boolean;
      step.evaluate =
          evaluator(op.code, kernel.dtype(op.operands.back()), kernel.dtype(op.result()));
      if (step.evaluate == nullptr) refuse("be plain arithmetic on dimensions");
    }
    Candidates all = candidates_of(kernel, op, step.evaluate, known);
    if (all.size() == 1) {
      step = {.bits = *all.begin()};
      texts[op.result()] = literal_text(kernel.dtype(op.result()), step.bits);
    } else {
      const auto [local, is_new] =
          locals.try_emplace(expression_text(kernel, op, texts), fmt::format("v{}", locals.size()));
      if (is_new) body += fmt::format("  let {} = {}\n", local->second, local->first);
      texts[op.result()] = local->second;
    }
    if (all.size() <= most_candidates) known[op.result()] = std::move(all);
    registers[op.result()] = std::ranges::find(steps_, step) - steps_.begin();
    if (registers[op.result()] == steps_.size()) steps_.push_back(step);
    if (steps_.size() > most_steps) refuse(fmt::format("take at most {} operations", most_steps));
  }
  result_ = register_of(result);
  candidates_.assign(known[result].begin(), known[result].end());
  if (candidates_.empty()) refuse(fmt::format("choose among {} values or fewer", most_candidates));
  if (is_threshold(ops, result) && !names.empty()) {
    threshold_ = fmt::format("{} <= {}", names[0], ops[0].literal.to_string());
    return;
  }
  dimensions_ = fmt::to_string(fmt::join(names, ", "));
  function_ = fmt::format("({}) -> {} {{\n{}  return {}\n}}\n", fmt::join(parameters, ", "),
                          name_of(kernel.dtype(result)), body, texts.at(result));
}

std::vector<std::uint64_t> LengthChoice::candidates(const std::vector<bool>& is_zero) const {
  std::vector<Candidates> known;
  for (const Step& step : steps_) {
    Candidates all{step.bits};
    if (step.evaluate != nullptr) {
      std::array<Candidates, 3> operands{{{0}, {0}, {0}}};
      for (std::size_t i = 0; i < step.operand_count; ++i) operands[i] = known[step.operands[i]];
      all = results_of(step.evaluate, operands, step.is_bool);
    }
    const bool is_free = step.dimension >= 0 && !is_zero[step.dimension];
    known.push_back(is_free || all.size() > most_candidates ? Candidates() : std::move(all));
  }
  return {known[result_].begin(), known[result_].end()};
}

std::string LengthChoice::summary() const {
  return function_.empty() ? threshold_ : "by " + dimensions_;
}

std::string LengthChoice::definition(std::string_view function) const {
  return function_.empty() ? "" : fmt::format("fn {}{}", function, function_);
}

std::string LengthChoice::expression(std::string_view function) const {
  return function_.empty() ? threshold_ : fmt::format("{}({})", function, dimensions_);
}

std::uint64_t LengthChoice::choose(std::span<const std::int64_t> dimensions) const {
  // Each is written before it is read.
  std::array<std::uint64_t, most_steps> registers;
  for (std::size_t i = 0; const auto& [evaluate, from, bits, dimension, count, is_bool] : steps_) {
    if (evaluate != nullptr) {
      std::array<std::uint64_t, 3> operands{};
      for (std::size_t k = 0; k < count; ++k) operands[k] = registers[from[k]];
      registers[i++] = evaluate(operands[0], operands[1], operands[2]);
    } else {
      // A dimension that only absent tensors have is not bound, and counts as 0.
      registers[i++] = dimension < 0 ? bits : std::max<std::int64_t>(dimensions[dimension], 0);
    }
  }
  return registers[result_];
}

}  // namespace kiln::ir
