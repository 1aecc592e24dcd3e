// A matrix product and a causal attention, and the other ways in which people write them.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kiln::test::spellings {

struct Spelling {
  std::string name;
  /// Each replaces the first occurrence of a text.
  std::vector<std::pair<std::string, std::string>> edits;
};

/// Nothing, if the text lacks what an edit replaces.
inline std::optional<std::string> respelled(std::string text, const Spelling& spelling) {
  for (const auto& [old, fresh] : spelling.edits) {
    const std::size_t at = text.find(old);
    if (at == std::string::npos) return std::nullopt;
    text.replace(at, old.size(), fresh);
  }
  return text;
}

inline const std::string product = R"(
kernel product(a: bf16[m, k], b: bf16[k, n], bt: bf16[n, k], ids: i32[m], c: inout f32[m, n]) {
  grid i in ceil_div(m, 128), j in ceil_div(n, 256) {
    let rows, columns = i * 128 + row_index(128), j * 256 + column_index(256)
    let steps = ceil_div(i32(k), 64)
    var sum = f32(0)
    for step in 0..steps {
      let from = step * 64
      let d = from + column_index(64)
      let e = from + row_index(64)
      let left = a[rows, d]
      let right = b[e, columns]
      sum = dot(left, right, sum)
    }
    c[rows, columns] = sum
  }
})";

inline const std::string from = "let from = step * 64";
inline const std::string loop_end = "    }\n    c[";
inline const std::string dot = "sum = dot(left, right, sum)";

/// These get the schedule of `product` itself.
inline const std::vector<Spelling> products{
    {"a shift", {{from, "let from = step << 6"}}},
    {"factors exchanged", {{"i * 128 + row_index(128)", "row_index(128) + 128 * i"}}},
    {"bits joined", {{"j * 256 + column_index(256)", "j << 8 | column_index(256)"}}},
    {"a running offset",
     {{"var sum", "var from = i32(0)\nvar sum"},
      {from, ""},
      {loop_end, "from += 64\n" + loop_end}}},
    {"an offset that runs in an inner loop",
     {{"var sum", "var from = i32(0)\nvar sum"},
      {from, ""},
      {loop_end, "for half in 0..2 { from += 32 }\n" + loop_end}}},
    {"running tiles of indices",
     {{"var sum", "var d, e = column_index(64), row_index(64)\nvar sum"},
      {"let d = from + column_index(64)", ""},
      {"let e = from + row_index(64)", ""},
      {loop_end, "d, e = d + 64, 64 + e\n" + loop_end},
      {from, "let from = 64 * step"}}},
    {"a loop over elements",
     {{"for step in 0..steps {", "for from in 0..i32(k) { if from % 64 == 0 {"},
      {from, ""},
      {loop_end, "}}\n    c["}}},
    {"counting down", {{from, "let from = (steps - 1 - step) * 64"}}},
    {"counting from 1", {{"0..steps", "1..steps + 1"}, {from, "let from = 64 * step - 64"}}},
    {"a rotated order", {{from, "let from = (step + i) % steps * 64"}}},
    {"i64 indices",
     {{"0..steps", "0..ceil_div(k, 64)"},
      {from, "let from = 64 * step"},
      {"from + column_index(64)", "from + i64(column_index(64))"},
      {"from + row_index(64)", "from + i64(row_index(64))"}}},
    {"i64 rows and columns",
     {{"i * 128 + row_index(128)", "i64(i) * 128 + i64(row_index(128))"},
      {"j * 256 + column_index(256)", "i64(j * 256 + column_index(256))"}}},
    {"u32 indices",
     {{"from + column_index(64)", "u32(from) + u32(column_index(64))"},
      {"from + row_index(64)", "u32(from + row_index(64))"}}},
    {"a transposed index", {{"let e = from + row_index(64)", "let e = transpose(d)"}}},
    {"broadcast indices", {{"a[rows, d]", "a[broadcast(rows, 128, 64), broadcast(d, 128, 64)]"}}},
    {"a mask on the depth", {{"a[rows, d]", "a[rows, d where i64(d) < k]"}}},
    {"masks on all sides",
     {{"b[e, columns]", "b[e, columns where i64(e) <= k - 1 and n > i64(columns)]"},
      {"c[rows, columns]", "c[rows, columns where not (i64(rows) >= m or i64(columns) >= n)]"}}},
    {"a mask on what remains",
     {{"a[rows, d]", "a[rows, d where column_index(64) < i32(k) - i32(from)]"}}},
    {"zeros selected", {{"b[e, columns]", "select(i64(e) < k, b[e, columns], 0)"}}},
    {"rows wrapped", {{"a[rows, d]", "a[i64(rows) % m, d]"}}},
    {"columns wrapped", {{"b[e, columns]", "b[e, i32(columns) % i32(n)]"}}},
    {"rows clamped", {{"a[rows, d]", "a[min(i64(rows), m - 1), d]"}}},
    {"columns clamped", {{"b[e, columns]", "b[e, clamp(i64(columns), 0, n - 1)]"}}},
    {"rows past the end replaced", {{"a[rows, d]", "a[select(i64(rows) < m, rows, 0), d]"}}},
    {"a cast there and back", {{"dot(left, right", "dot(left, bf16(f32(right))"}}},
    {"+=", {{dot, "sum += dot(left, right)"}}},
    {"the product first", {{dot, "sum = dot(left, right) + sum"}}},
    {"a named product", {{dot, "let part = dot(left, right); sum = sum + part"}}},
    {"a transposed product", {{dot, "sum += transpose(dot(transpose(right), transpose(left)))"}}},
    {"a tile of zeros", {{"sum = f32(0)", "sum = broadcast(f32(0), 128, 256)"}}},
    {"a function",
     {{"kernel",
       "fn tile(x: tensor, r: i64, c: i64) -> bf16 { return x[r, c] }\n"
       "kernel"},
      {"a[rows, d]", "tile(a, i64(rows), i64(d))"}}},
    {"one axis of programs",
     {{"i in ceil_div(m, 128), j in ceil_div(n, 256) {",
       "p in ceil_div(m, 128) * ceil_div(n, 256) {\n"
       "let i, j = p / ceil_div(i32(n), 256), p % ceil_div(i32(n), 256)"}}},
};

/// These compute something else, or from other memory, and keep TMA and wgmma.
inline const std::vector<Spelling> other_products{
    {"a transposed load", {{"b[e, columns]", "bt[columns, transpose(d)]"}}},
    {"a transposed and wrapped load", {{"b[e, columns]", "bt[columns % i32(n), e]"}}},
    {"a transposed tile", {{"b[e, columns]", "transpose(bt[transpose(columns), d])"}}},
    {"an update in place",
     {{"c[rows, columns] = sum", "c[rows, columns] = sum + c[rows, columns]"}}},
    {"a start from the output", {{"sum = f32(0)", "sum = c[rows, columns]"}}},
    {"an offset that wraps round",
     {{"var sum", "var from = j % steps * 64\nvar sum"},
      {from, ""},
      {loop_end, "from = select(from + 64 < i32(k), from + 64, 0)\n" + loop_end}}},
    {"64 rows for 8 warps",
     {{"ceil_div(m, 128)", "ceil_div(m, 64)"},
      {"256) {", "256) schedule warps = 8 {"},
      {"i * 128 + row_index(128)", "i * 64 + row_index(64)"}}},
    {"8 rows",
     {{"ceil_div(m, 128)", "ceil_div(m, 8)"},
      {"i * 128 + row_index(128)", "i * 8 + row_index(8)"}}},
    {"8 columns",
     {{"ceil_div(n, 256)", "ceil_div(n, 8)"},
      {"j * 256 + column_index(256)", "j * 8 + column_index(8)"}}},
    {"a sum of two products", {{dot, "sum += dot(left, right) + dot(a[rows + 1, d], right)"}}},
    {"tiles of indices that skip ahead",
     {{"var sum", "var d, e = column_index(64), row_index(64)\nvar sum"},
      {"let d = from + column_index(64)", ""},
      {"let e = from + row_index(64)", ""},
      {loop_end, "if step >= j { d += ids[step] % 2 * 8; e = e - 8 }\n" + loop_end}}},
    {"a difference", {{dot, "sum -= dot(left, right)"}}},
    {"an atomic sum", {{"c[rows, columns] = sum", "atomic_add(c[rows, columns], sum)"}}},
    {"a mask of its own", {{"a[rows, d]", "a[rows, d where d < i32(k) - 3]"}}},
    {"groups of the depth, counting down",
     {{from, "let from = (steps - step - 1) * 64"},
      {"b[e, columns]", "b[e / 32 * 32 + e % 32, columns]"}}},
    {"a page of rows", {{"a[rows, d]", "a[ids[rows / 128] + rows % 128, d]"}}},
    {"pages of 16 rows", {{"a[rows, d]", "a[ids[rows / 16] + rows % 16, d]"}}},
};

/// TMA cannot gather these, so they are copied by cp.async, with a remark.
inline const std::vector<Spelling> gathered_products{
    {"gathered rows", {{"a[rows, d]", "a[ids[rows], d]"}}},
    {"a wrapped depth", {{"a[rows, d]", "a[rows, d % i32(k)]"}}},
    {"rows that are all wrapped", {{"a[rows, d]", "a[(rows + 5) % i32(m), d]"}}},
};

inline const std::string attention = R"(
kernel attention(q: bf16[h, n, 128], k: bf16[h, n, 128], v: bf16[h, n, 128],
    o: out bf16[h, n, 128], scale: f32) {
  grid head in h, i in ceil_div(i32(n), 128) {
    let rows, dims = i * 128 + row_index(128), column_index(128)
    let queries = q[head, rows, dims]
    var m, l, acc = f32(-inf), f32(0), f32(0)
    for j in 0..i + 1 {
      let keys = j * 128 + row_index(128)
      let key = j * 128 + column_index(128)
      var s = dot(queries, transpose(k[head, keys, dims])) * scale
      s = select(key <= rows, s, -inf)
      let m_new = max(m, row_max(s))
      let p = exp(s - m_new)
      let alpha = exp(m - m_new)
      l = fma(l, alpha, row_sum(p))
      acc = dot(bf16(p), v[head, keys, dims], acc * alpha)
      m = m_new
    }
    o[head, rows, dims] = bf16(acc / l)
  }
})";

inline const std::string mask = "s = select(key <= rows, s, -inf)";
inline const std::string update = "acc = dot(bf16(p), v[head, keys, dims], acc * alpha)";
inline const std::string total = "l = fma(l, alpha, row_sum(p))";

/// These get the schedule of `attention` itself.
inline const std::vector<Spelling> attentions{
    {"a sum with the dot", {{update, "acc = acc * alpha + dot(bf16(p), v[head, keys, dims])"}}},
    {"the factor first", {{"acc * alpha", "alpha * acc"}}},
    {"an fma with the dot", {{update, "acc = fma(acc, alpha, dot(bf16(p), v[head, keys, dims]))"}}},
    {"two updates", {{update, "acc *= alpha; acc += dot(bf16(p), v[head, keys, dims])"}}},
    {"a broadcast factor", {{"acc * alpha", "acc * broadcast(alpha, 128, 128)"}}},
    {"a plain total", {{total, "l = l * alpha + row_sum(p)"}}},
    {"a total in two steps", {{total, "l *= alpha; l = row_sum(p) + l"}}},
    {"the maximum's operands exchanged", {{"max(m, row_max(s))", "max(row_max(s), m)"}}},
    {"a required scale", {{"  grid", "require 0 < scale, \"'scale' must be positive\"\n  grid"}}},
    {"the scale first", {{"var s = dot", "var s = scale * dot"}, {"dims])) * scale", "dims]))"}}},
    {"a constant scale", {{"dims])) * scale", "dims])) * 0.125"}}},
    {"a division by the root", {{"dims])) * scale", "dims])) / sqrt(f32(64))"}}},
    {"base 2",
     {{"dims])) * scale", "dims])) * (scale * 1.44269504)"},
      {"exp(s", "exp2(s"},
      {"exp(m", "exp2(m"}}},
    {"the fast exponential",
     {{"exp(s - m_new)", "fast_exp2((s - m_new) * 1.44269504)"},
      {"exp(m - m_new)", "fast_exp2(1.44269504 * (m - m_new))"}}},
    {"a negated maximum", {{"s - m_new", "-m_new + s"}}},
    {"a reciprocal", {{"acc / l", "acc * (1 / l)"}}},
    {"a mask of what is hidden", {{mask, "s = select(key > rows, -inf, s)"}}},
    {"a difference", {{"key <= rows", "rows - key >= 0"}}},
    {"a strict comparison", {{"key <= rows", "key < rows + 1"}}},
    {"a negated mask", {{"key <= rows", "not (rows < key)"}}},
    {"a mask compared with false", {{"key <= rows", "(key > rows) == false"}}},
    {"an i64 mask", {{"key <= rows", "i64(rows) - i64(key) >= 0"}}},
    {"a u32 mask", {{"key <= rows", "u32(key) <= u32(rows)"}}},
    {"a mask in a function",
     {{"kernel",
       "fn sees(query: i32, key: i32) -> bool {\n"
       "var seen = true; if key > query { seen = false }; return seen }\nkernel"},
      {"key <= rows", "sees(rows, key)"}}},
    {"an if on the mask", {{mask, "if key > rows { s = -inf }"}}},
    {"a large fill", {{mask, "s = select(key <= rows, s, -1e30)"}}},
    {"an added mask", {{mask, "s += select(key <= rows, 0, f32(-inf))"}}},
    {"a subtracted mask", {{mask, "s -= select(key > rows, f32(inf), 0)"}}},
    {"a mask as a ceiling", {{mask, "s = min(s, select(key <= rows, f32(inf), -inf))"}}},
    {"a mask as a number", {{mask, "s += (1 - f32(key <= rows)) * -1e9"}}},
    {"transposed keys", {{"let key = j * 128 + column_index(128)", "let key = transpose(keys)"}}},
    {"keys loaded transposed",
     {{"transpose(k[head, keys, dims])", "k[head, key, transpose(dims)]"}}},
    {"transposed scores",
     {{"dot(queries, transpose(k[head, keys, dims]))",
       "transpose(dot(k[head, keys, dims], transpose(queries)))"}}},
    {"running keys",
     {{"    for j", "var keys, key = row_index(128), column_index(128)\n    for j"},
      {"let keys = j * 128 + row_index(128)", ""},
      {"let key = j * 128 + column_index(128)", ""},
      {"      m = m_new", "keys += 128; key += 128\n      m = m_new"}}},
    {"from the diagonal down",
     {{"for j in 0..i + 1 {", "for back in 0..i + 1 { let j = i - back"}}},
    {"an if in place of a bound",
     {{"for j in 0..i + 1 {", "for j in 0..ceil_div(i32(n), 128) { if j * 128 <= i * 128 + 127 {"},
      {"    }\n    o[", "}}\n    o["}}},
    {"masked loads",
     {{"v[head, keys, dims]", "v[head, keys, dims where keys < i32(n) and dims < 128]"},
      {"q[head, rows, dims]", "q[head, rows, dims where rows < i32(n)]"}}},
    {"clamped queries", {{"q[head, rows, dims]", "q[head, min(rows, i32(n) - 1), dims]"}}},
    {"tiles from the start",
     {{"f32(-inf), f32(0), f32(0)",
       "broadcast(f32(-inf), 128, 1), broadcast(f32(0), 128, 1), broadcast(f32(0), 128, 128)"}}},
};

/// These do other work, and keep every fast path.
inline const std::vector<Spelling> other_attentions{
    {"a maximum that follows only large steps",
     {{"let m_new = max(m, row_max(s))",
       "let highest = row_max(s); let m_new = select(m + 4 < highest, highest, m)"}}},
    {"the same, the other way round",
     {{"let m_new = max(m, row_max(s))", "let m_new = select(row_max(s) > m + 4, row_max(s), m)"}}},
    {"the scale in the queries",
     {{"q[head, rows, dims]", "bf16(f32(q[head, rows, dims]) * scale)"},
      {"dims])) * scale", "dims]))"}}},
    {"the scale in the exponent",
     {{"dims])) * scale", "dims]))"},
      {"exp(s - m_new)", "exp((s - m_new) * scale)"},
      {"exp(m - m_new)", "exp((m - m_new) * scale)"}}},
    {"scores that are the sum of two dots",
     {{"dims])) * scale",
       "dims]), dot(q[head, rows, column_index(16)], transpose(v[head, keys, column_index(16)]))) "
       "* scale"}}},
    {"a mask added to the dot",
     {{"dims])) * scale", "dims])) + select(key <= rows, 0, f32(-inf))"}, {mask, "s *= scale"}}},
    {"De Morgan", {{"key <= rows", "not (key > rows or key >= i32(n))"}}},
    {"the lesser limit", {{"key <= rows", "key < min(rows + 1, i32(n))"}}},
    {"a window", {{"key <= rows", "abs(rows - key) <= 200"}}},
    {"a mask on the diagonal alone", {{mask, "if j == i { " + mask + " }"}}},
    {"weights that are masked too",
     {{"let p = exp(s - m_new)", "let p = exp(s - m_new) * f32(key <= rows)"}}},
    {"a guard against empty rows",
     {{"exp(s - m_new)", "exp(s - select(m_new == -inf, 0, m_new))"}}},
    {"a total that starts from 1", {{"f32(-inf), f32(0), f32(0)", "f32(-inf), f32(1), f32(0)"}}},
    {"a total of rounded weights", {{"row_sum(p)", "row_sum(f32(bf16(p)))"}}},
    {"a maximum that is used again", {{"acc / l", "acc * exp(m - (m + log(l)))"}}},
    {"a negative scale", {{"dims])) * scale", "dims])) * -scale"}}},
    {"a softcap", {{mask, "s = 30 * tanh(s / 30)\n" + mask}}},
};

/// Its dots have three shapes, and two of them fewer rows than a group of warps takes.
inline const std::string linear_attention = R"(
kernel linear_attention(q: bf16[h, n, 128], k: bf16[h, n, 128], v: bf16[h, n, 128],
    o: out bf16[h, n, 128], scale: f32) {
  grid head in h {
    let dims = column_index(128)
    var state = broadcast(f32(0), 128, 128)
    for j in 0..ceil_div(i32(n), 32) {
      let rows = j * 32 + row_index(32)
      let queries, keys, values = q[head, rows, dims], k[head, rows, dims], v[head, rows, dims]
      let s = select(column_index(32) <= row_index(32), dot(queries, transpose(keys)), 0)
      o[head, rows, dims] = bf16(dot(bf16(s), values, dot(queries, bf16(state))) * scale)
      state += dot(transpose(keys), values)
    }
  }
})";

}  // namespace kiln::test::spellings
