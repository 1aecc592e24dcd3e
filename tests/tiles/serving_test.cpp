// Split keys, pages and FP8, and the rules of the compiler that they rest on.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "tests/support/catch.hpp"
#include "tests/tiles/attention.hpp"
#include "tests/tiles/scheduling.hpp"

namespace kiln::test::serving_test {
namespace {

using Kind = Backend::Kind;

Case fixed(std::string name, const Problem& problem) {
  return {std::move(name), [problem](Kind) { return problem; }};
}

Array list_of(const Sizes& values) {
  return {DType::i32, {std::ssize(values)}, {values.begin(), values.end()}};
}

/// Moves each sequence's keys into pages, from the last one backwards. All else in them is NaN.
void cut_into_pages(Call& call, const Sizes& lengths, std::int64_t size) {
  const bool is_packed = call.inputs.contains("k_offsets");
  const std::int64_t width = std::ranges::max(lengths) / size + 2;
  const std::int64_t count = std::ssize(lengths) * width;
  Array table = Array::filled(DType::i32, {std::ssize(lengths), width}, -(1 << 30));
  for (const char* name : {"k", "v"}) {
    const Array& flat = call.inputs.at(name);
    const auto [heads, length, dim] = std::array{flat.shape[1], flat.shape[2], flat.shape[3]};
    Array pool = Array::filled(flat.dtype, {count, heads, size, dim}, NAN).in(Layout::interleaved);
    for (std::int64_t b = 0, start = 0; b < std::ssize(lengths); start += lengths[b++]) {
      for (std::int64_t i = 0; i < lengths[b] * heads; ++i) {
        const auto [key, head] = std::array{i / heads, i % heads};
        const std::int64_t page = count - 1 - b * width - key / size;
        const std::int64_t row = head * length + key + (is_packed ? start : b * heads * length);
        table.values[b * width + key / size] = static_cast<double>(page);
        std::copy_n(&flat.values[row * dim], dim,
                    &pool.values[((page * heads + head) * size + key % size) * dim]);
      }
    }
    call.inputs[name] = std::move(pool);
  }
  call.inputs[is_packed ? "packed_pages" : "pages"] = std::move(table);
}

Call ragged_call(AttentionSizes n, const Sizes& lengths) {
  n.batch = std::ssize(lengths);
  n.k_len = std::ranges::max(lengths) + 5;
  Call call = attention_call(DType::bf16, n);
  call.inputs["k_lengths"] = list_of(lengths);
  call.scalars["causal"] = true;
  ask_for_lse(call);
  return call;
}

Call packed_call(AttentionSizes n, Sizes queries, Sizes keys) {
  for (Sizes* offsets : {&queries, &keys}) {
    offsets->insert(offsets->begin(), 0);
    std::partial_sum(offsets->begin(), offsets->end(), offsets->begin());
  }
  n.q_len = queries.back() + 2;
  n.k_len = keys.back();
  Call call = attention_call(DType::bf16, n);
  call.inputs["q_offsets"] = list_of(queries);
  call.inputs["k_offsets"] = list_of(keys);
  call.scalars["causal"] = true;
  return call;
}

Problem paged(const Call& call, const Sizes& lengths, std::int64_t size) {
  Problem problem = attention_problem(call);
  cut_into_pages(problem.call, lengths, size);
  return problem;
}

Call split(Call call, bool has_many) {
  call.scalars["decode"] = true;
  call.scalars["many_queries"] = has_many;
  return call;
}

TEST_CASE("split keys follow each sequence's own length", "[serving]") {
  const Sizes lengths{3, 1100, 0, 130};
  const AttentionSizes few{.heads = 6, .q_len = 2, .dim = 32, .kv_heads = 2};
  Call windowed = ragged_call(few, lengths);
  windowed.scalars["window_left"] = std::int64_t{600};
  Call many = split(attention_call(DType::f16, {1, 3, 50, 700, 32, 1}), true);
  many.scalars["causal"] = true;
  const Sizes keys{520, 1, 0, 90};
  const Call packed = packed_call({.heads = 3, .dim = 32, .kv_heads = 1}, {1, 1, 0, 30}, keys);
  CHECK(failures_in({
            fixed("pages of 16", paged(ragged_call(few, lengths), lengths, 16)),
            fixed("pages of 7 and a window", paged(windowed, lengths, 7)),
            fixed("one sequence", attention_problem(ragged_call({.dim = 32}, {2300}))),
            fixed("five heads", attention_problem(attention_call(DType::f16, {1, 5, 1, 2100, 16}))),
            fixed("many queries", attention_problem(many)),
            fixed("packed queries", paged(split(packed, false), keys, 48)),
        }) == 0);
}

TEST_CASE("a prompt attends to pages that TMA fetches", "[serving]") {
  const Sizes lengths{300, 140};
  const Call call = ragged_call({.q_len = 130, .dim = 128}, lengths);
  CHECK(failures_in({fixed("pages of 16", paged(call, lengths, 16)),
                     fixed("pages of 256", paged(call, lengths, 256))}) == 0);
}

/// Tensor cores keep 14 bits of a sum of FP8 products, as docs/numerics.md says. No part of a
/// score's sum is larger than the sum of its terms' sizes.
double error_of_short_sums(const Array& q, const Array& k) {
  const std::int64_t dim = q.shape.back();
  const auto size = [](double a, double b) { return std::abs(a * b); };
  double largest = 0;
  for (auto query = q.values.begin(); query != q.values.end(); query += dim) {
    for (auto key = k.values.begin(); key != k.values.end(); key += dim)
      largest =
          std::max(largest, std::inner_product(query, query + dim, key, 0.0, std::plus(), size));
  }
  return 0x1p-14 * largest / std::sqrt(dim);
}

/// The same problem with these tensors in FP8, each with a scale for each KV head.
Problem in_fp8(Call call, const std::vector<std::string>& names, DType dtype,
               bool has_short_sums = false) {
  const std::int64_t kv_heads = call.inputs.at("k").shape[1];
  Arrays stored;
  for (const std::string& name : names) {
    Array& wide = call.inputs.at(name);
    Array& narrow = stored[name] = {dtype, wide.shape};
    Array& scales = stored[name + "_scale"] = {DType::f32, {1, kv_heads}};
    for (std::int64_t head = 0; head < kv_heads; ++head)
      scales.values.push_back(std::ldexp(name == "v" ? 3 : 5, -7 - static_cast<int>(head)));
    const std::int64_t each = std::ssize(wide.values) / wide.shape[0] / kv_heads;
    for (std::int64_t i = 0; i < std::ssize(wide.values); ++i) {
      const double scale = scales.values[i / each % kv_heads];
      wide.values[i] = scale * narrow.values.emplace_back(rounded(wide.values[i] / scale, dtype));
    }
  }
  Problem problem = attention_problem(
      call, has_short_sums ? error_of_short_sums(call.inputs.at("q"), call.inputs.at("k")) : 0);
  problem.call.kernel = "fp8_attention";
  for (auto& [name, array] : stored) problem.call.inputs[name] = std::move(array);
  return problem;
}

/// Rounding each weight to three bits of mantissa errs by 2.7% in the mean.
Problem with_rounded_weights(const Call& call) {
  Problem problem = in_fp8(call, {"q", "k", "v"}, DType::f8e4m3);
  const Array exact = run(reference_runtime(), problem.call).at("o");
  REQUIRE(problem.judge(run(reference_runtime(), problem.call)) == "");
  problem.judge = [exact](const Arrays& got) {
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < exact.values.size(); ++i) {
      error += std::pow(got.at("o").values[i] - exact.values[i], 2);
      size += std::pow(exact.values[i], 2);
    }
    return std::sqrt(error / size) < 0.03 ? "" : fmt::format("errs by {}", std::sqrt(error / size));
  };
  return problem;
}

TEST_CASE("attention takes keys and values in FP8", "[serving]") {
  const Sizes lengths{330, 17};
  const Call decoding = ragged_call({.heads = 4, .q_len = 1, .dim = 128, .kv_heads = 2}, lengths);
  Problem from_pages = in_fp8(decoding, {"k", "v"}, DType::f8e4m3);
  cut_into_pages(from_pages.call, lengths, 16);
  const Call prompt = ragged_call({.q_len = 70, .dim = 48}, {200});
  const auto fp8_prompt = [&](Kind kind) {
    Problem problem = in_fp8(prompt, {"q", "k", "v"}, DType::f8e4m3, kind == Kind::gpu);
    cut_into_pages(problem.call, {200}, 32);
    return problem;
  };
  CHECK(failures_in({
            fixed("decoding from pages", from_pages),
            fixed("decoding in e5m2", in_fp8(ragged_call({.q_len = 3, .dim = 80}, {150}),
                                             {"q", "k", "v"}, DType::f8e5m2)),
            fixed("a prompt in bf16", in_fp8(prompt, {"k", "v"}, DType::f8e4m3)),
            {"a prompt in FP8, on pages", fp8_prompt},
            fixed("all in FP8", with_rounded_weights(attention_call(
                                    DType::bf16, {.q_len = 70, .k_len = 270, .dim = 128}))),
            fixed("packed, in FP8",
                  with_rounded_weights(packed_call({.dim = 48}, {20, 40}, {133, 45}))),
        }) == 0);
}

TEST_CASE("many queries share the widening of keys in FP8", "[serving]") {
  const Sizes lengths{330, 0, 17};
  const Call call = ragged_call({.heads = 6, .q_len = 14, .dim = 128, .kv_heads = 2}, lengths);
  Problem in_steps = in_fp8(split(call, true), {"k", "v"}, DType::f8e4m3);
  cut_into_pages(in_steps.call, lengths, 16);
  const Sizes keys{300, 1, 0, 90};
  const Call packed = packed_call({.heads = 2, .dim = 80, .kv_heads = 1}, {1, 1, 0, 70}, keys);
  Problem at_once = in_fp8(packed, {"k", "v"}, DType::f8e5m2);
  cut_into_pages(at_once.call, keys, 7);
  at_once.call.scalars["widens"] = true;
  CHECK(failures_in({fixed("step by step", in_steps), fixed("into a copy", at_once)}) == 0);
}

std::string rescaling(int columns) {
  return fmt::format(R"(
kernel rescaling(a: f8e4m3[m, 128], b: f8e4m3[n, 128], c: f8e4m3[{0}, n], y: out f32[m, {0}]) {{
  grid i in ceil_div(m, 128) schedule warps = 8 {{
    let rows, depth = i * 128 + row_index(128), column_index(128)
    var sum = f32(0)
    for j in 0..ceil_div(i32(n), 128) {{
      let s = dot(a[rows, depth], transpose(b[j * 128 + row_index(128), depth]))
      let right = transpose(c[row_index({0}), j * 128 + depth])
      sum = dot(f8e4m3(clamp(s, -2, 2)), right, sum * f32(1 + (i32(row_max(s)) & 1)))
    }}
    y[rows, column_index({0})] = sum
  }}
}})",
                     columns);
}

TEST_CASE("an FP8 dot that adds to a scaled sum stays pending if the registers allow",
          "[serving]") {
  const auto overlaps = [](int columns) {
    const std::string outline = Scheduled(rescaling(columns)).outline("mma_start mma_wait");
    return outline.find("mma_start mma_start") != std::string::npos;
  };
  CHECK(overlaps(128));
  CHECK(!overlaps(256));
  const Call call{rescaling(128),
                  {{"a", Array::integers(DType::f8e4m3, {70, 128}, -1, 1, 1)},
                   {"b", Array::integers(DType::f8e4m3, {400, 128}, -1, 1, 2)},
                   {"c", Array::integers(DType::f8e4m3, {128, 400}, -3, 3, 3)}},
                  {{"y", Array::filled(DType::f32, {70, 128}, NAN)}}};
  const Arrays expected = run(reference_runtime(), call);
  const Judge judge = [&](const Arrays& got) {
    return mismatch(got.at("y"), expected.at("y").values);
  };
  CHECK(failures_in({fixed("four steps", {call, judge})}) == 0);
}

constexpr auto gathering = R"(
kernel gathering(a: f16[m, 64], pool: f16[count, size, 64], table: i32[entries],
                 y: out f32[count, size, 64]) {
  require size % 16 == 0, "a page has {} rows", size
  require entries < 1 << 20, "there are {} entries", entries
  grid i in ceil_div(entries * size, 64) {
    let rows, columns = (i & 0xffff) * 64 + row_index(64), column_index(64)
    let page, row = table[rows / i32(size)], rows % i32(size)
    y[page, row, columns] = dot(pool[page, row, columns], a[row_index(64), columns])
  }
})";

TEST_CASE("rows that are gathered in runs along two axes move as boxes", "[serving]") {
  const std::string text = Scheduled(gathering).text();
  CHECK_THAT(text, Catch::Contains("pool: 2 slots of f16[64, 64] from TMA") &&
                       Catch::Contains("from registers to TMA"));
  const Call call{gathering,
                  {{"a", Array::integers(DType::f16, {64, 64}, -3, 3, 1)},
                   {"pool", Array::integers(DType::f16, {5, 48, 64}, -3, 3, 2)},
                   {"table", list_of({3, 0, 7, 1})}},
                  {{"y", Array::filled(DType::f32, {5, 48, 64}, 9)}}};
  const Arrays expected = run(reference_runtime(), call);
  const Judge judge = [&](const Arrays& got) {
    return mismatch(got.at("y"), expected.at("y").values);
  };
  CHECK(failures_in({fixed("pages of 48", {call, judge})}) == 0);
}

}  // namespace
}  // namespace kiln::test::serving_test
