#include "ir/placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "ir/dependence.hpp"
#include "ir/distinct_indices.hpp"
#include "ir/limits.hpp"

namespace kiln::ir {
namespace {

using D = Dependence;

class Checker {
 public:
  explicit Checker(const Kernel& kernel) : kernel_(kernel), dependences_(kernel) {}

  void check(const Block& block, D control) {
    for (const Op& op : block.ops) {
      if (op.code == Opcode::load || op.code == Opcode::store) check_access(op, control);
      if (op.code == Opcode::require) check_requirement(op);
      if (op.code == Opcode::scratch) check_scratch(op, block);
      if (is_block_reduction(op.code)) check_block_reduction(op, control);
      if (belongs_to_tiles(op.code) || op.is_masked) check_tile_operation(op);
      // The elements of a stage, and the iterations of a loop, store before the others check.
      if (op.code != Opcode::branch && writes_argument(kernel_, op)) has_stored_ = true;
      if (is_stage(op)) {
        check_stage(op, control);
        continue;
      }
      // The second iteration of a loop reads after the first has written.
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

  void check_scratch(const Op& op, const Block& block) const {
    if (&block != &kernel_.body)
      fail(op.location, "'scratch' must stand at the top level of the kernel");
    require_host_values(op, "the size of scratch");
  }

  void check_requirement(const Op& op) const {
    if (is_in_grid()) {
      fail(op.location, "'require' cannot stand in a 'grid'",
           "check the values in an 'each' before it");
    }
    if (has_stored_) {
      fail(op.location, "'require' must come before anything is stored to an argument",
           "a call that fails has written nothing, so check in an earlier stage or statement");
    }
    if (op.operands.size() - 1 > limits::message_values)
      fail(op.location,
           fmt::format("a message can show at most {} values", limits::message_values));
  }

  void check_stage(const Op& op, D control) {
    if (control != D()) {
      fail(op.location,
           "a stage can stand only at the top level, or in an 'if' or a 'for' on constants",
           "move the condition or the loop inside the stage");
    }
    require_host_values(op, "the size of a stage");
    stage_ = &op;
    distinct_.reset();
    written_in_stage_.clear();
    read_in_stage_.clear();
    first_in_stage_.clear();
    walk(op.blocks[0], [&](const Op& inner) {
      if (inner.code == Opcode::load) read_in_stage_[inner.parameter].insert(inner.operands);
    });
    check(op.blocks[0], {});
    if (op.code == Opcode::grid) check_programs_apart(op);
    stage_ = nullptr;
  }

  [[nodiscard]] bool is_in_grid() const {
    return stage_ != nullptr && stage_->code == Opcode::grid;
  }

  void check_tile_operation(const Op& op) const {
    if (op.code == Opcode::grid) return;
    if (info(op.code).nature == Nature::target ? kernel_.is_tiled() : is_in_grid()) return;
    const std::string_view what = op.is_masked ? "where" : info(op.code).spelling;
    const Location user = stage_ != nullptr ? stage_->location : kernel_.location;
    fail(op.location, fmt::format("'{}' needs a 'grid'", what),
         user.file == op.location.file
             ? "without one, a kernel has no tiles, and gives the same bits on every target"
             : fmt::format("it is reached from {}, which is not one", user.to_string()));
  }

  DistinctIndices& distinct() {
    if (!distinct_) distinct_.emplace(kernel_, dependences_, *stage_);
    return *distinct_;
  }

  /// One program's accesses happen in the order of the text, but programs run in any order. So what
  /// one program writes, no other may read.
  void check_programs_apart(const Op& grid) {
    using Accesses = std::map<DistinctIndices::Access, const Op*>;
    std::map<int, Accesses> stores;
    std::map<int, Accesses> loads;
    walk(grid.blocks[0], [&](const Op& op) {
      const bool is_updated = written().contains(op.parameter) && !is_arithmetic(op.code) &&
                              !read_in_stage_[op.parameter].empty();
      if (!is_updated) return;
      (op.code == Opcode::store ? stores : loads)[op.parameter].emplace(distinct().access_of(op),
                                                                        &op);
    });
    for (const auto& [parameter, accesses] : stores) {
      for (const auto& [written, store] : accesses) {
        for (const auto& [read, load] : loads[parameter]) check_pair(*store, written, *load, read);
      }
    }
  }

  void check_pair(const Op& store, const DistinctIndices::Access& written, const Op& load,
                  const DistinctIndices::Access& read) {
    if (++pairs_ > limits::access_pairs) {
      fail(store.location,
           fmt::format("a kernel's grids may have at most {} pairs of a read and a write of one "
                       "tensor",
                       limits::access_pairs),
           "use a loop");
    }
    if (distinct().are_alternatives(written, read)) return;
    if (!distinct().differ_within_tile(written)) refuse_repeats(store);
    if (distinct().stay_with_one_worker(written, read)) return;
    if (written.indices == read.indices && !distinct().stay_with_one_worker(written, written))
      refuse_repeats(store);
    fail(store.location,
         fmt::format("'{}' is written here, and another program may read the same element",
                     kernel_.parameters[store.parameter].name),
         fmt::format("it is read at {}; give each program its own part, or use a second stage",
                     load.location.to_string()));
  }

  [[noreturn]] void refuse_repeats(const Op& store) const {
    const std::string& name = kernel_.parameters[store.parameter].name;
    fail(store.location,
         fmt::format(
             "'{}' is read and written at indices that may repeat, which would lose updates", name),
         fmt::format("to add to it, use atomic_add({}[...], value); or, if no index repeats, say "
                     "so with 'let at = distinct(index)'",
                     name));
  }

  void check_atomicity(const Op& op, const Parameter& tensor) {
    if (op.is_atomic && (stage_ == nullptr || tensor.is_erased)) {
      fail(op.location,
           fmt::format("'atomic_{}' needs a stage, and a tensor with declared axes",
                       info(op.combiner).name),
           op.combiner == Opcode::add
               ? "nothing else adds to this element at the same time, so use '+='"
               : "nothing else changes this element at the same time, so assign it");
    }
    if (stage_ == nullptr) return;
    const Op& first = *first_in_stage_.try_emplace(op.parameter, &op).first->second;
    if (first.is_atomic == op.is_atomic && first.combiner == op.combiner) return;
    const Opcode how = (first.is_atomic ? first : op).combiner;
    fail(op.location,
         fmt::format("'{}' is {} and also used otherwise in one stage", tensor.name,
                     how == Opcode::add ? "added to atomically"
                                        : fmt::format("updated by 'atomic_{}'", info(how).name)),
         "use a second stage");
  }

  /// Whether the block can read the tensor in a call that also makes this store.
  [[nodiscard]] bool reads_beside(const Block& block, const Op& store) const {
    const auto is_store = [&](const Op& op) { return &op == &store; };
    const auto holds_store = [&](const Op& op) { return contains(op, is_store); };
    return std::ranges::any_of(block.ops, [&](const Op& op) {
      if (op.code == Opcode::load) return op.parameter == store.parameter;
      const bool takes_one_arm = op.code == Opcode::branch && holds_store(op) &&
                                 dependences_[op.operands[0]].is_constant();
      return std::ranges::any_of(op.blocks, [&](const Block& inner) {
        return (!takes_one_arm || std::ranges::any_of(inner.ops, holds_store)) &&
               reads_beside(inner, store);
      });
    });
  }

  /// A tensor that an `each` reads and writes must give each of its workers elements of their own.
  void check_update(const Op& store, const Parameter& tensor, bool is_by_block) {
    if (read_in_stage_[store.parameter].empty()) return;
    const DistinctIndices::Access access = distinct().access_of(store);
    if (reads_beside(stage_->blocks[0], store) &&
        !distinct().stay_with_one_worker(access, access, is_by_block)) {
      refuse_repeats(store);
    }
    const std::span<const Value> indices = indices_of(store);
    for (const std::vector<Value>& read : read_in_stage_[store.parameter]) {
      if (std::equal(indices.begin(), indices.end(), read.begin())) continue;
      fail(store.location,
           fmt::format("'{}' is read and written at different indices in one stage", tensor.name),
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
    check_atomicity(op, tensor);
    if (op.is_atomic) return;
    if (op.code == Opcode::store && stage_ != nullptr && kernel_.takes_lists() &&
        !tensor.per_member) {
      fail(op.location, fmt::format("'{}' would be written by every member of a list", tensor.name),
           "declare it with 'each', so that every member has its own");
    }
    if (tensor.is_erased && !is_in_grid()) {
      check_element_access(op, tensor);
    } else if (stage_ != nullptr && !is_in_grid()) {
      if (op.code == Opcode::store) check_scatter(op, tensor, control);
      if (op.code == Opcode::load && written().contains(op.parameter) &&
          !dependences_.of_all(op.operands).on(D::element)) {
        refuse_late_read(op, tensor);
      }
    } else if (kernel_.takes_lists() && !tensor.per_member) {
      check_shared_access(op, tensor, control);
    }
    if (op.code == Opcode::store) written().insert(op.parameter);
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
         "to choose the index, use a 'grid', or declare its axes, as in f32[size]");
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
    const D index = dependences_.of_all(indices_of(store));
    const bool is_per_element = (index | control).on(D::element);
    if (!is_per_element &&
        (index.is_uniform() || dependences_[store.operands.back()].on(D::element))) {
      refuse("would get a value from many elements in one place", "combine them with a reduction");
    }
    if (!read_in_stage_[store.parameter].empty() && !index.on(D::element) &&
        !control.is_uniform()) {
      refuse("is read by many elements, and written where only some arrive",
             "move the store out of the 'if' or 'for', and choose its value with 'select'");
    }
    check_update(store, tensor, !is_per_element);
  }

  const Kernel& kernel_;
  Dependences dependences_;
  const Op* stage_ = nullptr;
  bool has_stored_ = false;
  std::size_t pairs_ = 0;
  std::optional<DistinctIndices> distinct_;
  std::set<int> written_outside_, written_in_stage_;
  /// The indices at which the stage reads each tensor.
  std::map<int, std::set<std::vector<Value>>> read_in_stage_;
  /// The stage's first access to each tensor.
  std::map<int, const Op*> first_in_stage_;
};

}  // namespace

void check_placement(const Kernel& kernel) { Checker(kernel).check(kernel.body, {}); }

}  // namespace kiln::ir
