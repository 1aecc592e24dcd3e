// Kernel text as written. Names and strings point into the file.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/opcode.hpp"
#include "ir/source.hpp"

namespace kiln::ir::syntax {

struct Name {
  std::string_view text;
  Location location;
};

/// A number that has no type until it meets one.
using Literal = std::variant<WideInt, double>;

struct Definition;

struct Expression {
  enum class Kind : std::uint8_t {
    number,
    boolean,
    name,
    operation,
    call,
    index,
    field,
    record,
    function,
  };

  Kind kind = Kind::number;
  Location location;
  /// What is named, called or indexed, or the field that is chosen.
  std::string_view name;
  /// The record of a field. For a call or an index, what it applies to, unless that is a name.
  std::shared_ptr<const Expression> subject;
  /// The name before `=`, for a named argument or a record's field.
  std::string_view label;
  std::shared_ptr<const Definition> function;
  Literal literal;
  Opcode code = Opcode::constant;
  std::vector<Expression> operands;
  /// The last operand of an index is the condition after `where`.
  bool is_masked = false;
};

struct Statement;
using Statements = std::vector<Statement>;

/// `let a, b = x, y`, `var a: T = x` or `var a`.
struct Declaration {
  bool is_mutable = false;
  std::vector<Name> names;
  std::optional<Name> type;
  std::vector<Expression> values;
};

/// `a, t[i] = x, y`. A call that stands alone has no targets.
struct Assignment {
  std::vector<Expression> targets;
  std::vector<Expression> values;
};

struct If {
  Expression condition;
  Statements then, otherwise;
};

struct For {
  Name index;
  Expression first, end;
  std::optional<Expression> step;
  Statements body;
};

struct While {
  Expression condition;
  Statements body;
};

struct Each {
  Name index;
  std::optional<Name> block_index;
  Expression count;
  std::optional<Expression> block_size;
  Statements body;
};

struct Grid {
  std::vector<Name> indices;
  std::vector<Expression> extents;
  std::vector<Name> knobs;
  std::vector<Expression> settings;
  Statements body;
};

struct Reduce {
  Name name, how;
  Expression value;
  bool is_each = false;
};

struct Scratch {
  Name name, type;
  bool is_erased = false;
  std::vector<Expression> extents;
};

/// `require`, `assert` or `print`.
struct Report {
  Opcode code = Opcode::print;
  std::optional<Expression> condition;
  std::string_view format;
  std::vector<Expression> values;
};

struct Statement {
  Location location;
  std::variant<Declaration, Assignment, If, For, While, Each, Grid, Reduce, Scratch, Report> form;
};

struct TypeParameter {
  Name name;
  DTypeSet allowed;
  /// In a function, the dtype of a call that gives it only literals.
  std::optional<DType> for_literals;
};

struct Axis {
  /// A name, or a number.
  Expression size;
  bool is_erased = false;
  bool is_constant = false;
  bool broadcasts = false;
  bool is_optional = false;
};

struct Parameter {
  /// A function's parameter may have no type, and then takes anything.
  Name name, type;
  std::optional<std::vector<Axis>> axes;
  std::optional<Expression> default_value;
  bool is_constant = false;
  bool is_each = false;
  bool is_read = true;
  bool is_written = false;
  bool is_optional = false;
};

/// A kernel or a function.
struct Definition {
  Name name;
  std::string_view comment;
  std::vector<TypeParameter> type_parameters;
  std::vector<Parameter> parameters;
  /// A function that has results and none of these gives whatever its results are.
  std::vector<Name> result_types;
  Statements body;
  std::vector<Expression> results;
  /// For `kernel name = derivative(primal)`, which has nothing else.
  std::optional<Name> primal;
};

struct Constant {
  Name name;
  Expression value;
};

struct Import {
  Name name;
  /// A quoted path, as against the name of a library module.
  bool is_path = false;
};

struct File {
  std::vector<Import> imports;
  std::vector<Constant> constants;
  std::vector<Definition> functions, kernels;
  /// Each has the name of the function that it is the derivative of.
  std::vector<Definition> derivatives;
};

}  // namespace kiln::ir::syntax
