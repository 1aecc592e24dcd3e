// Executes operations for one member. Inside an `each` it takes a chunk of elements in step: a
// value has one lane for each, and a mask says which of them control flow has brought here.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "ir/dependence.hpp"
#include "ir/interpreter/address_space.hpp"
#include "ir/interpreter/interpreter.hpp"
#include "ir/interpreter/memory.hpp"

namespace kiln::ir::interpreter {

/// One value for all lanes, or one for each.
struct Lanes {
  std::vector<std::uint64_t> bits;

  [[nodiscard]] bool is_uniform() const { return bits.size() == 1; }
  std::uint64_t operator[](std::size_t lane) const { return bits[is_uniform() ? 0 : lane]; }
};

class Machine {
 public:
  Machine(const Kernel& kernel, const Dependences& dependences, const BoundMember& member,
          bool is_last, const PrintSink& print, Poll poll);

  /// `op` neither is a stage nor holds one.
  void execute(const Op& op);
  /// Appends each chunk's reductions to `partials`.
  void execute_each(const Op& each, std::vector<std::uint64_t>& partials);

  /// Needs shapes inferred. A tile has one lane for each of its places, row after row.
  void execute_grid(const Op& grid);

  Lanes& operator[](Value value) { return values_[value]; }
  /// What the reads and writes of lowered IR go to. Its user binds the tensors.
  AddressSpace& addresses() { return addresses_; }

 private:
  using Mask = std::vector<bool>;

  [[nodiscard]] DType dtype(Type type) const { return type.in(member_.types); }
  [[nodiscard]] DType dtype(Value value) const { return dtype(kernel_.type(value)); }
  [[nodiscard]] Scalar scalar(Value value, std::size_t lane) const;
  [[nodiscard]] std::size_t width_of(std::span<const Value> values) const;

  /// Runs the block for the lanes of `mask`, and merges what they yield into `targets`.
  void execute(const Block& block, Mask mask, std::span<const Value> targets);
  void compute(const Op& op);
  void access(const Op& op);
  void access_address(const Op& op);
  void report(const Op& op);
  void branch(const Op& op);
  void loop(const Op& op);
  /// The lanes from `first` on, padded to `size`, joined.
  [[nodiscard]] std::uint64_t reduce(Opcode combiner, Value value, std::size_t first,
                                     std::size_t size) const;

  // tiles.cpp
  [[nodiscard]] bool is_in_grid() const {
    return stage_ != nullptr && stage_->code == Opcode::grid;
  }
  [[nodiscard]] Scalar at(Value value, int row, int column) const;
  /// Returns false for an operation that is not on tiles.
  bool execute_on_tiles(const Op& op);
  [[nodiscard]] std::uint64_t element_of(const Op& op, int row, int column) const;
  /// The lane of a tile of `shape` that the indices of a gather or a scatter name, if it has one.
  [[nodiscard]] std::optional<std::size_t> lane_named(const Op& op, Shape shape, int row,
                                                      int column) const;
  void scatter_add(const Op& op);
  void multiply(const Op& dot);
  void access_tile(const Op& op);

  const Kernel& kernel_;
  const Dependences& dependences_;
  const BoundMember& member_;
  bool is_last_;
  const PrintSink& print_;
  Poll poll_;
  Memory memory_;
  AddressSpace addresses_;
  std::vector<Lanes> values_;
  Mask active_{true};
  const Op* stage_ = nullptr;
  /// The loads of the current grid that could race with its stores.
  std::set<const Op*> watched_loads_;
  std::int64_t first_element_ = 0;
  /// What decides which lanes are active.
  Dependence control_;
};

}  // namespace kiln::ir::interpreter
