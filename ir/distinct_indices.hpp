// Proves that no two workers of a stage reach the same element. It writes indices as polynomials,
// supposes that two workers' are equal, and finds that they are one worker.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/dependence.hpp"
#include "ir/index_deduction.hpp"
#include "ir/kernel.hpp"
#include "ir/polynomial.hpp"

namespace kiln::ir {

class DistinctIndices {
 public:
  /// What decides which elements a load or a store reaches.
  struct Access {
    std::vector<Polynomial> indices;
    /// These hold wherever it is made, or for a load wherever its value is used.
    std::vector<Polynomial> conditions;
    /// These do not hold there.
    std::vector<Polynomial> denied;

    friend bool operator<(const Access& a, const Access& b) {
      return std::tie(a.indices, a.conditions, a.denied) <
             std::tie(b.indices, b.conditions, b.denied);
    }
  };

  DistinctIndices(const Kernel& kernel, const Dependences& dependences, const Op& stage);
  /// For the accesses of all its stages, and those outside them.
  DistinctIndices(const Kernel& kernel, const Dependences& dependences);

  [[nodiscard]] Access access_of(const Op& op);
  /// Whether no call makes both, since they stand in the two arms of a condition that is fixed.
  [[nodiscard]] bool are_alternatives(const Access& a, const Access& b) const;
  /// Whether an element that both reach is reached by one worker: a program of a grid, an element
  /// of an `each`, or with `is_by_block` one of its blocks. An index under `distinct` that both
  /// have is taken at its word.
  [[nodiscard]] bool stay_with_one_worker(const Access& a, const Access& b,
                                          bool is_by_block = false);
  /// The same for any indices of stages and loops.
  [[nodiscard]] bool agree_on(const Access& a, const Access& b, std::span<const Value> positions);
  /// Whether no element is reached by both.
  [[nodiscard]] bool never_meet(const Access& a, const Access& b) const;
  /// Whether the elements of one tile have different indices.
  [[nodiscard]] bool differ_within_tile(const Access& access) const;

 private:
  using Symbol = IndexSymbol;

  void survey(const Block& block, const Op* owner);
  void analyze(const Block& block);
  [[nodiscard]] IndexDeduction suppose_equal(const Access& a, const Access& b,
                                             std::span<const Polynomial> of_interest) const;
  void find_conditions(const Block& block, const Access& around);
  [[nodiscard]] std::set<int> promises_in(const Access& access) const;
  /// `is_transposed` exchanges rows and columns.
  Polynomial polynomial_of(Value value, bool is_transposed = false, int depth = 0);
  Polynomial expand(Value value, bool is_transposed, int depth);
  Polynomial expand_argument(Value value, bool is_transposed, int depth);
  Polynomial expand_operation(const Op& op, std::vector<Polynomial> operands, bool is_transposed);
  [[nodiscard]] bool is_fixed(const Polynomial& value) const;
  /// Equal operations on equal operands with an equal `tag` share a symbol.
  Polynomial intern(Symbol symbol, std::int64_t tag = 0);
  /// A symbol for a value about which no more is known than `facts` say.
  Polynomial unknown(Value value, Symbol facts);

  const Kernel& kernel_;
  const Dependences& dependences_;
  const Op* stage_ = nullptr;
  /// The operation that gives each value, as a result or as an argument of a block in the stage.
  std::vector<const Op*> origins_;
  /// The values that the stage defines, and the tensors that it stores to.
  std::set<Value> inner_;
  std::set<int> written_;
  /// The conditions of each load and store.
  std::map<const Op*, Access> accesses_;
  /// The conditions that hold at all of a value's uses.
  std::map<Value, std::vector<Polynomial>> used_under_;
  std::map<std::pair<Value, bool>, Polynomial> polynomials_;
  std::vector<Symbol> symbols_;
  std::map<std::tuple<std::optional<Opcode>, std::int64_t, std::vector<Polynomial>>, int> numbers_;
};

}  // namespace kiln::ir
