#include "ir/dependence.hpp"

#include <cstddef>
#include <utility>

namespace kiln::ir {
namespace {

using D = Dependence;

D of_parameter(const Parameter& parameter) {
  if (parameter.kind == Parameter::Kind::constant) return {};
  return D(D::call | (parameter.per_member ? unsigned{D::member} : 0));
}

D of_dimension(const Kernel& kernel, int dimension) {
  D result(kernel.dimensions[dimension].is_constant ? 0 : unsigned{D::call});
  for (const Parameter& parameter : kernel.parameters) {
    for (const Axis& axis : parameter.axes) {
      if (axis.dimension == dimension && parameter.per_member) result = result | D(D::member);
    }
  }
  return result;
}

D of_input(const Kernel& kernel, const Input& input) {
  switch (input.kind) {
    case Input::Kind::argument:
    case Input::Kind::extent:
    case Input::Kind::stride: return of_parameter(kernel.parameters[input.index]);
    case Input::Kind::dimension: return of_dimension(kernel, input.index);
    case Input::Kind::processors:
    case Input::Kind::counter:
    case Input::Kind::partials:
    case Input::Kind::partial_count: return D(D::call);
    case Input::Kind::merged_size:
    case Input::Kind::slots:
    case Input::Kind::is_last_member:
    case Input::Kind::member:
    case Input::Kind::member_partials: break;
  }
  return D(D::call | D::member);
}

bool touches_memory(const Op& op) {
  return contains(
      op, [](const Op& inner) { return inner.parameter >= 0 && !is_arithmetic(inner.code); });
}

/// Which causes each value has of its own, and which it takes from other values. A loop carries
/// causes backwards, so they are spread along these edges rather than in the order of the text.
class Graph {
 public:
  Graph(const Kernel& kernel, const Block& part)
      : kernel_(kernel),
        of_(kernel.values.size()),
        last_edge_(kernel.values.size(), no_edge),
        type_is_per_member_(kernel.type_variables.size()) {
    for (const Parameter& parameter : kernel.parameters) {
      if (parameter.per_member && parameter.kind != Parameter::Kind::scratch &&
          parameter.type.is_variable()) {
        type_is_per_member_[parameter.type.variable] = true;
      }
    }
    for (const Input& input : kernel.inputs) add(input.value, of_input(kernel, input));
    visit(part);
  }

  /// A value is pending at most once for each cause, so this takes linear time.
  std::vector<D> solve() && {
    while (!pending_.empty()) {
      const Value from = pending_.back();
      pending_.pop_back();
      for (std::size_t i = last_edge_[from]; i != no_edge; i = edges_[i].previous) {
        add(edges_[i].to, through(edges_[i].flow, of_[from]));
      }
    }
    return std::move(of_);
  }

 private:
  enum class Flow : std::uint8_t { whole, across_block, guarding_memory };

  struct Edge {
    Value to;
    Flow flow;
    /// Another edge from the same value.
    std::size_t previous;
  };

  static constexpr std::size_t no_edge = ~std::size_t{0};

  static D through(Flow flow, D source) {
    if (flow == Flow::across_block) return source.without(D::element);
    // Unless it folds away, a branch or a loop that touches memory runs on the device as a whole.
    if (flow == Flow::guarding_memory && !source.is_constant()) return source | D(D::memory);
    return source;
  }

  void add(Value value, D dependence) {
    const D joined = of_[value] | dependence;
    if (std::exchange(of_[value], joined) != joined) pending_.push_back(value);
  }

  void link(Value from, Value to, Flow flow = Flow::whole) {
    edges_.push_back({to, flow, std::exchange(last_edge_[from], edges_.size())});
  }

  [[nodiscard]] D of_type(Type type) const {
    return type.is_variable() && type_is_per_member_[type.variable] ? D(D::member) : D();
  }

  void visit(const Block& block) {
    for (const Op& op : block.ops) {
      if (is_stage(op)) {
        visit_stage(op);
      } else if (op.code == Opcode::branch) {
        visit_branch(op);
      } else if (op.code == Opcode::loop) {
        visit_loop(op);
      } else if (!op.results.empty()) {
        visit_operation(op);
      }
      for (const Block& inner : op.blocks) visit(inner);
    }
  }

  void visit_operation(const Op& op) {
    const Value result = op.result();
    if (op.code == Opcode::same_type)
      return add(result, of_type(op.types[0]) | of_type(op.types[1]));
    if (is_shape_query(op.code)) return;
    if (op.code == Opcode::target_processors) return add(result, D(D::call));
    if (op.code == Opcode::is_expanded)
      return add(result, of_parameter(kernel_.parameters[op.parameter]));
    if (is_layout_query(op.code) && kernel_.parameters[op.parameter].per_member)
      return add(result, D(D::member));
    add(result, of_type(kernel_.type(result)));
    if (op.code == Opcode::load) add(result, of_parameter(kernel_.parameters[op.parameter]));
    if (op.code == Opcode::load || op.code == Opcode::read) add(result, D(D::memory));
    if (op.is_atomic) add(result, of_parameter(kernel_.parameters[op.parameter]));
    if (op.code == Opcode::stream_read || op.is_atomic) add(result, D(D::memory | D::element));
    if (info(op.code).nature == Nature::tile) add(result, D(D::element));
    const bool reduces = is_block_reduction(op.code);
    if (reduces) add(result, D(D::block));
    for (const Value operand : op.operands)
      link(operand, result, reduces ? Flow::across_block : Flow::whole);
  }

  void visit_stage(const Op& op) {
    for (const Value index : op.blocks[0].arguments) {
      const bool is_element = op.code == Opcode::each && index == op.blocks[0].arguments[0];
      add(index, D(is_element ? D::element : D::block));
    }
    for (const Value result : op.results) add(result, D(D::memory));
    for (const std::size_t i : op.member_results) add(op.results[i], D(D::member));
  }

  void visit_branch(const Op& op) {
    if (op.results.empty()) return;
    const Flow flow = touches_memory(op) ? Flow::guarding_memory : Flow::whole;
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      link(op.operands[0], op.results[i], flow);
      for (const Block& block : op.blocks) link(block.yields[i], op.results[i]);
    }
  }

  void visit_loop(const Op& op) {
    const Block& body = op.blocks[0];
    const Value index = body.arguments[0];
    if (!repeats_stages(op)) add(index, D(D::call));
    link(op.operands[0], index);
    link(op.operands[1], index);
    if (op.is_while) link(LoopView{op}.condition(), index);
    if (op.results.empty()) return;
    const Flow flow = touches_memory(op) ? Flow::guarding_memory : Flow::whole;
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      const Value carried = body.arguments[i + 1];
      for (const Value source : {index, op.operands[i + 2], body.yields[i]}) link(source, carried);
      link(carried, op.results[i], flow);
    }
  }

  const Kernel& kernel_;
  std::vector<D> of_;
  std::vector<Edge> edges_;
  std::vector<std::size_t> last_edge_;
  std::vector<Value> pending_;
  std::vector<bool> type_is_per_member_;
};

}  // namespace

Dependences::Dependences(const Kernel& kernel, const Block& part)
    : of_(Graph(kernel, part).solve()) {}

Dependence Dependences::of_all(std::span<const Value> values) const {
  D result;
  for (const Value value : values) result = result | of_[value];
  return result;
}

Dependence Dependences::of_control(const Op& op) const {
  if (op.code == Opcode::branch) return of_[op.operands[0]];
  if (op.is_while) return of_[LoopView{op}.index()];
  return of_[op.operands[0]] | of_[op.operands[1]] | D(repeats_stages(op) ? 0 : unsigned{D::call});
}

}  // namespace kiln::ir
