// Turns a syntax tree into IR: resolves names, checks types, inlines calls, and replaces variables
// by SSA values. Each source file of this folder holds one group of the methods.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/builder.hpp"
#include "ir/derivatives/gradients.hpp"
#include "ir/kernel.hpp"
#include "ir/lowering/scope.hpp"
#include "ir/syntax/expression_parser.hpp"

namespace kiln::ir::lowering {

/// `size` counts what has been lowered from the file so far.
Kernel lower_kernel(const syntax::Module& module, const syntax::Definition& definition,
                    std::size_t& size);
/// The backward pass of a kernel, under another name.
Kernel lower_derivative(const syntax::Module& module, const syntax::Definition& primal,
                        const syntax::Name& name, std::size_t& size);
bool is_derivative_of(const syntax::Definition& declared, const syntax::Definition& function);
/// Checks a function on its own, unless it takes something whose type only a call gives.
void check_function(const syntax::Module& module, const syntax::Definition& definition,
                    std::size_t& size);

class Lowering {
 public:
  Lowering(const syntax::Module& module, std::size_t& size, InferredTypes& inferred)
      : scope_(module), size_(size), inferred_(inferred) {}

  /// These throw Retype, after which the work starts again.
  Kernel lower_kernel(const syntax::Definition& definition);
  Kernel lower_derivative(const syntax::Definition& primal, const syntax::Name& name);
  void check_function(const syntax::Definition& definition);

 private:
  using Operands = std::vector<Operand>;

  struct Call {
    std::string_view name;
    Location location;
    /// Those that are given by position come first, and have no name.
    std::vector<Field> arguments;
  };

  /// An overload that fits a call.
  struct Match {
    const syntax::Definition* function;
    /// Has the type variables.
    Scope scope;
    /// One for each parameter, or null if the call leaves it out.
    std::vector<const Operand*> arguments;
    /// If set, it gets what each parameter is bound to.
    std::vector<Field>* bound = nullptr;
  };

  /// How far a number may be from a parameter's type. Each is tried for every overload in turn.
  enum class Leeway : std::uint8_t { lossless_literals, literals, untyped_values };

  // declarations.cpp
  void lower_body(const syntax::Definition& definition);
  void drop_ignored_results(Block& block) const;
  void declare_signature(const syntax::Definition& definition);
  void declare_type_variables(const syntax::Definition& definition);
  void declare_parameter(const syntax::Parameter& declared);
  [[nodiscard]] bool names_dimension(const syntax::Expression& size) const;
  Axis declare_axis(const syntax::Axis& declared);
  void declare_default(const syntax::Expression& expression, Parameter& parameter);
  void check_signature(const syntax::Definition& definition) const;

  // statements.cpp
  void lower(const syntax::Statements& statements);
  void lower(const syntax::Declaration& form, const syntax::Statement& statement);
  void lower(const syntax::Assignment& form, const syntax::Statement& statement);
  void lower(const syntax::Scratch& form, const syntax::Statement& statement);
  void lower(const syntax::Report& form, const syntax::Statement& statement);
  void assign(const syntax::Expression& target, const Operand& source);
  void give(Binding& binding, const Operand& source);
  void require_writable(int tensor, Location where) const;
  void store(const syntax::Expression& target, const Operand& source);
  Operands lower_values(const std::vector<syntax::Expression>& values, std::size_t count);

  // control.cpp
  void lower(const syntax::If& form, const syntax::Statement& statement);
  Operand merge(Op& branch, const Operand& first, const Operand& second, std::string_view name);
  void lower(const syntax::Each& form, const syntax::Statement& statement);
  void lower(const syntax::Reduce& form, const syntax::Statement& statement);
  void lower_into(Block& block, const syntax::Statements& body,
                  std::span<const syntax::Name> indices = {});
  std::int64_t block_size(const syntax::Expression& expression);

  void require_own_variables(const syntax::Statement& stage, std::string_view worker,
                             std::string_view note);

  // loops.cpp
  void lower(const syntax::For& form, const syntax::Statement& statement);
  void lower(const syntax::While& form, const syntax::Statement& statement);
  Value trip_count(const Operand& step, Value first, Value end, Value stride);
  /// Makes the variables that the statement assigns those of the loop, and gives their positions.
  std::vector<std::size_t> enter_loop(Op& loop, const syntax::Statement& statement);
  void leave_loop(Op& loop, std::span<const std::size_t> variables);

  // tiles.cpp
  void lower(const syntax::Grid& form, const syntax::Statement& statement);
  Operand apply_to_tiles(const OpcodeInfo& operation, const Operands& operands, Location where);
  /// For a record, the greatest among its fields.
  Value size_along(Opcode query, const Operand& tile, Location where);
  Operand lower_gather(const Operand& tile, const syntax::Expression& access);
  std::optional<Operands> lower_atomic(const syntax::Expression& call);

  // expressions.cpp
  Operand lower(const syntax::Expression& expression);
  Operands lower_many(const syntax::Expression& expression);
  Operand lower_name(const syntax::Expression& expression);
  /// What a call, an index or a field applies to.
  Operand subject_of(const syntax::Expression& expression);
  Operand lower_operation(const syntax::Expression& expression);
  Operand apply(const OpcodeInfo& operation, Operands operands, Location where);
  /// `subject` is that of the access.
  int tensor_of(const Operand& subject, const syntax::Expression& access) const;
  int tensor_named(const syntax::Expression& access) {
    return tensor_of(subject_of(access), access);
  }
  std::vector<Value> lower_indices(const syntax::Expression& access, std::size_t rank);

  // records.cpp
  Operand lower_record(const syntax::Expression& expression);
  Operand lower_field(const syntax::Expression& expression);
  /// `source`, with the fields and the types of `model`.
  Operand like(const Operand& model, const Operand& source, std::string_view role);
  /// Gives each literal a type, and refuses what cannot change while a kernel runs.
  Operand as_variable(const Operand& source);

  // calls.cpp
  static void require_arguments(const syntax::Expression& call, std::size_t count);
  [[nodiscard]] std::optional<Function> function_named(const syntax::Name& name) const;
  Operand capture(const syntax::Expression& expression);
  Operands lower_call(const syntax::Expression& call);
  std::optional<Operands> lower_special_call(const syntax::Expression& call);
  Operands call_value(const Operand& callee, const Call& call);
  Operands call_function(const Function& function, const Call& call);
  Operand lower_cast(Type to, const Operand& operand, Location where);
  Operand lower_bitcast(const syntax::Expression& call);
  Operand lower_present(const syntax::Expression& call);
  Operand lower_is_expanded(const syntax::Expression& call);
  Operand lower_layout_query(const syntax::Expression& call, Opcode query);
  [[nodiscard]] bool is_left_out(const Operand& operand) const;
  Operand known(bool holds, Location where);
  void follow_known(Opcode code, std::span<const Value> operands, Value result);

  // overloads.cpp
  Match choose_overload(const Overloads& overloads, const Call& call);
  [[nodiscard]] std::optional<Match> match(const syntax::Definition& function,
                                           const Overloads& overloads, const Call& call,
                                           Leeway leeway) const;
  bool bind_type(const syntax::TypeParameter& variable, Match& match, Leeway leeway) const;
  [[nodiscard]] bool fits_parameter(const Operand& argument, const syntax::Parameter& parameter,
                                    const Scope& callee, Leeway leeway) const;
  [[noreturn]] void refuse_call(const Overloads& overloads, const Call& call) const;

  // inlining.cpp
  Operands call_overload(const Overloads& overloads, const Call& call);
  void offer_approximation(const syntax::Module& module, const Call& call, Operands& results);
  Operands inline_inferring_types(const Overloads& overloads, const Call& call, Match match);
  Operands inline_body(Match match, const Call& call);
  Operand parameter_value(const syntax::Parameter& parameter, const Operand* argument);
  void bind_axes(const syntax::Parameter& parameter, const Operand& argument, const Call& call);
  void require_extent(const Operand& tensor, std::size_t axis, Value wanted, Value extent,
                      const Call& call);
  Value fixed_size(std::int64_t size, Location where);
  Operands lower_results(const Match& match);

  // derivatives.cpp
  Operand with_partials(const Operand& operand, std::vector<derivatives::Partial> partials);
  Operand lower_detach(const syntax::Expression& call);
  /// If the function has declared its derivative, gives that to its result.
  void declare_partials(const syntax::Definition& function, const syntax::Module& module,
                        const Call& call, Operands& results);
  /// Does nothing, and returns false, unless a derived kernel calls a function that has one.
  bool lower_with_declared_pass(Match& match, const syntax::Module& module, const Call& call);
  Operands function_and_arguments(const syntax::Expression& call, std::size_t least);
  Block lower_apart(const syntax::Expression& call, const Operands& arguments);
  Operand lower_derivative_call(const syntax::Expression& call);
  Operands lower_backpropagation(const syntax::Expression& call);

  // ranges.cpp
  /// Lowers the function that is the call's first argument into a block of its own.
  Block lower_callee(const syntax::Expression& call, std::vector<Value> arguments);
  Operands lower_row_bounds(const syntax::Expression& call);
  Operand lower_varies(const syntax::Expression& call);
  Operand lower_work(const syntax::Expression& call);

  // untyped.cpp
  /// A new untyped value, unless an earlier attempt has found its type. Either way `type` is set.
  Untyped new_untyped(Type& type, DTypeSet allowed, Location where);
  Untyped untyped_result(const OpcodeInfo& operation, std::span<const Operand> operands, Type& type,
                         Location where);
  /// Throws Retype, unless the value has a type already or cannot have this one.
  void retype_if_untyped(const Untyped& untyped, Type type, bool is_final = true) const;
  /// The same for whichever of two values can take the other's type.
  void retype_if_untyped(const Operand& a, const Operand& b) const;
  /// The type for operands that are i64 so far, where only `allowed` will do.
  [[nodiscard]] Type whole_or_real(std::span<const Operand> operands, DTypeSet allowed) const;
  /// `source` as the next value of a variable of this type.
  Operand converted(const Operand& source, Type type, const Untyped& untyped,
                    std::string_view role);
  void widen_to_index(std::span<Operand> operands);

  // operands.cpp
  /// The operand's own type, or the default for a literal. Refuses all but numbers and bools.
  [[nodiscard]] Type type_of(const Operand& operand) const;
  [[nodiscard]] std::string describe(const Operand& operand) const;
  /// `wanted` is as in "a record".
  [[noreturn]] void refuse(const Operand& operand, std::string_view wanted) const;
  /// The one type that all the operands have or can take.
  [[nodiscard]] Type common_type(std::span<const Operand> operands, std::string_view user) const;
  /// Gives a literal the type, and requires it of anything else. `role` is as in "the condition".
  Value value_of(const Operand& operand, Type type, std::string_view role);
  Value value_of(const Operand& operand) { return value_of(operand, type_of(operand), {}); }
  Value integer_of(const Operand& operand, std::string_view role);
  void require_type(Type type, DTypeSet allowed, std::string_view user, Location where) const;
  void define(const syntax::Name& name, const Operand& operand);
  void name_value(const Operand& operand, std::string_view name);
  /// Counts one expression or statement against the limits.
  [[nodiscard]] syntax::Nesting enter(Location where);
  Builder at(Location where) { return {kernel_, block_->ops, where}; }

  struct OpenStage {
    Op* op;
    std::vector<syntax::Name> reduced;
  };

  Kernel kernel_;
  Scope scope_;
  std::size_t& size_;
  Block* block_ = &kernel_.body;
  /// Those round it, from the outside in.
  std::vector<const Block*> outer_blocks_;
  OpenStage* stage_ = nullptr;
  /// The functions and constants that are being inlined.
  std::vector<const void*> active_;
  int depth_ = 0, calls_ = 0;
  InferredTypes& inferred_;
  /// What is left to the untyped values that arithmetic has been done on.
  std::map<Untyped::Origin, DTypeSet> restricted_;
  int untyped_count_ = 0;
  /// The bools that follow from which arguments a function was given.
  std::unordered_map<Value, bool> known_;
  /// The zeros that stand for a function's optional numbers.
  std::unordered_set<Value> left_out_;
  /// The checks of sizes that go to the start of the kernel.
  std::vector<Op> hoisted_checks_;
  /// The sizes of axes that are literals.
  std::unordered_map<Value, std::int64_t> fixed_sizes_;

  /// How often what is being lowered will be differentiated.
  int derivative_order_ = 0;
  derivatives::Declarations declarations_;
  /// Only in a derived kernel.
  std::optional<derivatives::Gradients> gradients_;
  /// While a function that has one is lowered, and then that pass.
  derivatives::DeclaredPass* pass_ = nullptr;
  std::unordered_set<Value> active_before_pass_;
};

}  // namespace kiln::ir::lowering
