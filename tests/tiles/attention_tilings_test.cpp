// Attention's tiles for short sequences, for f32, and for a bias that TMA fetches.
#include <fmt/format.h>

#include "tests/support/catch.hpp"
#include "tests/tiles/attention.hpp"

namespace kiln::test::attention_tilings_test {
namespace {

using Kind = Backend::Kind;

struct Setup {
  DType dtype = DType::bf16;
  AttentionSizes sizes;
  std::map<std::string, Value> scalars;
  /// "bias" or "mask", which has a table for each head.
  std::string table;
  /// On a GPU, where each block should run several programs.
  std::int64_t batch = 400;
};

std::string name_of(const Setup& setup) {
  const AttentionSizes& n = setup.sizes;
  std::string name = fmt::format("{} {}/{} d{}/{} {}", name_of(setup.dtype), n.q_len, n.k_len,
                                 n.dim, n.v_dim, setup.table);
  for (const auto& [option, value] : setup.scalars) name += " " + option;
  return name;
}

Call call_of(const Setup& setup, Kind kind) {
  AttentionSizes n = setup.sizes;
  if (kind == Kind::gpu) n.batch = setup.batch;
  Call call = attention_call(setup.dtype, n);
  call.scalars = setup.scalars;
  const Sizes pairs{1, n.heads, n.q_len, n.k_len};
  if (setup.table == "bias") call.inputs["bias"] = Array::normal(setup.dtype, pairs, 6);
  if (setup.table == "mask") {
    Array& mask = call.inputs["mask"] = Array::integers(DType::boolean, pairs, 0, 1, 7);
    // The first 64 queries see nothing, so that a whole tile is skipped.
    std::fill_n(mask.values.begin(), 64 * n.k_len, 0);
  }
  ask_for_lse(call);
  return call;
}

Case forward(const Setup& setup, int tiling) {
  return {fmt::format("{} tiling={}", name_of(setup), tiling), [=](Kind kind) {
            Call call = call_of(setup, kind);
            call.scalars["tiling"] = tiling;
            return attention_problem(std::move(call));
          }};
}

Case backward(const Setup& setup, int key_tile, bool is_deterministic = false) {
  return {fmt::format("{} key_tile={}", name_of(setup), key_tile), [=](Kind kind) {
            Problem problem = gradient_problem(call_of(setup, kind), is_deterministic, kind);
            problem.call.scalars["key_tile"] = key_tile;
            return problem;
          }};
}

const std::map<std::string, Value> causal{{"causal", true}};

TEST_CASE("each tiling of short sequences is accurate", "[tilings]") {
  CHECK(failures_in({forward({.sizes = {1, 2, 130, 70, 64}, .batch = 160}, 1),
                     forward({.sizes = {2, 2, 49, 49, 32}}, 2),
                     forward({DType::f16, {1, 2, 70, 70, 64, 1}, causal}, 2),
                     forward({.sizes = {1, 2, 49, 49, 32}, .table = "bias"}, 2),
                     forward({.sizes = {1, 2, 20, 70, 128}}, 2),
                     forward({.sizes = {1, 2, 130, 77, 40}, .batch = 160}, 3),
                     forward({DType::bf16, {1, 1, 90, 90, 80}, causal}, 3)}) == 0);
}

TEST_CASE("dq is right where one tile holds all keys", "[tilings][backward][slow]") {
  CHECK(failures_in({backward({.sizes = {2, 2, 49, 49, 32}}, 64, true),
                     backward({DType::f16, {1, 2, 140, 50, 64, 1}, causal, "", 300}, 64),
                     backward({.sizes = {1, 2, 70, 40, 32}, .table = "mask"}, 64),
                     backward({.sizes = {1, 2, 130, 77, 40}, .batch = 100}, 128),
                     backward({.sizes = {1, 1, 1100, 70, 64}, .batch = 3}, 128, true),
                     backward({DType::bf16, {1, 2, 70, 100, 128}, causal, "", 100}, 128)}) == 0);
}

TEST_CASE("f32 attention is accurate in both passes at each width of its tiles",
          "[tilings][slow]") {
  std::vector<Case> cases;
  for (const int dim : {24, 64, 80}) {
    const Setup setup{DType::f32, {1, 2, 135, 70, dim, 1}, {{"causal", dim == 64}}, "", 150};
    cases.insert(cases.end(), {forward(setup, 0), backward(setup, 0)});
  }
  cases.push_back(forward({DType::f32, {1, 4, 2, 100, 128, 1}, {}, "", 3}, 0));
  CHECK(failures_in(cases) == 0);
}

TEST_CASE("an infinite f32 value makes its own column infinite, and no other", "[tilings]") {
  Call call = attention_call(DType::f32, {1, 1, 20, 20, 16});
  call.inputs["v"].values[3] = -HUGE_VAL;
  const Judge judge = [](const Arrays& got) {
    const std::vector<double>& o = got.at("o").values;
    for (std::size_t i = 0; i < o.size(); ++i) {
      if (i % 16 == 3 ? o[i] != -HUGE_VAL : !std::isfinite(o[i]))
        return fmt::format("element {} is {}", i, o[i]);
    }
    return std::string();
  };
  CHECK(failures_in({{"-inf", [&](Kind) { return Problem{call, judge}; }}}) == 0);
}

TEST_CASE("a large bias that the batch shares is accurate", "[tilings][slow]") {
  const Setup wide{DType::bf16, {2, 2, 256, 264, 128}, {}, "bias", 40};
  const Setup narrow{DType::f16, {1, 1, 260, 256, 64}, causal, "bias", 3};
  CHECK(failures_in({forward(wide, 0), forward(narrow, 0), backward(narrow, 0)}) == 0);
}

TEST_CASE("heads of 192 are accurate with values as wide or narrower", "[tilings]") {
  CHECK(failures_in({forward({DType::bf16, {1, 1, 130, 270, 192, 1, 128}, causal, "", 70}, 0),
                     forward({DType::bf16, {1, 1, 130, 230, 192}, causal, "", 70}, 0)}) == 0);
}

TEST_CASE("a tiling that does not exist, or a tile too small for the keys, is refused") {
  const Call call = attention_call(DType::bf16, {1, 1, 4, 65, 16});
  Call tiled = call;
  tiled.scalars["tiling"] = 4;
  CHECK_THROWS_WITH(run(reference_runtime(), tiled), contains("'tiling' must be from 0 to 3"));
  Call small = gradient_problem(call, false, Kind::cpu).call;
  small.scalars["key_tile"] = 64;
  CHECK_THROWS_WITH(run(reference_runtime(), small), contains("hold all 65 keys, but got 64"));
}

}  // namespace
}  // namespace kiln::test::attention_tilings_test
