#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/random/dice.hpp"
#include "tests/random/trial.hpp"

namespace kiln::test {

/// A random kernel's parameters, declared as its body comes to need them. Each method adds a
/// declaration, adds the argument to the trial, and returns the parameter's name.
class Parameters {
 public:
  /// A tensor's shape, for a member that has `n` elements.
  using ShapeRule = std::function<Shape(std::int64_t n)>;

  /// Chooses how many members the call has, with their shapes and layouts.
  Parameters(Dice& dice, Trial& trial);

  /// A tensor with an element for each `i`. `access` is "", "inout" or "out".
  std::string stream(DType dtype, std::string_view access);
  /// A stream that is read and written, and that members may leave out.
  std::string optional_stream(DType dtype);
  /// A stream that is read and written, of type variable T.
  std::string generic_stream();
  std::string tensor(DType dtype, std::string_view access, bool per_member, const ShapeRule& shape);
  std::string scalar(DType dtype, bool per_member);
  std::string constant(DType dtype);

  /// Whether streams are [*n], and not [n].
  [[nodiscard]] bool takes_lists() const { return takes_lists_; }
  [[nodiscard]] std::size_t count() const { return declarations_.size(); }
  /// What follows the kernel's name.
  [[nodiscard]] std::string signature() const;

 private:
  enum class Layout : std::uint8_t { dense, misaligned, permuted, strided };

  struct Member {
    Shape shape;
    Layout layout;
  };

  Shape random_shape(int size);
  Shape random_strides(const Shape& shape, Layout layout, bool is_written);
  View random_view(DType dtype, const Shape& shape, Layout layout, bool is_written);
  std::string stream_type(std::string_view access, std::string_view element) const;
  std::string declare(std::string_view stem, const std::string& type, bool per_member,
                      const std::function<Given::Item(const Member&)>& item_of);

  Dice& dice_;
  Trial& trial_;
  bool takes_lists_;
  bool is_list_;
  std::vector<Member> members_;
  std::string type_variables_;
  std::vector<std::string> declarations_;
};

}  // namespace kiln::test
