#include "kiln/kiln.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::distinct_indices_test {
namespace {

/// `body` names the index `a`, or `a` and `b`, where it has UPDATE1 or UPDATE2.
void parse_update(std::string body) {
  for (const auto& [mark, update] :
       {std::pair{"UPDATE1", "x[a] = x[a] + 1"}, {"UPDATE2", "y[a, b] = y[a, b] + 1"}}) {
    if (const std::size_t at = body.find(mark); at != std::string::npos)
      body.replace(at, 7, update);
  }
  static_cast<void>(Runtime(Options()).parse(
      "kernel k(x: inout f32[n], y: inout f32[m, w], ids: i32[n], k: i64, const W: i32) {" + body +
      "}"));
}

TEST_CASE("an update at indices that cannot repeat is accepted") {
  const std::string body = GENERATE(
      "each i in n { let a = i UPDATE1 }", "each i in n { let a = n - 1 - i UPDATE1 }",
      "each i in n { let a = 2 * i + 1 UPDATE1 }", "each i in n { let a = i32(i << 2) UPDATE1 }",
      "each i in n { let a = i * k + i64(ids[0]) UPDATE1 }",
      "each i in n { let a = i ^ 5 UPDATE1 }", "each i in n { let a = (i + k) % n UPDATE1 }",
      "each i in n { let a, b = i / w, i % w UPDATE2 }",
      "each i in n { let a, b = i >> 3, i & 7 UPDATE2 }",
      "each i in n { let a = i / w let b = i - a * w UPDATE2 }",
      "each i in n { let a, b = i, ids[i] UPDATE2 }",
      "each i in n { let a = i / w let b = i64(ids[a]) + i % w UPDATE2 }",
      "each i in m { for b in 0..w { let a = i UPDATE2 } }",
      "each i in m { for j in 0..k { let a = i * k + j UPDATE1 } }",
      "each i in m { for a in i * k..min((i + 1) * k, n) { UPDATE1 } }",
      "each i in m { for j in 0..k { let a = j * m + i UPDATE1 } }",
      "each i in n { if i % 2 == 0 { let a = i / 2 UPDATE1 } }", "each i, a in n by 64 { UPDATE1 }",
      "each i in n { let a = ids[i] if W > 1 { y[i, 0] = x[a] } else { x[a] = 1 } }",
      "each i in n { let a = distinct(ids[i]) UPDATE1 }", "grid a in m, b in w { UPDATE2 }",
      "grid i in m, j in w { let a, b = i * 8 + row_index(8), j * W + column_index(W) UPDATE2 }",
      "grid i in m { let a, b = i * 8 + row_index(8), transpose(row_index(4)) UPDATE2 }",
      "grid i in m { let a = (i * 8 + row_index(8)) * W + column_index(W) UPDATE1 }",
      "grid p in m { let a, b = p / W * 8 + row_index(8), p % W * 4 + column_index(4) UPDATE2 }",
      "grid i in 1 { let a = column_index(W) UPDATE1 }",
      "grid i in m { let a, b = i, ids[i] + column_index(8) UPDATE2 }",
      "grid i in m, j in w { if j == 0 { let a = i UPDATE1 } }",
      "grid i in m, j in w { let c = j * 8 + column_index(8) let a = i * W + c "
      "x[a where c < W] = x[a where c < W] + 1 }",
      "grid i in m { let a, b = distinct(ids[i * 8 + row_index(8)]), column_index(8) UPDATE2 }");
  INFO(body);
  CHECK_NOTHROW(parse_update(body));
}

TEST_CASE("an update at indices that may repeat is refused, with the ways out") {
  const std::string body = GENERATE(
      "each i in n { let a = ids[i] UPDATE1 }", "each i in n { x[ids[i]] += 1 }",
      "each i in n { let a = i + i64(ids[i]) UPDATE1 }", "each i in n { let a = i / 2 UPDATE1 }",
      "each i in n { let a = i % 4 UPDATE1 }", "each i in n { let a = i & 3 UPDATE1 }",
      "each i in n { let a = i % k UPDATE1 }", "each i in n { let a = min(i, 3) UPDATE1 }",
      "each i in n { let a = u8(i) UPDATE1 }", "each i in n { let a = i * 0 UPDATE1 }",
      "each i in n { let a = i * i64(ids[i]) UPDATE1 }",
      "each i in n { let a = i64(f32(i) * 0.5) UPDATE1 }",
      "each i in n { let a = i / w + i % w UPDATE1 }",
      "each i in n { let a, b = i / 4, i % 2 UPDATE2 }",
      "each i in n { var a = i if i > 3 { a = 3 } UPDATE1 }",
      "each i in m { for j in 0..4 { let a = i + j UPDATE1 } }",
      "each i in m { for j in 0..5 { let a = i * 4 + j UPDATE1 } }",
      "each i in m { for a in ids[i]..ids[i + 1] { UPDATE1 } }",
      "each i, block in n by 64 { let a = block / 2 UPDATE1 }", "grid i in m { let a = 0 UPDATE1 }",
      "grid i in m, j in w { let a = j * 8 + column_index(8) UPDATE1 }",
      "grid i in m { let a = i * 4 + column_index(8) UPDATE1 }",
      "grid i in 1 { let a = row_index(8) + column_index(8) UPDATE1 }",
      "grid i in 1 { let a = ids[column_index(8)] UPDATE1 }",
      "grid i in m { let a, b = ids[i * 8 + row_index(8)], column_index(8) UPDATE2 }");
  INFO(body);
  CHECK_THAT(message_of<CompileError>([&] { parse_update(body); }),
             contains("is read and written at indices that may repeat") &&
                 contains("atomic_add(") && contains("distinct(index)"));
}

}  // namespace
}  // namespace kiln::test::distinct_indices_test
