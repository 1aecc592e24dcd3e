#include "codegen/cuda/statements.hpp"

#include <algorithm>
#include <utility>

#include "codegen/cuda/atomics.hpp"
#include "codegen/cuda/expression.hpp"
#include "codegen/source_line.hpp"

namespace kiln::codegen::cuda {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

// Macros are upper-case or start with an underscore.
std::string identifier_for(std::string name) {
  name.erase(0, name.find_first_not_of("_0123456789"));
  std::transform(name.begin(), name.end(), name.begin(), [](char c) {
    return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  });
  return (name.empty() ? "t" : name) + "_";
}

void find_inlined(const ir::Kernel& kernel, const ir::Block& block,
                  const std::unordered_map<Value, int>& uses, std::unordered_set<Value>& inlined) {
  std::unordered_set<Value> candidates;
  for (const Op& op : block.ops) {
    for (const ir::Block& inner : op.blocks) find_inlined(kernel, inner, uses, inlined);
    if (!is_arithmetic(op.code)) {
      candidates.clear();
      continue;
    }
    for (const Value operand : op.operands) {
      if (candidates.contains(operand) && uses.at(operand) == 1) inlined.insert(operand);
    }
    if (kernel.values[op.result()].name.empty()) candidates.insert(op.result());
  }
}

}  // namespace

bool widens_quarter(const ir::Kernel& kernel, const Op& op) {
  return op.code == Opcode::cast && ir::is_quarter(kernel.dtype(op.operands[0])) &&
         !ir::is_quarter(kernel.dtype(op.result()));
}

bool rounds_to_quarter(const ir::Kernel& kernel, const Op& op) {
  return op.code == Opcode::cast && kernel.dtype(op.operands[0]) == DType::f32 &&
         ir::is_quarter(kernel.dtype(op.result()));
}

Statements::Statements(const ir::Kernel& kernel, const ir::Stage& stage, detail::CodeWriter& out)
    : kernel_(kernel),
      stage_(stage),
      out_(out),
      names_([&kernel](Value value) { return identifier_for(kernel.values[value].name); }) {
  std::unordered_map<Value, int> uses;
  for (const Op& op : stage.body.ops) for_each_use(op, [&](Value value) { ++uses[value]; });
  find_inlined(kernel, stage.body, uses, inlined_);
}

std::string Statements::text(Value value) {
  const auto known = texts_.find(value);
  return known != texts_.end() ? known->second : name(value);
}

void Statements::declare(Value value, int lanes) {
  if (!declared_.insert(value).second) return;
  if (lanes == 0) return out_.line("{} {};", type(value), name(value));
  out_.line("{} {}[{}] = {{}};", type(value), name(value), lanes);
  arrays_.insert(value);
  bind(value, name(value) + "[lane]");
}

std::string Statements::name_like(Value value) {
  return names_.fresh(identifier_for(kernel_.values[value].name));
}

void Statements::mark(ir::Location location) {
  if (location.file == nullptr) return;
  const bool is_new_file = std::exchange(file_, location.file) != location.file;
  out_.verbatim(fmt::format("#line {}{}\n", location.line,
                            is_new_file ? fmt::format(" \"{}\"", file_label(location)) : ""));
}

void Statements::define(const Op& op, const std::string& expression) {
  const Value result = op.result();
  if (inlined_.contains(result) && !declared_.contains(result) &&
      expression.size() < longest_inlined) {
    return bind(result, expression);
  }
  mark(op.location);
  if (declared_.contains(result)) return out_.line("{} = {};", text(result), expression);
  out_.line("const {} {} = {};", type(result), name(result), expression);
}

void Statements::emit(const ir::Block& block) {
  for (const Op& op : block.ops) emit(op);
}

void Statements::emit(const Op& op) {
  if (op.code == Opcode::constant) return bind(op.result(), literal(op.literal));
  if (!op.blocks.empty()) {
    return emit_control(op,
                        {[&](const ir::Block& block) { emit(block); }, [](Value) { return 0; }});
  }
  std::vector<std::string> operands;
  operands.reserve(op.operands.size() + 2);
  for (const Value operand : op.operands) operands.push_back(text(operand));
  switch (op.code) {
    case Opcode::stream_read:
      operands.insert(operands.end(), {"element(lanes, lane)", "true"});
      [[fallthrough]];
    case Opcode::read:
      if (const auto table = tables_.find(op.result()); table != tables_.end())
        return define(op, fmt::format("{}[{}]", table->second.first, text(table->second.second)));
      return define(op, fmt::format("read<{}>({})", type(op.result()), fmt::join(operands, ", ")));
    case Opcode::stream_write:
      operands.insert(operands.begin() + 1, {"element(lanes, lane)", "true"});
      [[fallthrough]];
    case Opcode::write:
      if (op.is_atomic) return update(op, operands);
      mark(op.location);
      return out_.line("write<{}>({});", type(op.operands.back()), fmt::join(operands, ", "));
    case Opcode::require: return check(op, operands);
    case Opcode::cast:
      if (const Value from = op.operands[0]; widens_quarter(kernel_, op) && is_array(from)) {
        return define(op, widened_element(kernel_.dtype(from), kernel_.dtype(op.result()),
                                          name(from), "lane"));
      }
      [[fallthrough]];
    default:
      return define(op, expression(op.code, kernel_.dtype(op.operands.back()),
                                   kernel_.dtype(op.result()), operands));
  }
}

void Statements::update(const Op& write, std::span<const std::string> operands) {
  const std::string call = atomic_update(
      kernel_, write, fmt::format("{}", fmt::join(operands.first(3), ", ")), operands.back());
  if (!write.results.empty()) return define(write, call);
  mark(write.location);
  out_.line("{};", call);
}

void Statements::check(const Op& require, std::span<const std::string> operands) {
  std::string values;
  for (std::size_t i = 1; i < operands.size(); ++i)
    values += fmt::format(", {}({})", type(require.operands[i]), operands[i]);
  mark(require.location);
  out_.line("if (!({})) report_failure(arguments.checking, {}, {}{});", operands[0],
            stage_.number_of(require), text(stage_.checked_member), values);
}

void Statements::copy(const std::string& target, const std::string& source, int lanes) {
  if (target == source) return;
  if (lanes == 0) return out_.line("{} = {};", target, source);
  out_.line("UNROLL for (int lane = 0; lane < {}; ++lane) {} = {};", lanes, target, source);
}

void Statements::assign(std::span<const Value> targets, std::span<const Value> sources,
                        const Style& style) {
  std::vector<std::string> texts;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    texts.push_back(text(sources[i]));
    // A loop that swaps its variables would otherwise read one that it has just assigned.
    if (std::find(targets.begin(), targets.end(), sources[i]) == targets.end()) continue;
    const int lanes = style.lanes_of(targets[i]);
    const std::string old = fresh_name("old");
    out_.line("{} {}{};", type(sources[i]), old, lanes > 0 ? fmt::format("[{}]", lanes) : "");
    texts.back() = lanes > 0 ? old + "[lane]" : old;
    copy(texts.back(), text(sources[i]), lanes);
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    copy(text(targets[i]), texts[i], style.lanes_of(targets[i]));
  }
}

void Statements::emit_control(const Op& op, const Style& style) {
  for (const Value result : op.results) declare(result, style.lanes_of(result));
  const ir::Block& first = op.blocks[0];
  if (op.code == Opcode::branch) {
    mark(op.location);
    out_.open("if ({})", text(op.operands[0]));
    style.emit_block(first);
    assign(op.results, first.yields, style);
    if (!op.blocks[1].ops.empty() || !op.results.empty()) out_.reopen("else");
    style.emit_block(op.blocks[1]);
    assign(op.results, op.blocks[1].yields, style);
    return out_.close();
  }
  const Value index = first.arguments[0];
  const std::span carried = std::span(first.arguments).subspan(1);
  for (std::size_t i = 0; i < carried.size(); ++i) bind(carried[i], text(op.results[i]));
  assign(op.results, std::span(op.operands).subspan(2), style);
  mark(op.location);
  out_.open("for ({0} {1} = {2}; {1} < {3}{4}; ++{1})", type(index), name(index),
            text(op.operands[0]), text(op.operands[1]),
            op.is_while ? " && " + text(carried[0]) : "");
  style.emit_block(first);
  assign(carried, first.yields, style);
  out_.close();
}

}  // namespace kiln::codegen::cuda
