#include "src/signature/describe.hpp"

#include <fmt/format.h>

#include <concepts>

#include "ir/scalar.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::signature {
namespace {

struct Describer {
  std::string operator()(std::monostate /*nothing*/) const { return "nothing"; }
  std::string operator()(bool flag) const { return fmt::format("the bool {}", flag); }
  std::string operator()(std::integral auto number) const {
    return fmt::format("the integer {}", number);
  }
  std::string operator()(double number) const {
    return "the float " + ir::Scalar::from_double(DType::f64, number).to_string();
  }
  std::string operator()(const Tensor* tensor) const { return "a tensor " + describe(*tensor); }
  template <typename Item>
  std::string operator()(std::span<const Item> list) const {
    return fmt::format("a list of {}", list.size());
  }
  std::string operator()(detail::Unsupported other) const {
    return detail::printable(other.description);
  }
};

}  // namespace

std::string describe(const Tensor& tensor) {
  return fmt::format("{}[{}]", name_of(tensor.dtype()), fmt::join(tensor.shape(), ","));
}

std::string describe(const Value& value) {
  return std::visit(Describer{}, detail::variant_of(value));
}

}  // namespace kiln::signature
