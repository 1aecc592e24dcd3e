#include "tests/support/backend.hpp"
#include "tests/support/catch.hpp"

namespace kiln::test::atomics_test {
namespace {

TEST_CASE("atomic_add in an each counts every element, from 0 in an out tensor") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(
      kernel k<T: i32 | i64 | f32>(ids: i32[n], bins: out T[m], odd: inout u64[], sum: out f64[]?) {
        each i in n {
          atomic_add(bins[ids[i]], 1)
          if ids[i] & 1 == 1 { atomic_add(odd[], 1) }
          if present(sum) { atomic_add(sum[], f64(ids[i])) }
        }
      })");
    std::vector<std::int32_t> values(100'004);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int>(i % 4);
    const Memory ids = backend.upload(values);
    const Memory odd = backend.upload(std::vector<std::uint64_t>{7});
    const Memory floats = backend.upload(std::vector<float>(4, 100));
    k({ids.tensor(DType::i32), floats.tensor(DType::f32), odd.tensor(DType::u64, {})});
    CHECK(floats.download<float>() == std::vector<float>(4, 25'001));
    CHECK(odd.download<std::uint64_t>()[0] == 50'009);

    const Memory longs = backend.upload(std::vector<std::int64_t>(4, 100));
    const Memory sum = backend.upload(std::vector<double>{100});
    k({ids.tensor(DType::i32), longs.tensor(DType::i64), odd.tensor(DType::u64, {}),
       sum.tensor(DType::f64, {})});
    CHECK(longs.download<std::int64_t>() == std::vector<std::int64_t>(4, 25'001));
    CHECK(sum.download<double>()[0] == 6 * 25'001);
  }
}

TEST_CASE("a grid's atomic_add starts from 0 in an out tensor and in fresh scratch") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(R"(
      kernel k(y: out f32[2, m, const w], z: out f32[m]) {
        scratch s: f32[m]
        grid i in 4 {
          atomic_add(y[1, row_index(4), column_index(w)], 1)
          atomic_add(s[column_index(4)], 2)
        }
        each i in m { z[i] = s[i] }
      })");
    const Memory y = backend.upload(std::vector<float>(18, 100));
    const Memory z = backend.zeros<float>(3);
    std::vector<float> expected(9, 0);
    expected.resize(18, 4);
    for (int call = 0; call < 2; ++call) {
      k({y.tensor(DType::f32, {2, 3, 3}), z.tensor(DType::f32)});
      CHECK(y.download<float>() == expected);
      CHECK(z.download<float>() == std::vector<float>(3, 8));
    }
  }
}

TEST_CASE("a kernel that reads an out tensor first finds zeros") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Memory y = backend.upload(std::vector<float>(5, 100));
    backend.runtime().parse("kernel k(y: out f32[*n]) { each i in n { y[i] += 4 } }")(
        {y.tensor(DType::f32)});
    CHECK(y.download<float>() == std::vector<float>(5, 4));
  }
}

TEST_CASE("the members of a list add to a tensor that they share") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(
        "kernel k(x: i32[*n], bins: out i32[2]) { each i in n { atomic_add(bins[x[i]], 1) } }");
    const Memory x = backend.upload(std::vector{0, 1, 1, 1, 0});
    const Memory bins = backend.upload(std::vector{100, 100});
    k({std::vector{x.tensor(DType::i32, {2}), x.tensor(DType::i32, {3}, 2)},
       bins.tensor(DType::i32)});
    CHECK(bins.download<int>() == std::vector{2, 3});
  }
}

TEST_CASE("indices that are said to be distinct update in place, and the interpreter checks it") {
  for (const Backend& backend : Backend::all()) {
    INFO(backend.name());
    const Kernel k = backend.runtime().parse(
        "kernel k(c: inout i32[m], ids: i32[n]) { each i in n { "
        "let at = distinct(ids[i]) c[at] = c[at] + 1 } }");
    const Memory c = backend.upload(std::vector{10, 20, 30});
    const Memory ids = backend.upload(std::vector{2, 0});
    const auto call = [&] { k({c.tensor(DType::i32), ids.tensor(DType::i32)}); };
    call();
    CHECK(c.download<int>() == std::vector{11, 20, 31});
    if (backend.kind() != Backend::Kind::interpreter) continue;
    ids.upload(std::vector{2, 2});
    CHECK_THAT(message_of<Error>(call), contains("c[2] is written by both 0 and 1"));
  }
}

}  // namespace
}  // namespace kiln::test::atomics_test
