#include "tests/random/coverage.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/dependence.hpp"
#include "ir/passes/passes.hpp"
#include "ir/reduction.hpp"
#include "tests/random/expressions.hpp"
#include "tests/random/values.hpp"

namespace kiln::test {
namespace {

using ir::Dependence;
using ir::Op;
using ir::Opcode;
using Kind = ir::Parameter::Kind;

/// Any other row of the opcode table is required, so a new operation cannot be forgotten.
bool is_out_of_scope(const ir::OpcodeInfo& row) {
  return row.notation == ir::Notation::internal || belongs_to_tiles(row.code);
}

std::string typed(std::string_view what, DType dtype) {
  return fmt::format("{} on {}", what, name_of(dtype));
}
std::string conversion(Opcode code, DType from, DType to) {
  return fmt::format("{} to {}", typed(info(code).name, from), name_of(to));
}
std::string reduction(Opcode combiner, DType dtype) {
  return typed(fmt::format("global {}", info(combiner).name), dtype);
}
std::string blocks_of(std::int64_t size) { return fmt::format("reduction in blocks of {}", size); }
std::string input(ir::Scalar value) {
  return typed(fmt::format("bits {:#x}", value.bits), value.dtype);
}

class Survey {
 public:
  Survey(const Trial& trial, const ir::Kernel& kernel)
      : trial_(trial), kernel_(ir::remove_dead_code(kernel)), dependences_(kernel_) {}

  Features run() {
    visit(kernel_.body, nullptr, {});
    note("several stages",
         std::count_if(kernel_.body.ops.begin(), kernel_.body.ops.end(), ir::is_stage) > 1);
    for (std::size_t i = 0; i < trial_.arguments.size(); ++i) {
      visit(kernel_.parameters[i], trial_.arguments[i]);
    }
    return std::move(found_);
  }

 private:
  void note(std::string feature, bool holds = true) {
    if (holds) found_.insert(std::move(feature));
  }

  void visit(const ir::Block& block, const Op* stage, Dependence control) {
    for (const Op& op : block.ops) {
      note(std::string(info(op.code).name));
      if (op.code == Opcode::load || op.code == Opcode::store) visit_access(op, stage, control);
      if (is_block_reduction(op.code)) note(blocks_of(stage->block_size));
      if (is_stage(op)) {
        for (std::size_t i = 0; i < op.results.size(); ++i) {
          note(reduction(op.combiners[i], kernel_.dtype(op.results[i])));
        }
        visit(op.blocks[0], &op, {});
      } else if (!op.blocks.empty()) {
        visit_control(op, stage, control);
      } else if (!op.operands.empty() && !op.results.empty()) {
        visit_types(op);
      }
    }
  }

  void visit_types(const Op& op) {
    const ir::Type from = kernel_.type(op.operands.back());
    const ir::Type to = kernel_.type(op.result());
    if (from.is_variable() || to.is_variable()) return;
    note(typed(info(op.code).name, from.dtype));
    note(conversion(op.code, from.dtype, to.dtype));
  }

  void visit_control(const Op& op, const Op* stage, Dependence outer) {
    const Dependence control = dependences_.of_control(op);
    std::string_view kind = control.is_uniform() ? "uniform" : "varying";
    if (stage == nullptr) kind = "scalar";
    note(fmt::format("{} {} with results", kind, info(op.code).spelling), !op.results.empty());
    const ir::Block& body = op.blocks[0];
    for (std::size_t i = 0; op.code == Opcode::loop && i + 1 < body.yields.size(); ++i) {
      note(fmt::format("{} swap", kind),
           body.yields[i] == body.arguments[i + 2] && body.yields[i + 1] == body.arguments[i + 1]);
    }
    for (const ir::Block& block : op.blocks) visit(block, stage, outer | control);
  }

  void visit_access(const Op& op, const Op* stage, Dependence control) {
    const ir::Parameter& tensor = kernel_.parameters[op.parameter];
    const Dependence index = dependences_.of_all(indices_of(op));
    const bool is_gathered = !tensor.is_erased && index.on(Dependence::element);
    if (op.code == Opcode::load) {
      note("table lookup", is_gathered && !tensor.is_written);
      note("scratch", tensor.kind == Kind::scratch);
      return;
    }
    note("scatter", is_gathered);
    note("store under a varying condition", !control.is_uniform());
    note("block store", index.on(Dependence::block) && !index.on(Dependence::element));
    note("counter that a list shares",
         stage == nullptr && !tensor.per_member && trial_.arguments[0].items.size() > 1);
  }

  void visit(const ir::Parameter& parameter, const Given& given) {
    note("constant parameter", parameter.kind == Kind::constant);
    note("scalar for each member", parameter.kind == Kind::scalar && given.is_list);
    note("long list", given.items.size() > 256);
    std::set<DType> dtypes;
    for (const Given::Item& item : given.items) {
      const View* view = std::get_if<View>(&item);
      if (parameter.is_optional) note(view != nullptr ? "optional present" : "optional absent");
      if (parameter.kind == Kind::scalar) note(view != nullptr ? "device scalar" : "host scalar");
      if (view == nullptr || !parameter.is_erased) continue;
      dtypes.insert(view->dtype);
      visit_layout(*view, parameter, given.is_list);
    }
    note("list of mixed dtypes", dtypes.size() > 1);
  }

  void visit_layout(const View& view, const ir::Parameter& parameter, bool is_member) {
    const Tensor dense(nullptr, view.dtype, view.shape);
    note("empty member", is_member && dense.size() == 0);
    if (dense.size() < 2) return;
    note("misaligned", view.origin % 16 != 0);
    note("permuted", view.strides.front() == 1 && view.strides.back() > 1);
    note("gaps", *std::min_element(view.strides.begin(), view.strides.end()) > 1);
    note("negative stride", view.strides.front() < 0);
    note("zero stride", view.strides.front() == 0);
    if (parameter.is_written || !dense.with_strides(view.strides).is_contiguous()) return;
    std::set<std::uint64_t> held;
    for (std::int64_t i = 0; i < std::min<std::int64_t>(dense.size(), 256); ++i) {
      held.insert(
          ir::Scalar::load(view.dtype, &trial_.memory[view.origin + i * size_of(view.dtype)]).bits);
    }
    for (const ir::Scalar value : special_values(view.dtype)) {
      if (held.contains(value.bits)) note(input(value));
    }
  }

  const Trial& trial_;
  ir::Kernel kernel_;
  ir::Dependences dependences_;
  Features found_;
};

}  // namespace

Features required_features() {
  Features required{"uniform if with results",
                    "varying if with results",
                    "scalar if with results",
                    "uniform for with results",
                    "varying for with results",
                    "scalar for with results",
                    "uniform swap",
                    "varying swap",
                    "scalar swap",
                    "store under a varying condition",
                    "table lookup",
                    "scatter",
                    "block store",
                    "several stages",

                    "counter that a list shares",
                    "constant parameter",
                    "optional present",
                    "optional absent",
                    "host scalar",
                    "device scalar",
                    "scalar for each member",
                    "long list",
                    "list of mixed dtypes",
                    "empty member",
                    "misaligned",
                    "permuted",
                    "gaps",
                    "negative stride",
                    "zero stride"};
  for (const ir::OpcodeInfo& row : ir::opcode_table) {
    if (is_out_of_scope(row)) continue;
    required.emplace(row.name);
    if (row.notation == ir::Notation::special) continue;
    for (const DType dtype : row.accepts.members()) required.insert(typed(row.name, dtype));
  }
  for (const ir::GlobalReduction& how : ir::global_reductions) {
    for (const DType dtype : how.accepts.members()) required.insert(reduction(how.combiner, dtype));
  }
  for (std::int64_t size = 1; size <= ir::reduction_chunk; size *= 2)
    required.insert(blocks_of(size));
  for (const DType from : ir::all_dtypes.members()) {
    for (const DType to : ir::all_dtypes.members()) {
      if (to != from) required.insert(conversion(Opcode::cast, from, to));
    }
    for (const DType to : bitcast_partners(from).members())
      required.insert(conversion(Opcode::bitcast, from, to));
    for (const ir::Scalar value : special_values(from)) required.insert(input(value));
  }
  return required;
}

Features features_of(const Trial& trial, const ir::Kernel& kernel) {
  return Survey(trial, kernel).run();
}

}  // namespace kiln::test
