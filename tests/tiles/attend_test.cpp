// `attend` with score and mask functions, against plain attention with the same values in tensors.
#include <fmt/format.h>

#include <map>

#include "tests/language/random_masks.hpp"
#include "tests/support/catch.hpp"
#include "tests/tiles/attention.hpp"

namespace kiln::test::attend_test {
namespace {

using Kind = Backend::Kind;

/// Text in terms of batch, head, query and key, which may read `ids` and `wide`.
struct Functions {
  std::string mask = "true";
  /// What is added to the score, if anything.
  std::string bias;
};

constexpr const char* captured = "ids: i32[n], wide: i64[n]";

/// Documents of some 40 tokens, with a few tokens astray.
Arrays captures(std::int64_t length, unsigned seed) {
  Array ids = Array::integers(DType::i32, {length}, 0, 150, seed);
  for (std::size_t i = 0; i < ids.values.size(); ++i)
    ids.values[i] = ids.values[i] == 0 ? -3 : std::floor(static_cast<double>(i) / 43);
  Array wide = ids;
  wide.dtype = DType::i64;
  return {{"ids", ids}, {"wide", wide}};
}

/// The function's value at every position, from the reference interpreter.
Array tabulate(const std::string& function, DType dtype, const AttentionSizes& n,
               const Arrays& tensors) {
  const Call call{fmt::format(R"(kernel table<T: f32 | bool>({}, y: out T[b, h, rows, columns]) {{
                       grid batch in b, head in h {{
                         let query, key = row_index({}), column_index({})
                         y[batch, head, query, key] = T({})
                       }}
                     }})",
                              captured, n.q_len, n.k_len, function),
                  tensors,
                  {{"y", Array::filled(dtype, {n.batch, n.heads, n.q_len, n.k_len}, 0)}}};
  return run(reference_runtime(), call).at("y");
}

std::string text_of(const Functions& functions, bool is_backward) {
  const std::string names = "let batch, head, query, key = at.batch, at.head, at.query, at.key";
  std::string options = fmt::format("mask = fn(at) {{ {} return {} }}", names, functions.mask);
  if (!functions.bias.empty())
    options += fmt::format(", score = fn(s, at) {{ {} return s + {} }}", names, functions.bias);
  return fmt::format(
      R"(import attention
         kernel user<T: f16 | bf16 | f32>({}, sinks: f32[h]?, q: T[b, h, m, const d], k: T[b, g, l, d],
                                          v: T[b, g, l, d], {}) {{ {}, sinks = sinks, {}) }})",
      captured,
      is_backward ? "o: T[b, h, m, d], lse: f32[b, h, m], d_o: T[b, h, m, d], d_lse: f32[b, h, m], "
                    "dq: out T[b, h, m, d], dk: out T[b, g, l, d], dv: out T[b, g, l, d], "
                    "d_sinks: out f32[h]?, const deterministic: bool"
                  : "o: out T[b, h, m, d], lse: out f32[b, h, m]",
      is_backward ? "attend_backward(q, k, v, o, lse, d_o, dq, dk, dv, d_lse, d_sinks = d_sinks, "
                    "deterministic = deterministic"
                  : "attend(q, k, v, o, lse",
      options);
}

struct Variant {
  Functions functions;
  DType dtype = DType::f16;
  AttentionSizes n{.batch = 1, .heads = 2, .q_len = 200, .k_len = 270, .kv_heads = 1};
  bool has_sinks = false;
  unsigned seed = 0;
};

Problem problem_of(const Variant& variant, bool is_backward, Kind kind) {
  const Arrays tensors = captures(std::max(variant.n.q_len, variant.n.k_len), variant.seed);
  Call call = attention_call(variant.dtype, variant.n, variant.seed);
  ask_for_lse(call);
  call.inputs["mask"] = tabulate(variant.functions.mask, DType::boolean, variant.n, tensors);
  if (!variant.functions.bias.empty())
    call.inputs["bias"] = tabulate(variant.functions.bias, DType::f32, variant.n, tensors);
  if (variant.has_sinks) call.inputs["sinks"] = Array::normal(DType::f32, {variant.n.heads}, 9);
  Problem problem = is_backward ? gradient_problem(call, variant.seed % 2 == 1, kind, "d_bias")
                                : attention_problem(call);
  problem.call.kernel = text_of(variant.functions, is_backward);
  problem.call.inputs.erase("mask");
  problem.call.inputs.erase("bias");
  problem.call.inputs.insert(tensors.begin(), tensors.end());
  return problem;
}

void add_cases(const Variant& variant, std::vector<Case>& cases, bool has_backward = true) {
  for (const bool is_backward : {false, true}) {
    if (is_backward && !has_backward) continue;
    cases.push_back({fmt::format("{} {} {}", is_backward ? "backward" : "forward",
                                 variant.functions.mask, variant.functions.bias),
                     [=](Kind kind) { return problem_of(variant, is_backward, kind); }});
  }
}

TEST_CASE("score and mask functions give what their tables do", "[attend][slow]") {
  std::vector<Case> cases;
  add_cases({.functions = {"key <= query and ids[query] == ids[key]"}, .has_sinks = true}, cases);
  add_cases({.functions = {"ids[abs(query - key)] < 2"}, .dtype = DType::bf16}, cases);
  // The score is NaN or infinite where it is hidden, and past the ends.
  add_cases({.functions = {"key < query + 30 * head - 70 * batch",
                           "log(f32(query + 30 * head - key)) - sqrt(f32(199 - query))"},
             .dtype = DType::bf16,
             .n = {.batch = 2, .heads = 2, .q_len = 200, .k_len = 140, .kv_heads = 1},
             .seed = 1},
            cases);
  CHECK(failures_in(cases) == 0);
  cases.clear();
  add_cases({.functions = {"true", "select(query % 3 == 0 or key % 5 == 0, -inf, f32(head))"},
             .dtype = DType::f32,
             .n = {.heads = 2, .q_len = 70, .k_len = 90}},
            cases);
  CHECK(failures_in(cases, 2) == 0);
}

TEST_CASE("a random mask hides no more and no less than its table", "[attend][slow]") {
  std::vector<Case> cases;
  for (unsigned seed = 0; seed < 8; ++seed) {
    RandomMask random(seed);
    const std::string band = seed % 2 == 0 ? "abs(query - key) < 90 and " : "key >= 192 or ";
    add_cases({.functions = {band + random.condition(2)},
               .n = {.q_len = 200, .k_len = 270},
               .seed = seed},
              cases, seed < 1);
  }
  CHECK(failures_in(cases, 7) == 0);
}

TEST_CASE("a mask may cut more tiles than have room for their bits", "[attend][slow]") {
  std::vector<Case> cases;
  for (const auto& [q_len, k_len] : {std::pair(20, 1300), {1300, 20}}) {
    add_cases({.functions = {"ids[(query + key + head) / 2] % 3 != 0"},
               .n = {.heads = 2, .q_len = q_len, .k_len = k_len}},
              cases);
  }
  CHECK(failures_in(cases) == 0);
}

// On sm_90a these have steps of 80 keys, a transposed sum for dq, and dk in two parts.
TEST_CASE("the widest tiles follow their lists too", "[attend][slow]") {
  std::vector<Case> cases;
  for (const std::int64_t dim : {128, 256}) {
    add_cases({.functions = {"key / 130 != (query + 60) / 130 or key == query"},
               .n = {.q_len = 140, .k_len = 170, .dim = dim}},
              cases);
  }
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("a derived kernel gives what a score reads the gradient that a bias has", "[attend]") {
  const auto make = [](Kind kind) {
    Call call = attention_call(DType::f16, {.heads = 2, .q_len = 70, .k_len = 150, .kv_heads = 1});
    call.inputs["bias"] = Array::normal(DType::f32, {1, 2, 1, 150}, 6);
    call.scalars = {{"causal", true}};
    Problem problem = gradient_problem(call, true, kind);
    problem.call.kernel = R"(import attention
        kernel user(q: f16[1, h, m, const d], k: f16[1, 1, n, d], v: f16[1, 1, n, d],
                    bias: f32[1, h, 1, n], o: out f16[1, h, m, d]) {
          attend(q, k, v, o, score = fn(s, at) => s + bias[0, at.head, 0, at.key],
                 mask = fn(at) => at.key <= at.query + i32(n - m))
        }
        kernel g = derivative(user))";
    problem.call.scalars.erase("causal");
    problem.call.inputs.erase("lse");
    const auto rename = [](Arrays& arrays, const std::string& from, const std::string& to) {
      arrays[to] = std::move(arrays.extract(from).mapped());
    };
    static const std::map<std::string, std::string> names{
        {"dq", "grad_q"}, {"dk", "grad_k"}, {"dv", "grad_v"}, {"d_bias", "grad_bias"}};
    rename(problem.call.inputs, "d_o", "grad_o");
    for (const auto& [own, derived] : names) rename(problem.call.outputs, own, derived);
    problem.judge = [rename, judge = problem.judge](Arrays got) {
      for (const auto& [own, derived] : names) rename(got, derived, own);
      return judge(got);
    };
    return problem;
  };
  CHECK(failures_in({{"a bias for each key", make}}) == 0);
}

TEST_CASE("a dead tile is never read, whether a function or a tensor says so", "[attend]") {
  std::vector<Case> cases;
  for (const bool is_tensor : {false, true}) {
    const auto make = [=](Kind kind) {
      const Variant variant{.functions = {"key < 100 or key >= 768"},
                            .n = {.q_len = 20, .k_len = 800}};
      Problem problem = problem_of(variant, false, kind);
      if (is_tensor) {
        const Array mask =
            tabulate(variant.functions.mask, DType::boolean, variant.n, captures(1, 0));
        problem.call = attention_call(variant.dtype, variant.n);
        problem.call.inputs["mask"] = mask;
      }
      // A weight of 0 would spread these.
      std::fill_n(&problem.call.inputs.at("v").values[256 * 16], 384 * 16, NAN);
      return problem;
    };
    cases.push_back({is_tensor ? "tensor" : "function", make});
  }
  CHECK(failures_in(cases, 2) == 0);
}

TEST_CASE("under a mask, a window ends where a part-full cache does", "[attend]") {
  const auto make = [](Kind) {
    Call call = attention_call(DType::f16, {.batch = 2, .q_len = 20, .k_len = 600});
    call.inputs["k_lengths"] = {DType::i32, {2}, {90, 600}};
    call.inputs["mask"] = Array::integers(DType::boolean, {1, 1, 20, 600}, 0, 1, 3);
    call.scalars = {{"causal", true}, {"window_left", 32}};
    return attention_problem(call);
  };
  CHECK(failures_in({{"two lengths", make}}) == 0);
}

TEST_CASE("heads and rows of the batch share the lists of a mask that they share", "[attend]") {
  const Backend backend(Kind::cpu);
  const Kernel attention = backend.runtime().kernel("attention");
  const Tensor q(nullptr, DType::f32, {2, 8, 4096, 16});
  const auto lists_for = [&](const Tensor& mask) {
    return attention.workspace_size({q, q, q, q, {"mask", mask}}) / (5 * 64 * 64);
  };
  const auto mask = [](std::int64_t batch, std::int64_t heads) {
    return Tensor(nullptr, DType::boolean, {batch, heads, 4096, 4096});
  };
  CHECK(lists_for(mask(1, 1)) == 1);
  CHECK(lists_for(mask(2, 1)) == 2);
  CHECK(lists_for(mask(2, 8)) == 16);
  CHECK(lists_for(mask(2, 8).with_strides({0, 1 << 24, 4096, 1})) == 8);
}

TEST_CASE("sinks join the softmax of the library's kernels", "[attend]") {
  const auto call_with = [](std::int64_t q_len, bool is_packed) {
    Call call =
        attention_call(DType::f16, {.heads = 2, .q_len = q_len, .k_len = 600, .kv_heads = 1});
    ask_for_lse(call);
    call.inputs["sinks"] = {DType::f32, {2}, {6, is_packed ? -HUGE_VAL : 1}};
    if (is_packed) {
      call.inputs["q_offsets"] = {DType::i32, {4}, {0, 70, 75, 90}};
      call.inputs["k_offsets"] = {DType::i32, {4}, {0, 50, 50, 90}};
    }
    return call;
  };
  CHECK(
      failures_in({{"decoding", [&](Kind) { return attention_problem(call_with(2, false)); }},
                   {"packed", [&](Kind) { return attention_problem(call_with(90, true)); }},
                   {"packed gradients",
                    [&](Kind kind) { return gradient_problem(call_with(90, true), true, kind); }}},
                  2) == 0);
}

}  // namespace
}  // namespace kiln::test::attend_test
