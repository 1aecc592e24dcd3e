#include "tests/signature/fixture.hpp"

namespace kiln::test::refusals_test {
namespace {

struct Lion : Host {
  Tensor p = f32({4}), g = f32({4}), m = f32({4});
};

TEST_CASE_METHOD(Lion, "a missing argument is named, with its declaration") {
  CHECK(refusal(lion, {p, g, m}) == "lion: argument 'lr' is missing; it is declared as lr: f64");
  CHECK(refusal(lion, {p, g, std::nullopt, 0.1}) ==
        "lion: argument 'm' is missing; it is declared as m: inout M[*n]");
}

TEST_CASE_METHOD(Lion, "an unknown name gets the nearest one, or else all of them") {
  CHECK(refusal(lion, {p, g, m, 0.1, {"weightdecay", 0}}) ==
        "lion: unknown argument 'weightdecay'; did you mean 'weight_decay'?");
  CHECK(refusal(lion, {p, g, m, 0.1, {"\x1bzzzzz", 0}}) ==
        "lion: unknown argument '\\x1bzzzzz'; the parameters are p, g, m, lr, beta1, beta2, "
        "weight_decay, grad_scale, found_inf, counter, seed, tensor_id, offset, master");
}

TEST_CASE_METHOD(Lion, "each parameter takes one argument, and positions come before names") {
  CHECK(refusal(lion, {p, g, m, 0.1, {"lr", 0.2}}) == "lion: argument 'lr' is given twice");
  CHECK(refusal(lion, {p, g, {"m", m}, 0.1}) ==
        "lion: argument 4 has no name, but follows one that has");
  CHECK(refusal(lion, {p, g, m, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}) ==
        "lion: takes at most 14 arguments, but got 15");
}

TEST_CASE_METHOD(Lion, "an argument of the wrong kind is told what is allowed") {
  CHECK(refusal(lion, {p, 1.5, m, 0.1}) ==
        "lion: argument 'g' must be a tensor, but got the float 1.5");
  CHECK(refusal(lion, {p, g, m, f32({2})}) ==
        "lion: argument 'lr' must be a real scalar, but got a tensor f32[2]; pass one value, such "
        "as lr[0]");
  CHECK(refusal(lion, {p, g, m, detail::Unsupported{"a string \"x\""}}) ==
        "lion: argument 'lr' must be a real scalar, but got a string \"x\"; pass a number or a 0-d "
        "tensor");
  CHECK(refusal(lion, {p, g, m, true}) ==
        "lion: argument 'lr' must be a real scalar, but got the bool true");
}

TEST_CASE_METHOD(Lion, "a wrong dtype is told the right ones, or the argument that set it") {
  CHECK(refusal(lion, {p, tensor(DType::i32, {4}), m, 0.1}) ==
        "lion: argument 'g' must have dtype f16, bf16, f32 or f64, but got i32[4]");
  const Kernel k = runtime.parse("kernel k<T: float>(a: T[n], b: T[n], c: u8[n]?) {}");
  CHECK(refusal(k, {p, tensor(DType::f16, {4})}) ==
        "k: argument 'b' must have the dtype of 'a', f32, but got f16[4]");
  CHECK(refusal(k, {p, g, m}) == "k: argument 'c' must have dtype u8, but got f32[4]");
}

TEST_CASE_METHOD(Lion, "a wrong rank or size is told where the right one came from") {
  CHECK(refusal(lion, {p, f32({2, 2}), m, 0.1}) ==
        "lion: argument 'g' must have the shape of 'p', f32[4], but got f32[2,2]");
  const Kernel k = runtime.parse("kernel k(bias: f32[n | 1]?, a: f32[n, 3], b: f32[n]?) {}");
  CHECK(refusal(k, {{"a", p}}) ==
        "k: argument 'a' must have rank 2, but got f32[4]; it is declared as a: f32[n, 3]");
  CHECK(refusal(k, {{"a", f32({4, 2})}}) ==
        "k: argument 'a' must have size 3 on axis 1, but got f32[4,2]");
  CHECK(refusal(k, {{"a", f32({5, 3})}, {"b", p}}) ==
        "k: argument 'b' must have size 5 on axis 0, but got f32[4]; that axis is 'n', set by 'a', "
        "f32[5,3]");
  CHECK(refusal(k, {p, f32({5, 3})}) ==
        "k: argument 'bias' must have size 5 or 1 on axis 0, but got f32[4]; that axis is 'n', set "
        "by 'a', f32[5,3]");
}

TEST_CASE_METHOD(Lion, "a tensor that lacks optional axes is described as it was given") {
  const Kernel k = runtime.parse("kernel k(a: f32[i?, j?, n], b: f32[i?, j?, n]) {}");
  CHECK(
      refusal(k, {f32({}), p}) ==
      "k: argument 'a' must have rank 1 to 3, but got f32[]; it is declared as a: f32[i?, j?, n]");
  CHECK(refusal(k, {f32({1, 5}), p}) ==
        "k: argument 'b' must have size 5 on axis 0, but got f32[4]; that axis is 'n', set by 'a', "
        "f32[1,5]");
  CHECK(refusal(k, {f32({2, 4}), p}) ==
        "k: argument 'b' must have rank 2, with size 2 on axis 0, but got f32[4]; that axis is "
        "'j', set by 'a', f32[2,4]");
  CHECK(refusal(k, {p, f32({1, 2, 4})}) ==
        "k: argument 'b' must have size 1 on axis 1, but got f32[1,2,4]; that axis is 'j', set by "
        "'a', f32[4]");
}

TEST_CASE_METHOD(Lion, "tensors on two devices are both named, before any driver is opened") {
  CHECK(refusal(lion, {tensor(DType::f32, {4}, Device::cuda()), g, m, 0.1}) ==
        "lion: argument 'g' is on cpu, but 'p' is on cuda:0; Kiln moves no data, so put them on "
        "one device");
  CHECK_THAT(refusal(lion, {p, g, m, tensor(DType::f32, {}, Device::cuda(1))}),
             contains("argument 'lr' is on cuda:1, but 'p' is on cpu"));
}

TEST_CASE_METHOD(Lion, "memory that cannot be used is refused") {
  CHECK(refusal(lion, {p.read_only(), g, m, 0.1}) ==
        "lion: argument 'p' is written by the kernel, but is read-only");
  CHECK(refusal(lion, {p, Tensor(nullptr, DType::f32, {4}), m, 0.1}) ==
        "lion: argument 'g' has no data: its pointer is null");
  CHECK(refusal(lion, {p, g, m, Tensor(nullptr, DType::f32, {})}) ==
        "lion: argument 'lr' has no data: its pointer is null");
  const Tensor odd(static_cast<char*>(p.data()) + 2, DType::f32, {4}, Device::cuda());
  CHECK(refusal(lion, {odd, g, m, 0.1}) ==
        "lion: argument 'p' is f32, but its address is not a multiple of 4, as a GPU needs; pass a "
        "copy");
}

TEST_CASE_METHOD(Lion, "a written tensor may not overlap itself or another") {
  CHECK(refusal(lion, {p.with_strides({0}), g, m, 0.1}) ==
        "lion: argument 'p' is written, but its elements overlap: f32[4] has strides [0]; pass a "
        "dense copy");
  CHECK(refusal(lion, {p, m, m, 0.1}) ==
        "lion: argument 'm' is written, but overlaps 'g'; give each its own memory");
  const std::vector tied{p, p};
  CHECK(refusal(lion, {tied, std::vector{g, g}, std::vector{m, f32({4})}, 0.1}) ==
        "lion: argument 'p[0]' is written, but overlaps 'p[1]'; give each its own memory");
}

TEST_CASE_METHOD(Lion, "lists must agree, and a bad member is named by its position") {
  const std::vector ps{p, f32({2})};
  const std::vector ms{m, f32({2})};
  CHECK(refusal(lion, {ps, std::vector{g}, ms, 0.1}) ==
        "lion: argument 'g' is a list of 1, but 'p' is a list of 2");
  CHECK(refusal(lion, {ps, g, ms, 0.1}) ==
        "lion: argument 'g' must be a list of 2, as 'p' is, but got a tensor f32[4]");
  CHECK(refusal(lion, {ps, std::vector{g, g}, ms, 0.1}) ==
        "lion: argument 'g[1]' must have the shape of 'p[1]', f32[2], but got f32[4]");
  CHECK(refusal(lion, {ps, ps, ms, std::vector<Value>{0.1, 0.2}}) ==
        "lion: argument 'lr' takes one value for the whole call, but got a list of 2");
}

TEST_CASE_METHOD(Lion,
                 "members agree on an optional argument that decides stages or shared stores") {
  for (const std::string body :
       {"if present(m) { each i in n { p[i] = m[i] } }", "count[] = select(present(m), 1, 2)"}) {
    const Kernel kernel = runtime.parse(
        "kernel k(p: inout f32[*n], m: f32[*n]?, count: inout i32[]?) { " + body + " }");
    CHECK(refusal(kernel, {std::vector{p, g}, std::vector<Value>{m, std::nullopt}}) ==
          "k: argument 'm[1]' is left out, unlike 'm[0]'; give it for every member or for none");
  }
}

TEST_CASE("a tensor that no memory could hold is refused as it is described") {
  const auto refusal_of = [](const std::vector<std::int64_t>& shape,
                             const std::vector<std::int64_t>& strides = {}) {
    return message_of<ArgumentError>(
        [&] { return Tensor(nullptr, DType::u8, shape).with_strides(strides); });
  };
  CHECK(refusal_of({2, -1}) == "a tensor of shape [2,-1] has a negative size");
  CHECK_THAT(refusal_of(std::vector<std::int64_t>(17, 1)), contains("has more than 16 axes"));
  CHECK_THAT(refusal_of({1L << 32, 1L << 32}), contains("is larger than any memory"));
  CHECK(refusal_of({2}, {1, 1}) == "a tensor of shape [2] cannot have 2 strides");
  CHECK_THAT(refusal_of({3}, {INT64_MIN}), contains("is larger than any memory"));
}

}  // namespace
}  // namespace kiln::test::refusals_test
