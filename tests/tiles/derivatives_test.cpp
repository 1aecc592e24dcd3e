// Derived grids on every lowering. The Python tests compare derivatives with torch's autograd.
#include <string>
#include <vector>

#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test::derivatives_test {
namespace {

/// The gradients are compared with those of the reference interpreter.
Case derived(const std::string& name, Call call, double tolerance) {
  return {name, [=](Backend::Kind) {
            const Arrays expected = run(reference_runtime(), call);
            const Judge judge = [=](const Arrays& got) {
              std::string verdict;
              for (const auto& [output, array] : expected)
                verdict += mismatch(got.at(output), array.values, tolerance, tolerance);
              return verdict;
            };
            return Problem{call, judge};
          }};
}

Array zeros_like(const Array& array) { return Array::filled(array.dtype, array.shape, 0); }

TEST_CASE("the derivative of a row's norm sums over rows, repeatably") {
  const Array x = Array::normal(DType::f32, {9, 1100}, 1);
  const Array weight = Array::normal(DType::f32, {1100}, 2);
  const Call call{"import rms_norm kernel g = derivative(rms_norm)",
                  {{"x", x}, {"weight", weight}, {"grad_y", Array::normal(DType::f32, x.shape, 3)}},
                  {{"grad_x", zeros_like(x)}, {"grad_weight", zeros_like(weight)}},
                  {{"deterministic", true}}};
  CHECK(failures_in({derived("rms_norm", call, 1e-4)}) == 0);
}

TEST_CASE("the derivative of a running softmax of products rewinds its loop") {
  const Array q = Array::normal(DType::bf16, {100, 32}, 1);
  const Array k = Array::normal(DType::bf16, {150, 32}, 2);
  const Call call{R"(
      kernel f(q: bf16[m, 32], k: bf16[n, 32], o: out bf16[m, 32]) {
        grid i in ceil_div(m, 64) {
          let rows, dims = i * 64 + row_index(64), column_index(32)
          var row_max_so_far, total, acc = -inf, 0.0, 0.0
          for from in 0..n by 64 {
            let keys = k[from + row_index(64), dims]
            let s = select(from + column_index(64) < n, dot(q[rows, dims], transpose(keys)) / 8, -inf)
            let top = max(row_max_so_far, row_max(s))
            let p, rescale = exp(s - top), exp(row_max_so_far - top)
            total, acc = total * rescale + row_sum(p), acc * rescale + dot(bf16(p), keys)
            row_max_so_far = top
          }
          o[rows, dims] = bf16(acc / total)
        }
      }
      kernel g = derivative(f))",
                  {{"q", q}, {"k", k}, {"grad_o", Array::normal(DType::bf16, q.shape, 3)}},
                  {{"grad_q", zeros_like(q)}, {"grad_k", zeros_like(k)}},
                  {{"deterministic", true}}};
  CHECK(failures_in({derived("running softmax", call, 3e-2)}) == 0);
}

}  // namespace
}  // namespace kiln::test::derivatives_test
