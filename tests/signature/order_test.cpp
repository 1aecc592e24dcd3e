#include <fmt/format.h>

#include "src/runtime/loaded_kernel.hpp"
#include "tests/signature/fixture.hpp"

namespace kiln::test::order_test {
namespace {

struct Orders : Host {
  /// Whether a column-major tensor counts as dense in a kernel with this stage.
  bool takes_any_order(std::string_view stage, DType dtype, const Value& flag = {}) {
    const Kernel kernel = runtime.parse(
        fmt::format("kernel k<T: f32 | bf16>(x: inout T[*n], flag: bool?) {{ {} }}", stage));
    signature::Call call;
    const Tensor columns = tensor(dtype, {6, 8}).with_strides({1, 6});
    const std::vector<Argument> arguments{columns, flag};
    runtime::Access::of(kernel).signature().bind(arguments, signature::Purpose::describe, call);
    return call.groups[0].strided_rank == 0;
  }
};

TEST_CASE_METHOD(Orders, "the order of elements matters only to a call that can observe it") {
  const std::string_view numbered =
      "each i in n { if present(flag) { x[i] = 0 } else if T != f32 { x[i] = T(i) } }";
  CHECK(takes_any_order(numbered, DType::f32));
  CHECK(takes_any_order(numbered, DType::bf16, true));
  CHECK_FALSE(takes_any_order(numbered, DType::bf16));

  const std::string_view summed =
      "each i in n by 4 { if T == bf16 or present(flag) { x[i] = T(block_sum(f32(x[i]))) } }";
  CHECK(takes_any_order(summed, DType::f32));
  CHECK_FALSE(takes_any_order(summed, DType::f32, false));
  CHECK_FALSE(takes_any_order(summed, DType::bf16));

  CHECK_FALSE(takes_any_order("each i in n { if flag { x[i] = T(i) } }", DType::f32, false));
  CHECK_FALSE(takes_any_order("each i, block in n by 4 { x[i] = T(block) }", DType::f32));
  CHECK_FALSE(
      takes_any_order("each i in n { var j = 0 if T == f32 { j = i } x[i] = T(j) }", DType::f32));
  CHECK_FALSE(takes_any_order("each i in n { reduce total = sum(f32(x[i])) }", DType::f32));
}

}  // namespace
}  // namespace kiln::test::order_test
