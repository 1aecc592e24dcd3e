#include "ir/placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "ir/dependence.hpp"

namespace kiln::ir {
namespace {

using D = Dependence;

class Checker {
 public:
  explicit Checker(const Kernel& kernel) : kernel_(kernel), dependences_(kernel) {}

  void check(const Block& block, D control) {
    for (const Op& op : block.ops) {
      if (op.code == Opcode::load || op.code == Opcode::store) check_access(op, control);
      if (op.code == Opcode::require || op.code == Opcode::scratch) check_preamble(op, block);
      if (is_block_reduction(op.code)) check_block_reduction(op, control);
      if (belongs_to_tiles(op.code) || op.is_masked || op.is_atomic) check_tile_operation(op);
      if (is_stage(op)) {
        check_stage(op, control);
        continue;
      }
      // The second round of a loop reads after the first has written.
      if (op.code == Opcode::loop) note_stores(op);
      for (const Block& inner : op.blocks) check(inner, control | dependences_.of_control(op));
    }
  }

 private:
  void note_stores(const Op& op) {
    contains(op, [&](const Op& inner) {
      if (inner.code == Opcode::store) written().insert(inner.parameter);
      return false;
    });
  }

  std::set<int>& written() { return stage_ != nullptr ? written_in_stage_ : written_outside_; }

  void require_host_values(const Op& op, std::string_view what) const {
    if (!dependences_.of_all(op.operands).on(D::memory)) return;
    fail(op.location, fmt::format("{} cannot depend on a tensor's contents", what),
         "the host works it out before anything is launched");
  }

  void check_preamble(const Op& op, const Block& block) const {
    const std::string_view keyword = info(op.code).spelling;
    if (&block != &kernel_.body) {
      fail(op.location, fmt::format("'{}' must stand at the top level of the kernel", keyword));
    }
    if (op.code == Opcode::require && has_begun_) {
      fail(op.location, "'require' must come before the first stage or store");
    }
    require_host_values(op, op.code == Opcode::require ? "'require'" : "the size of scratch");
  }

  void check_stage(const Op& op, D control) {
    if (control != D()) {
      fail(op.location, "a stage can stand only at the top level, or in an 'if' on constants",
           "move the condition or the loop inside the stage");
    }
    require_host_values(op, "the size of a stage");
    has_begun_ = true;
    stage_ = &op;
    written_in_stage_.clear();
    read_in_stage_.clear();
    is_atomic_in_stage_.clear();
    walk(op.blocks[0], [&](const Op& inner) {
      if (inner.code == Opcode::load) read_in_stage_[inner.parameter].insert(inner.operands);
    });
    check(op.blocks[0], {});
    stage_ = nullptr;
  }

  [[nodiscard]] bool is_in_grid() const {
    return stage_ != nullptr && stage_->code == Opcode::grid;
  }

  void check_tile_operation(const Op& op) const {
    if (op.code == Opcode::grid) {
      if (kernel_.takes_lists())
        fail(op.location, "a kernel with a 'grid' cannot have [*n] or 'each' parameters");
      return;
    }
    if (info(op.code).nature == Nature::target ? kernel_.is_tiled() : is_in_grid()) return;
    std::string_view what = op.is_masked ? "where" : info(op.code).spelling;
    if (op.is_atomic) what = "atomic_add";
    fail(op.location, fmt::format("'{}' needs a 'grid'", what),
         "without one, a kernel has no tiles, and gives the same bits on every target");
  }

  /// Programs run in any order, so each may read back only what no other writes.
  void check_access_in_grid(const Op& op, const Parameter& tensor) {
    if (op.code == Opcode::load && written().contains(op.parameter)) refuse_late_read(op, tensor);
    if (is_atomic_in_stage_.try_emplace(op.parameter, op.is_atomic).first->second != op.is_atomic) {
      fail(op.location,
           fmt::format("'{}' is added to atomically and also used otherwise in one stage",
                       tensor.name),
           "use a second stage");
    }
    if (op.code == Opcode::store) check_reads_match(op, tensor);
  }

  void check_reads_match(const Op& store, const Parameter& tensor) {
    const std::span<const Value> indices = indices_of(store);
    for (const std::vector<Value>& place : read_in_stage_[store.parameter]) {
      if (std::equal(indices.begin(), indices.end(), place.begin())) continue;
      fail(store.location,
           fmt::format("'{}' is read and written at different places in one stage", tensor.name),
           "use a second stage; or, if the index is the same, name it once with 'let'");
    }
  }

  void check_block_reduction(const Op& op, D control) const {
    const std::string_view name = info(op.code).spelling;
    if (stage_ == nullptr || stage_->block_size == 0) {
      fail(op.location, fmt::format("'{}' needs an 'each' with blocks", name),
           "write it as: each i in n by 256");
    }
    if (!control.is_uniform()) {
      fail(op.location, fmt::format("'{}' stands where only some elements arrive", name),
           "move it out of the 'if' or 'for', and leave elements out with 'select'");
    }
  }

  void check_access(const Op& op, D control) {
    const Parameter& tensor = kernel_.parameters[op.parameter];
    if (tensor.is_erased) {
      check_element_access(op, tensor);
    } else if (is_in_grid()) {
      check_access_in_grid(op, tensor);
    } else if (stage_ != nullptr) {
      if (op.code == Opcode::store) check_scatter(op, tensor, control);
      if (op.code == Opcode::load && written().contains(op.parameter) &&
          !dependences_.of_all(op.operands).on(D::element)) {
        refuse_late_read(op, tensor);
      }
    } else if (kernel_.takes_lists() && !tensor.per_member) {
      check_shared_access(op, tensor, control);
    }
    if (op.code == Opcode::store) {
      written().insert(op.parameter);
      has_begun_ = true;
    }
  }

  [[noreturn]] static void refuse_late_read(const Op& op, const Parameter& tensor) {
    fail(op.location, fmt::format("'{}' is read here after it may have been written", tensor.name),
         "others read it at the same time; read it first, and keep the new value in a variable");
  }

  void check_element_access(const Op& op, const Parameter& tensor) const {
    const auto count = std::find_if(kernel_.dimensions.begin(), kernel_.dimensions.end(),
                                    [](const Dimension& dimension) { return dimension.is_erased; });
    if (stage_ != nullptr && stage_->code == Opcode::each && stage_->operands[0] == count->value &&
        op.operands[0] == stage_->blocks[0].arguments[0]) {
      return;
    }
    fail(op.location,
         fmt::format("'{0}' has any shape, so it is reached only as {0}[i] in 'each i in {1}'",
                     tensor.name, count->name),
         "to choose the index, declare its axes, as in f32[size]");
  }

  void check_shared_access(const Op& op, const Parameter& tensor, D control) {
    if (op.code == Opcode::load && written().contains(op.parameter)) refuse_late_read(op, tensor);
    if (op.code == Opcode::store && (dependences_.of_all(op.operands) | control).on(D::member)) {
      fail(op.location,
           fmt::format("a list's members share '{}', but would write different things to it",
                       tensor.name),
           "declare it with 'each', so that every member has its own");
    }
  }

  void check_scatter(const Op& store, const Parameter& tensor, D control) {
    const auto refuse = [&](std::string_view why, std::string_view note) {
      fail(store.location, fmt::format("'{}' {}", tensor.name, why), note);
    };
    if (kernel_.takes_lists() && !tensor.per_member) {
      refuse("would be written by every member of a list",
             "declare it with 'each', so that every member has its own");
    }
    const D index = dependences_.of_all(indices_of(store));
    const bool is_per_element = (index | control).on(D::element);
    if (!is_per_element &&
        (index.is_uniform() || dependences_[store.operands.back()].on(D::element))) {
      refuse("would get a value from many elements in one place", "combine them with a reduction");
    }
    check_reads_match(store, tensor);
    if (!read_in_stage_[store.parameter].empty() && !index.on(D::element) &&
        !control.is_uniform()) {
      refuse("is read by many elements, and written where only some arrive",
             "move the store out of the 'if' or 'for', and choose its value with 'select'");
    }
  }

  const Kernel& kernel_;
  Dependences dependences_;
  const Op* stage_ = nullptr;
  bool has_begun_ = false;
  std::set<int> written_outside_, written_in_stage_;
  /// The indices at which the stage reads each tensor.
  std::map<int, std::set<std::vector<Value>>> read_in_stage_;
  std::map<int, bool> is_atomic_in_stage_;
};

}  // namespace

void check_placement(const Kernel& kernel) { Checker(kernel).check(kernel.body, {}); }

}  // namespace kiln::ir
