// Random kernels with a grid. Every value is a small whole number, so all back ends must agree
// exactly, in whatever order they sum.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ir/kernel.hpp"
#include "tests/random/dice.hpp"
#include "tests/tiles/call.hpp"

namespace kiln::test::tiled {

struct Sample {
  /// Its seed, and its arguments.
  std::string name;
  std::string text;
  Call call;
};

/// From this seed on, most dots have 8-bit or TF32 factors.
inline constexpr int first_typed_seed = 1 << 16;

/// The kernels from this seed on also load, hold and store 8-bit floats.
inline constexpr int first_seed_with_quarters = 4096;

class Generator {
 public:
  /// The grid repeats its work on more of its outputs until it has `least_programs`.
  explicit Generator(int seed, int least_programs = 1);

  Sample generate();

 private:
  using Shape = ir::Shape;

  struct Expression {
    std::string text;
    DType dtype = DType::f32;
    Shape shape;
    /// No element is larger in magnitude.
    int bound = 0;
  };
  /// An i32 scalar from 0 up to `count`.
  struct Counter {
    std::string text;
    int count = 1;
  };
  /// An index along one axis of a tensor, which is useful if that axis has about `reach` elements.
  struct Subscript {
    std::string text;
    int reach = 1;
    /// A scalar index may not hang over the edge.
    bool is_scalar = false;
  };
  struct Scope {
    std::vector<Expression> values, variables;
    std::vector<Counter> loops;
    /// Index tiles that a loop carries and advances.
    std::vector<std::pair<Shape, Subscript>> cursors;
  };

  /// A variable stays below the first bound, since fewer than 256 terms below the second join it.
  static constexpr int variable_bound = 1 << 20, term_bound = 1 << 12;

  // statements.cpp
  void line(const std::string& text);
  std::string fresh(const char* prefix) { return prefix + std::to_string(names_++); }
  Expression let(Expression expression);
  std::string schedule();
  void statement(int depth);
  void block(const std::string& head, int depth, const std::function<void()>& core,
             const std::string& opening = {});
  Expression variable(Shape shape);
  Expression variable(Shape shape, DType dtype);
  void update(const Expression& variable);
  void repeat(int depth, const std::function<void()>& core);
  void loop(int depth);
  void attend();
  void rescale_and_add(const Expression& scores, const Expression& top, const Expression& total,
                       const Expression& sum);
  void branch(int depth);
  void update_in_place();

  // expressions.cpp
  /// Holds more often in some kernels than in others, so that many stay on the fast paths.
  bool is_odd() { return dice_.between(0, 99) < oddness_; }
  Shape any_shape();
  /// In a kernel that has 8-bit floats, often one of those instead.
  DType or_quarter(DType dtype);
  Expression value(Shape shape, int depth);
  /// Its shape may be smaller, and then repeats.
  Expression repeating(Shape shape, int depth);
  Expression arithmetic(Shape shape, int depth);
  Expression rearranged(Expression tile);
  Expression reduction(Shape shape, int depth);
  Expression factor(Shape shape, DType dtype, int depth);
  Expression dot(Shape shape, int depth, const std::string& addend = {});
  Expression typed_dot(Shape shape, int depth);
  std::string mask(Shape shape, int depth);
  std::string condition();
  /// A scalar from 0 up to `count`, which only the kernel's tiles can tell.
  Counter steered(int count);
  static Expression as(DType dtype, Expression expression);
  static Expression below(int bound, Expression expression);
  static Expression transposed(Expression expression);
  static Expression filling(Shape shape, Expression expression);

  // accesses.cpp
  std::string declare(Array array, const std::string& mode);
  Array array_for(DType dtype, const std::vector<Subscript>& subscripts, int least, int most);
  Counter counter();
  static std::string index_tile(int size, bool is_row);
  Subscript subscript(int size, bool is_row);
  std::string where(Shape shape);
  Expression load(Shape shape, DType dtype);
  [[nodiscard]] std::vector<Subscript> layer() const;
  /// Elements that no other program has.
  std::vector<Subscript> own_part(Shape shape);
  void store(const Expression& value);
  void add_atomically(const Expression& value);
  static std::string joined(const std::vector<Subscript>& subscripts);

  int seed_, least_programs_, layers_ = 1;
  Dice dice_;
  /// Chooses among ways to say one thing, and changes nothing else about a seed's kernel.
  Dice variants_;
  int oddness_;
  /// The sizes of its tiles.
  std::vector<int> sizes_;
  DType half_;
  std::vector<Counter> axes_;
  Scope scope_;
  int names_ = 0, dots_ = 0, indent_ = 2;
  std::vector<std::string> parameters_, arguments_;
  std::string body_;
  Call call_;
};

inline Sample random_sample(int seed) { return Generator(seed).generate(); }

}  // namespace kiln::test::tiled
