// Writes one function of textual LLVM IR.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/scalar.hpp"
#include "ir/source.hpp"

namespace kiln::codegen::cpu {

/// A scalar when `lanes` is 0, or else a vector. Narrow floats are held as integers.
struct Type {
  DType dtype = DType::boolean;
  int lanes = 0;

  [[nodiscard]] Type with(DType other) const { return {other, lanes}; }
  /// The unsigned integers of the same size.
  [[nodiscard]] Type as_bits() const;
  /// As memory holds it: a bool is a byte.
  [[nodiscard]] Type stored() const { return dtype == DType::boolean ? with(DType::u8) : *this; }
  /// "<16 x float>"
  [[nodiscard]] std::string text() const;
  /// "v16f32", as the names of intrinsics have it.
  [[nodiscard]] std::string suffix() const;
};

/// A register or a constant.
struct Operand {
  Type type;
  std::string text;

  /// "i32 %t1"
  [[nodiscard]] std::string typed() const { return type.text() + " " + text; }
};

/// The same value in every lane.
Operand constant(ir::Scalar value, int lanes = 0);
Operand integer(ir::WideInt value, Type type = {DType::i64});
/// A vector whose lanes are `lane(0)`, `lane(1)` and so on.
Operand sequence(Type type, const std::function<std::int64_t(int)>& lane);

/// A place on the stack, which LLVM turns into a register.
struct Variable {
  Type type;
  std::string pointer;
};

class Function {
 public:
  /// `declarations` collects the intrinsics that the module must declare.
  explicit Function(std::set<std::string>& declarations) : declarations_(declarations) {}

  template <typename... Parts>
  void line(fmt::format_string<Parts...> format, Parts&&... parts) {
    append(fmt::vformat(format, fmt::make_format_args(parts...)));
  }
  /// An instruction whose result has no Type, such as a pointer.
  template <typename... Parts>
  std::string untyped(fmt::format_string<Parts...> format, Parts&&... parts) {
    return assign(fmt::vformat(format, fmt::make_format_args(parts...)));
  }
  template <typename... Parts>
  Operand value(Type type, fmt::format_string<Parts...> format, Parts&&... parts) {
    return {type, assign(fmt::vformat(format, fmt::make_format_args(parts...)))};
  }

  /// Such as "add" or "fmul".
  Operand binary(std::string_view instruction, const Operand& a, const Operand& b);
  /// Such as "icmp slt".
  Operand compare(std::string_view predicate, const Operand& a, const Operand& b);
  /// Such as "zext".
  Operand convert(std::string_view instruction, const Operand& from, DType to);
  Operand select(const Operand& condition, const Operand& a, const Operand& b);
  Operand shuffle(const Operand& a, const Operand& b, const Operand& lanes);
  /// A vector is returned as it is.
  Operand splat(const Operand& operand, int lanes);
  Operand any(const Operand& mask);
  /// Each argument is a type and a value. A `result` of "void" gives no register.
  std::string call(std::string_view result, std::string_view name,
                   const std::vector<std::pair<std::string, std::string>>& arguments);
  /// llvm.NAME, overloaded on the type of the first operand, which is the result's too.
  Operand intrinsic(std::string_view name, const std::vector<Operand>& operands);

  Variable variable(Type type);
  Operand get(const Variable& variable);
  void set(const Variable& variable, const Operand& operand);
  /// The one i64 that all of the function's loops count in. It starts at 0.
  Variable work_since_poll();

  void when(const Operand& condition, const std::function<void()>& then,
            const std::function<void()>& otherwise = {});
  /// Like `when`, but LLVM keeps the branch and its spills off the usual path.
  void rarely(const Operand& condition, const std::function<void()>& then);
  void return_if(const Operand& condition);
  void repeat(const std::function<Operand()>& goes_on, const std::function<void()>& body);
  /// From `first` while below `end`, as signed i64.
  void count(const Operand& first, const Operand& end, std::int64_t step,
             const std::function<void(const Operand&)>& body);

  /// Notes the line of kernel text that the next instructions come from.
  void mark(ir::Location location);
  /// `heading` is as in "@name(ptr %p)".
  [[nodiscard]] std::string finish(std::string_view heading) const;

 private:
  void append(std::string_view instruction);
  std::string assign(std::string_view instruction);
  std::string new_label();
  /// Ends the current block with a jump to `next`, and starts the block `label`.
  void jump_and_start(const std::string& next, const std::string& label);

  std::set<std::string>& declarations_;
  std::string allocas_, body_;
  std::optional<Variable> work_since_poll_;
  int names_ = 0;
  ir::Location marked_;
};

}  // namespace kiln::codegen::cpu
