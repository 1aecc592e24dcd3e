#include "ir/print.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "ir/length_choice.hpp"
#include "ir/names.hpp"
#include "kiln/detail/code_writer.hpp"

namespace kiln::ir {
namespace {

std::string print_axis(const Kernel& kernel, const Axis& axis) {
  std::string text = std::to_string(axis.size);
  if (axis.dimension >= 0) {
    const Dimension& dimension = kernel.dimensions[axis.dimension];
    text = fmt::format("{}{}{}", dimension.is_erased ? "*" : "",
                       dimension.is_constant ? "const " : "", dimension.name);
  }
  if (axis.is_optional) text += "?";
  return axis.broadcasts ? text + " | 1" : text;
}

enum class Detail : std::uint8_t { summary, whole };

std::string chooser_of(const Parameter& parameter) { return "_default_" + parameter.name; }

std::string parameter_text(const Kernel& kernel, const Parameter& parameter, Detail detail) {
  std::string text = fmt::format(
      "{}{}: ", parameter.kind == Parameter::Kind::constant ? "const " : "", parameter.name);
  if (parameter.per_member && !parameter.is_erased) text += "each ";
  if (parameter.is_written) text += parameter.is_read ? "inout " : "out ";
  text += kernel.name_of(parameter.type);
  if (parameter.is_tensor()) {
    std::vector<std::string> axes;
    axes.reserve(parameter.axes.size());
    for (const Axis& axis : parameter.axes) axes.push_back(print_axis(kernel, axis));
    text += fmt::format("[{}]", fmt::join(axes, ", "));
  }
  if (parameter.is_optional) text += "?";
  if (parameter.default_value) text += " = " + parameter.default_value->to_string();
  if (const auto& choice = parameter.default_choice) {
    text += " = ";
    text += detail == Detail::whole ? choice->expression(chooser_of(parameter)) : choice->summary();
  }
  return text;
}

std::string signature_text(const Kernel& kernel, Detail detail) {
  std::vector<std::string> variables;
  std::vector<std::string> parameters;
  variables.reserve(kernel.type_variables.size());
  for (const auto& [name, allowed] : kernel.type_variables) {
    variables.push_back(fmt::format("{}: {}", name, allowed.spelling()));
  }
  for (std::size_t i = 0; i < kernel.declared_parameters(); ++i) {
    parameters.push_back(parameter_text(kernel, kernel.parameters[i], detail));
  }
  return fmt::format("{}{}({})", kernel.name,
                     variables.empty() ? "" : fmt::format("<{}>", fmt::join(variables, ", ")),
                     fmt::join(parameters, ", "));
}

class Printer {
 public:
  Printer(const Kernel& kernel, bool keep_names)
      : kernel_(kernel), names_([&kernel, keep_names](Value value) {
          const std::string& name = kernel.values[value].name;
          return keep_names && !name.empty() ? name : "v";
        }) {
    for (const auto& dtype : detail::dtype_table) names_.reserve(std::string(dtype.name));
    for (const TypeVariable& variable : kernel.type_variables) names_.reserve(variable.name);
    for (const Dimension& dimension : kernel.dimensions)
      names_.set(dimension.value, dimension.name);
    for (const Parameter& parameter : kernel.parameters) {
      if (parameter.kind != Parameter::Kind::scratch) names_.set(parameter.value, parameter.name);
    }
    names_.reserve("v");
  }

  std::string text() {
    std::string choosers;
    for (const Parameter& parameter : kernel_.parameters) {
      if (const auto& choice = parameter.default_choice)
        choosers += choice->definition(chooser_of(parameter));
    }
    out_.open("kernel {}", signature_text(kernel_, Detail::whole));
    print(kernel_.body);
    out_.close();
    return choosers + out_.take();
  }

  std::string body(std::function<std::string(const Op&)> annotate) {
    annotate_ = std::move(annotate);
    print(kernel_.body);
    return out_.take();
  }

 private:
  std::string comment(const Op& op) const {
    const Shape shape = op.results.empty() ? Shape() : kernel_.shape(op.result());
    std::string text = shape.is_tile() ? fmt::format("{} x {}", shape.rows, shape.columns) : "";
    const std::string more = annotate_ ? annotate_(op) : "";
    if (!more.empty()) text += (text.empty() ? "" : ", ") + more;
    return text.empty() ? text : "  // " + text;
  }

  void print_region(const Op& op) {
    const Block& body = op.blocks[0];
    out_.open("{}({}){}{}", info(op.code).spelling,
              op.operands.empty() && annotate_ ? annotate_(op) : list(op.operands),
              body.arguments.empty() ? "" : " as ", list(body.arguments));
    print(body);
    out_.close();
  }

  std::string list(std::span<const Value> values) {
    std::string text;
    for (const Value value : values) text.append(text.empty() ? "" : ", ").append(names_[value]);
    return text;
  }

  std::string type_of(Value value) const { return kernel_.name_of(kernel_.type(value)); }
  const std::string& parameter_of(const Op& op) {
    return names_[kernel_.parameters[op.parameter].value];
  }

  void print(const Block& block) {
    // The text of a `while` implies its bounds.
    std::vector<Value> implied;
    for (const Op& op : block.ops) {
      if (op.is_while && counts_nothing(op))
        implied.insert(implied.end(), {op.operands[0], op.operands[1]});
    }
    if (!implied.empty() && uses_.empty()) uses_ = count_uses(kernel_, kernel_.body);
    for (const Op& op : block.ops) {
      const bool is_implied = op.code == Opcode::constant &&
                              std::ranges::count(implied, op.result()) > 0 &&
                              uses_[op.result()] == 1;
      if (!is_implied) print(op);
    }
  }

  void print(const Op& op) {
    const std::span<const Value> operands = op.operands;
    switch (op.code) {
      case Opcode::branch: return print_branch(op);
      case Opcode::loop: return print_loop(op);
      case Opcode::each: return print_each(op);
      case Opcode::grid: return print_grid(op);
      case Opcode::require:
      case Opcode::assertion:
      case Opcode::print: return print_report(op);
      case Opcode::store:
        if (op.is_atomic) break;
        return out_.line("{} = {}", element(op), names_[operands.back()]);
      case Opcode::scratch: {
        const Parameter& tensor = kernel_.parameters[op.parameter];
        return out_.line("scratch {}: {}[{}{}]", parameter_of(op), kernel_.name_of(tensor.type),
                         tensor.is_erased ? "*" : "", list(operands));
      }
      default: break;
    }
    if (!op.blocks.empty()) return print_region(op);
    const std::string value = expression(op);
    if (op.results.empty()) return out_.line("{}{}", value, comment(op));
    out_.line("let {} = {}{}", names_[op.result()], value, comment(op));
  }

  std::string expression(const Op& op) {
    const OpcodeInfo& row = info(op.code);
    if (row.notation == Notation::infix) {
      return names_[op.operands[0]] + " " + std::string(row.spelling) + " " +
             names_[op.operands[1]];
    }
    const std::string operands = list(op.operands);
    switch (op.code) {
      case Opcode::constant:
        if (op.literal.dtype == DType::boolean) return op.literal.to_string();
        return fmt::format("{}({})", type_of(op.result()), op.literal.to_string());
      case Opcode::same_type:
        return fmt::format("{} == {}", kernel_.name_of(op.types[0]), kernel_.name_of(op.types[1]));
      case Opcode::present:
      case Opcode::has_aligned_rows:
      case Opcode::is_column_major:
        return fmt::format("{}({})", info(op.code).spelling, parameter_of(op));
      case Opcode::is_expanded:
        return fmt::format("is_expanded({}, {})", parameter_of(op), op.literal.to_string());
      case Opcode::cast: return fmt::format("{}({})", type_of(op.result()), operands);
      case Opcode::bitcast: return fmt::format("bitcast({}, {})", type_of(op.result()), operands);
      case Opcode::load: return element(op);
      case Opcode::gather:
        return fmt::format("{}[{}]", names_[op.operands[0]], list(std::span(op.operands).last(2)));
      case Opcode::store:
        return fmt::format("atomic_{}({}, {})", info(op.combiner).name, element(op),
                           names_[op.operands.back()]);
      default: break;
    }
    if (row.notation == Notation::prefix) {
      return fmt::format("{}{}{}", row.spelling, row.spelling.size() > 1 ? " " : "", operands);
    }
    return fmt::format("{}({})", row.spelling, operands);
  }

  std::string element(const Op& access) {
    const std::span<const Value> indices = indices_of(access);
    return fmt::format("{}[{}{}]", parameter_of(access), list(indices),
                       access.is_masked ? " where " + names_[access.operands[indices.size()]] : "");
  }

  void print_grid(const Op& op) {
    const Block& body = op.blocks[0];
    std::string heading;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const std::size_t rank = body.arguments.size();
      if (i > 0) heading += i == rank ? " schedule " : ", ";
      heading += i < rank ? names_[body.arguments[i]] + " in "
                          : fmt::format("{} = ", name_of(op.knobs[i - rank]));
      heading += names_[op.operands[i]];
    }
    out_.open("grid {}", heading);
    print(body);
    out_.close();
  }

  void print_report(const Op& op) {
    const std::size_t conditions = op.code == Opcode::print ? 0 : 1;
    const std::string values = list(std::span(op.operands).subspan(conditions));
    out_.line("{} {}\"{}\"{}{}", info(op.code).spelling,
              conditions > 0 ? names_[op.operands[0]] + ", " : "", op.text,
              values.empty() ? "" : ", ", values);
  }

  void print_yielding(const Block& block, const Op& owner) {
    print(block);
    if (!block.yields.empty()) out_.line("{} = {}", list(owner.results), list(block.yields));
  }

  void print_branch(const Op& op) {
    for (const Value result : op.results) out_.line("var {}: {}", names_[result], type_of(result));
    out_.open("if {}", names_[op.operands[0]]);
    print_yielding(op.blocks[0], op);
    if (!op.blocks[1].ops.empty() || !op.results.empty()) {
      out_.reopen("else");
      print_yielding(op.blocks[1], op);
    }
    out_.close();
  }

  /// Only passes give a `while` a use for its index.
  static bool counts_nothing(const Op& loop) {
    bool is_used = false;
    for_each_use(loop, [&](Value value) { is_used |= value == LoopView{loop}.index(); });
    return !is_used;
  }

  void print_loop(const Op& op) {
    const Block& body = op.blocks[0];
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      names_.set(body.arguments[i + 1], names_[op.results[i]]);
      out_.line("var {} = {}", names_[op.results[i]], names_[op.operands[i + 2]]);
    }
    if (op.is_while && counts_nothing(op)) {
      out_.open("while {}", names_[op.results[0]]);
    } else {
      out_.open("for {} in {}..{}{}", names_[body.arguments[0]], names_[op.operands[0]],
                names_[op.operands[1]], op.is_while ? " while " + names_[op.results[0]] : "");
    }
    print_yielding(body, op);
    out_.close();
  }

  void print_each(const Op& op) {
    const Block& body = op.blocks[0];
    out_.open("each {} in {}{}", list(body.arguments), names_[op.operands[0]],
              op.block_size > 0 ? fmt::format(" by {}", op.block_size) : "");
    print(body);
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const auto* how =
          std::find_if(global_reductions.begin(), global_reductions.end(),
                       [&](const auto& row) { return row.combiner == op.combiners[i]; });
      out_.line("reduce {}{} = {}({})", op.is_member_result(i) ? "each " : "",
                names_[op.results[i]], how->spelling, names_[body.yields[i]]);
    }
    out_.close();
  }

  const Kernel& kernel_;
  Names names_;
  std::vector<int> uses_;
  std::function<std::string(const Op&)> annotate_;
  detail::CodeWriter out_;
};

}  // namespace

std::string print(const Kernel& kernel) { return Printer(kernel, true).text(); }

std::string print_body(const Kernel& kernel,
                       const std::function<std::string(const Op&)>& annotate) {
  return Printer(kernel, true).body(annotate);
}

std::string print_canonical(const Kernel& kernel) { return Printer(kernel, false).text(); }

std::string print_parameter(const Kernel& kernel, const Parameter& parameter) {
  return parameter_text(kernel, parameter, Detail::summary);
}

std::string print_signature(const Kernel& kernel) {
  return signature_text(kernel, Detail::summary);
}

}  // namespace kiln::ir
