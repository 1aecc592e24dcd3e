#include <fmt/format.h>

#include "tests/support/catch.hpp"
#include "tests/support/mock_cuda/mock_cuda.hpp"
#include "tests/tiles/attention.hpp"

namespace kiln::test::refusals_test {
namespace {

Array ints(const Sizes& shape) { return Array::filled(DType::i32, shape, 0); }

void check_refusal(const Call& call, const std::string& message) {
  for (const Lowering& lowering : Lowering::all()) {
    // The host checks a call, and in the same way for every back end.
    if (lowering.name != "CPU" && lowering.name != "interpreter") continue;
    INFO(lowering.name);
    const PlacedCall placed(call, lowering.device());
    const Kernel kernel = kernel_of(lowering.runtime, call);
    CHECK_THAT(message_of<ArgumentError>([&] { kernel(placed.arguments()); }), contains(message));
    CHECK(mismatch(placed.outputs().begin()->second, call.outputs.begin()->second.values) == "");
  }
}

void check_attention(const AttentionSizes& sizes, const Arrays& tensors,
                     const std::map<std::string, Value>& scalars, const std::string& message) {
  Call call = attention_call(DType::f32, sizes);
  for (const auto& [name, array] : tensors) call.inputs[name] = array;
  call.scalars = scalars;
  check_refusal(call, message);
}

TEST_CASE("attention refuses sizes that do not fit together") {
  check_attention({.dim = 513}, {}, {},
                  "the head dims of 'k' and 'v' must lie from 1 to 512, but are 513 and 513");
  check_attention({.dim = 0, .v_dim = 16}, {}, {}, "must lie from 1 to 512, but are 0 and 16");
  check_attention({.heads = 3, .kv_heads = 2}, {}, {},
                  "'q' has 3 heads, no multiple of the 2 of 'k'");
  const Array two = Array::filled(DType::f32, {2, 1, 1, 16}, 0);
  check_attention({}, {{"k", two}, {"v", two}}, {}, "'k' has a batch of 2, but 'q' one of 1");
  check_attention({}, {{"slopes", Array::filled(DType::f32, {3, 1}, 0)}}, {},
                  "argument 'slopes' must have 1 row or 1, but has 3");
  check_attention({.k_len = 1 << 12}, {{"pages", ints({1, 1 << 17})}}, {},
                  "there must be fewer than 2^29 queries over all heads, and keys");
}

TEST_CASE("attention refuses a scale, a softcap or a window that makes no sense") {
  for (const double scale : {0.0, -1.0, HUGE_VAL, std::nan("")}) {
    check_attention({}, {}, {{"scale", scale}}, "argument 'scale' must be positive, but got");
  }
  check_attention({}, {}, {{"softcap", 0.0}}, "argument 'softcap' must be positive");
  for (const char* side : {"window_left", "window_right"}) {
    check_attention({}, {}, {{side, -1}}, "a window cannot be negative; omit an open side");
  }
}

TEST_CASE("attention names the options that cannot be combined") {
  const Arrays packed{{"q_offsets", ints({2})}, {"k_offsets", ints({2})}};
  const Arrays paged{{"pages", ints({1, 1})}};
  const auto both = [](Arrays a, const Arrays& b) {
    a.insert(b.begin(), b.end());
    return a;
  };
  for (const auto& alone : packed) {
    check_attention({}, {alone}, {}, "'q_offsets' and 'k_offsets' go together");
  }
  check_attention({.batch = 2}, packed, {}, "with 'q_offsets', the batch must be 1, but is 2");
  for (const Arrays& other : {paged, Arrays{{"k_lengths", ints({1})}}}) {
    check_attention({}, both(packed, other), {},
                    "'q_offsets' cannot be combined with 'k_lengths' or 'pages'");
  }
  for (const auto& [name, dtype] : {std::pair{"bias", DType::f32}, {"mask", DType::boolean}}) {
    for (const Arrays& batching : {packed, paged}) {
      check_attention({}, both(batching, {{name, Array::filled(dtype, {1, 1, 1, 1}, 0)}}), {},
                      fmt::format("'bias', 'mask' and a block layout cannot be combined with '{}'",
                                  batching.rbegin()->first));
    }
  }
}

TEST_CASE("attention refuses dropout and block layouts that are half given, or do not fit") {
  const Arrays seed{{"seed", Array::filled(DType::i64, {1}, 7)}};
  check_attention({}, seed, {}, "'dropout' and 'seed' go together");
  check_attention({}, {}, {{"dropout", 0.5}}, "'dropout' and 'seed' go together");
  for (const double wrong : {-0.1, 1.0, double{NAN}}) {
    check_attention({}, seed, {{"dropout", wrong}}, "'dropout' must be at least 0 and less than 1");
  }
  Arrays layout{{"block_groups", ints({2, 3, 1, 12})}};
  check_attention({}, layout, {}, "'block_groups' and 'block_units' go together");
  layout["block_units"] = ints({8});
  check_attention({}, layout, {}, "a block layout must have 1 head or the 1 of 'k', but has 3");
}

TEST_CASE("a required tensor of attention cannot be left out") {
  Call call = attention_call(DType::f32, {});
  call.inputs.erase("v");
  call.scalars["v"] = std::nullopt;
  check_refusal(call, "argument 'v'");
}

TEST_CASE("matmul refuses an activation that it does not have") {
  const Array x = Array::filled(DType::f32, {1, 1}, 0);
  check_refusal({"matmul", {{"a", x}, {"b", x}}, {{"c", x}}, {{"activation", 4}}},
                "argument 'activation' must be 0, 1, 2 or 3, but got 4");
}

TEST_CASE("attention is refused on sm_75 when it is prepared", "[mock]") {
  const MockCuda mock({{"MOCK_CUDA_SM", 75}});
  const Kernel attention = Runtime({.libcuda = mock.path()}).kernel("attention");
  const auto tensor = [](std::uintptr_t number) {
    return Tensor(std::bit_cast<void*>(number << 40), DType::f16, {1, 1, 64, 64}, Device::cuda());
  };
  const auto prepare = [&] { attention.prepare({tensor(1), tensor(2), tensor(3), tensor(4)}); };
  CHECK_THAT(message_of<Error>(prepare), contains("sm_80"));
}

/// `line` is the third of the kernel, and stands in a grid unless `around` says otherwise.
void check_diagnostic(const std::string& line, const std::string& message,
                      const std::string& around = "grid p in 1") {
  const Call call{
      fmt::format("kernel f(x: f32[n, m], y: inout f32[n, m]) {{\n{} {{\n{}\n}} }}", around, line),
      {{"x", Array::filled(DType::f32, {4, 4}, 0)}},
      {{"y", Array::filled(DType::f32, {4, 4}, 0)}}};
  for (const Lowering& lowering : Lowering::all()) {
    INFO(lowering.name);
    const std::string error =
        message_of<CompileError>([&] { run(lowering.runtime, call, lowering.device()); });
    CHECK_THAT(error, contains("error: " + message));
    CHECK_THAT(error, contains("3 | " + line));
  }
}

TEST_CASE("shapes that do not fit are reported at their line") {
  check_diagnostic(
      "let wide = x[0, column_index(8)]; y[0, 0] = row_sum(wide + x[0, column_index(4)])",
      "a tile is 1 x 4, where 1 x 8 is needed");
  check_diagnostic("let tall = x[row_index(4), 0]; y[0, column_index(4)] = tall",
                   "'tall' is 4 x 1, where 1 x 4 is needed");
  check_diagnostic("let a = x[row_index(2), column_index(4)]; y[0, 0] = dot(a, a)",
                   "'dot' cannot multiply 2 x 4 by 2 x 4");
  check_diagnostic("if x[row_index(4), 0] > 0 { y[0, 0] = 1 }",
                   "'if' needs a scalar, but got a tile of 4 x 1");
  for (const std::string arm : {"v = x[0, 0]", "for j in 0..2 { v += 1 }", "v = row_sum(v)"}) {
    check_diagnostic("var v = x[row_index(4), 0]; if v > 0 { " + arm + " }; y[row_index(4), 0] = v",
                     "'if' needs a scalar, but got a tile of 4 x 1");
  }
  check_diagnostic("var v = x[row_index(4), 0]; if row_index(2) > 0 { v = -v }",
                   "a tile is 2 x 1, where 4 x 1 is needed");
  check_diagnostic("for j in 0..column_index(4) { y[0, 0] = 1 }",
                   "'for' needs a scalar, but got a tile of 1 x 4");
}

TEST_CASE("a tile's size must be a constant in range") {
  check_diagnostic("y[row_index(n), 0] = 1",
                   "a tile's size must be known when the kernel is compiled");
  check_diagnostic("y[row_index(0), 0] = 1", "a tile's size must lie from 1 to 262144, but is 0");
  check_diagnostic("y[row_index(1024), column_index(512)] = 1",
                   "a tile of 1024 x 512 has more than 262144 elements");
}

TEST_CASE("a schedule's mistakes are reported at their line") {
  const auto check = [](const std::string& settings, const std::string& message) {
    check_diagnostic("grid p in 1 schedule " + settings + " { y[0, 0] = 1 }", message, "if true");
  };
  check("lanes = 2", "a schedule has no setting 'lanes'");
  check("warps = 2, warps = 4", "'warps' is set twice");
  check("stages = 17", "'stages' must lie from 0 to 16, but is 17");
  check("warps = n", "'warps' must be known when the kernel is compiled");
}

TEST_CASE("operations on tiles need a grid") {
  check_diagnostic("y[i, 0] = fast_exp2(x[i, 0])", "'fast_exp2' needs a 'grid'", "each i in n");
  check_diagnostic("y[i, column_index(4)] = 1", "'column_index' needs a 'grid'", "each i in n");
  check_diagnostic("y[i, 0] = x[i, 0 where i > 0]", "'where' needs a 'grid'", "each i in n");
}

TEST_CASE("a grid whose programs would race is refused") {
  check_diagnostic("y[p, 0] = y[p + 1, 0]",
                   "'y' is written here, and another program may read the same element",
                   "grid p in 2");
  check_diagnostic("atomic_add(y[0, 0], 1); y[1, 1] = 1",
                   "'y' is added to atomically and also used otherwise in one stage");
}

}  // namespace
}  // namespace kiln::test::refusals_test
