// Turns a syntax tree into IR: resolves names, checks types, inlines calls, and replaces variables
// by SSA values. Each source file of this folder holds one group of the methods.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/builder.hpp"
#include "ir/kernel.hpp"
#include "ir/lowering/scope.hpp"
#include "ir/syntax/expression_parser.hpp"

namespace kiln::ir::lowering {

class Lowering {
 public:
  /// `size` counts what has been lowered from the file so far.
  Lowering(const syntax::Module& module, std::size_t& size) : scope_(module), size_(size) {}

  Kernel lower_kernel(const syntax::Definition& definition);
  /// Checks a function on its own, unless it takes a tensor, whose type only a call gives.
  void check_function(const syntax::Definition& definition);

 private:
  using Operands = std::vector<Operand>;

  // declarations.cpp
  void declare_type_variables(const syntax::Definition& definition);
  void declare_parameter(const syntax::Parameter& declared);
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
  void store(const syntax::Expression& target, const Operand& source);
  Operands lower_values(const std::vector<syntax::Expression>& values, std::size_t count);

  // control.cpp
  void lower(const syntax::If& form, const syntax::Statement& statement);
  void lower(const syntax::For& form, const syntax::Statement& statement);
  void lower(const syntax::Each& form, const syntax::Statement& statement);
  void lower(const syntax::Reduce& form, const syntax::Statement& statement);
  void lower_into(Block& block, const syntax::Statements& body,
                  std::span<const syntax::Name> indices = {});
  std::int64_t block_size(const syntax::Expression& expression);

  void require_own_variables(const syntax::Statement& stage, std::string_view worker,
                             std::string_view note);

  // tiles.cpp
  void lower(const syntax::Grid& form, const syntax::Statement& statement);
  Operand apply_to_tiles(const OpcodeInfo& operation, const Operands& operands, Location where);
  void lower_atomic_add(const syntax::Expression& call);

  // expressions.cpp
  Operand lower(const syntax::Expression& expression);
  Operands lower_many(const syntax::Expression& expression);
  Operand lower_name(const syntax::Expression& expression);
  Operand lower_operation(const syntax::Expression& expression);
  Operand apply(const OpcodeInfo& operation, const Operands& operands, Location where);
  int tensor_named(const syntax::Expression& expression);
  std::vector<Value> lower_indices(const syntax::Expression& access, const Parameter& tensor);

  // calls.cpp
  Operands lower_call(const syntax::Expression& call);
  Operand lower_cast(Type to, const Operand& operand, Location where);
  Operand lower_bitcast(const syntax::Expression& call);
  Operand lower_present(const syntax::Expression& call);
  Operands call_function(const syntax::Module::Symbol& symbol, const Operands& arguments,
                         const syntax::Expression& call);
  std::optional<Scope> match(const syntax::Definition& function, const syntax::Module& module,
                             const Operands& arguments, bool default_literals) const;
  Operands inline_body(const syntax::Definition& function, Scope callee, const Operands& arguments);

  // operands.cpp
  /// The operand's own type, or the default for a literal. Refuses a tensor.
  [[nodiscard]] Type type_of(const Operand& operand) const;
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
  OpenStage* stage_ = nullptr;
  /// The functions and constants that are being inlined.
  std::vector<const void*> active_;
  int depth_ = 0;
};

}  // namespace kiln::ir::lowering
