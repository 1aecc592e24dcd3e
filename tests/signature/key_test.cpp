#include "src/signature/key.hpp"

#include <algorithm>

#include "cache/listing.hpp"
#include "src/runtime/inspect.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/signature/fixture.hpp"

namespace kiln::test::key_test {
namespace {

using Changes = std::vector<std::string>;

cache::Key key_of(const Kernel& kernel, Kernel::ArgumentList arguments,
                  std::string_view target = "x86-64-v3") {
  const runtime::LoadedKernel& loaded = runtime::Access::of(kernel);
  signature::Call call;
  loaded.signature().bind(arguments, signature::Purpose::describe, call);
  REQUIRE(call.group_count == 1);
  return signature::key_of(loaded.ir(), call.groups[0], codegen::Target::parse(target));
}

Changes changes(const cache::Key& from, const cache::Key& to) {
  Changes result;
  for (const cache::Field& field : to.fields) {
    if (std::ranges::count(from.fields, field) == 0)
      result.push_back(field.name + "=" + field.value);
  }
  return result;
}

struct Keys : Host {
  Tensor p = f32({6, 8}), g = f32({6, 8}), m = f32({6, 8});
  cache::Key plain = key_of(lion, {p, g, m, 0.1});
};

TEST_CASE_METHOD(Keys, "a key is fields that a person can read") {
  Changes fields = changes({}, plain);
  REQUIRE(fields.size() == 20);
  CHECK(fields[18].starts_with("code="));
  CHECK(fields[19].starts_with("compiler="));
  fields.resize(18);
  CHECK(fields == Changes{"kernel=lion", "target=x86-64-v3", "arg.p=f32[*]", "arg.g=f32[*]",
                          "arg.m=f32[*]", "arg.lr=f64", "arg.beta1=f64", "arg.beta2=f64",
                          "arg.weight_decay=f64", "arg.grad_scale=absent", "arg.found_inf=absent",
                          "arg.counter=absent", "arg.seed=absent", "arg.tensor_id=absent",
                          "arg.offset=absent", "arg.master=absent", "layout=dense", "call=single"});
}

TEST_CASE_METHOD(Keys, "values, shapes, addresses and a shared order of axes are not in the key") {
  CHECK(key_of(lion, {{"m", m}, {"lr", 3}, {"g", g.read_only()}, {"p", p}, {"beta1", 0.5F}}) ==
        plain);
  CHECK(key_of(lion, {f32({}), f32({}), f32({}), f32({})}) == plain);
  CHECK(key_of(lion, {f32({0}), f32({0}), f32({0}), 0.1}) == plain);
  CHECK(key_of(lion, {Tensor(&first_of<float>(p) + 1, DType::f32, {6, 8}), g, m, 0.1}) == plain);
  CHECK(key_of(lion, {p.with_strides({1, 6}), g.with_strides({1, 6}), m.with_strides({1, 6}),
                      0.1}) == plain);
  CHECK(key_of(lion, {std::vector{p}, std::vector{g}, std::vector{m}, 0.1}) ==
        key_of(lion, {std::vector{p, f32({1})}, std::vector{g, f32({1})}, std::vector{m, f32({1})},
                      0.1}));
}

TEST_CASE_METHOD(Keys, "each thing that changes the binary changes one field") {
  CHECK(changes(plain, key_of(lion, {p, tensor(DType::bf16, {6, 8}), m, 0.1})) ==
        Changes{"arg.g=bf16[*]"});
  CHECK(changes(plain, key_of(lion, {p, g.with_strides({1, 6}), m, 0.1})) ==
        Changes{"layout=strided, up to 2 axes"});
  CHECK(changes(plain, key_of(lion, {std::vector{p}, std::vector{g}, std::vector{m}, 0.1})) ==
        Changes{"call=list"});
  const auto on_gpu = [&] { return tensor(DType::f32, {}, Device::cuda()); };
  CHECK(changes(plain, key_of(lion, {on_gpu(), on_gpu(), on_gpu(), on_gpu()}, "sm_90")) ==
        Changes{"target=sm_90a", "arg.lr=f32 on the device"});

  const Kernel k =
      runtime.parse("kernel k(x: f32[rows, const width], const c: f32 = 0, y: f32?) {}");
  const cache::Key base = key_of(k, {p});
  CHECK(changes(base, key_of(k, {f32({1, 9})})) == Changes{"arg.x=f32[rows,9]"});
  CHECK(changes(base, key_of(k, {p, -0.0})) == Changes{"arg.c=-0.0"});
  CHECK(changes(base, key_of(k, {p, 0, 1})) == Changes{"arg.y=f32"});
}

TEST_CASE_METHOD(Host, "constants whose digits run together get a binary each") {
  const Kernel k =
      runtime.parse("kernel k(x: out i32[], const a: i32, const b: i32) { x[] = a * 100 + b }");
  const Tensor x = tensor(DType::i32, {});
  // The last two also fall in one chain of the table in memory.
  for (const auto& [a, b] : {std::pair{1, 23}, {12, 3}, {1, 23}, {1, 23 + 61}}) {
    k({x, a, b});
    CHECK(first_of<std::int32_t>(x) == a * 100 + b);
  }
  CHECK(runtime.stats().compiles == 3);
}

TEST_CASE_METHOD(Host, "an optional tensor given, left out and given again makes two binaries") {
  const Kernel k = runtime.parse(
      "kernel k(x: out f32[n], bias: f32[n]?) { x[0] = 1 if present(bias) { x[0] += bias[0] } }");
  const Tensor x = f32({1});
  const Tensor bias = f32({1});
  first_of<float>(bias) = 2;
  for (const bool is_given : {true, false, true}) {
    k({x, is_given ? Value(bias) : Value()});
    CHECK(first_of<float>(x) == (is_given ? 3 : 1));
  }
  CHECK(runtime.stats().compiles == 2);
}

TEST_CASE_METHOD(Host, "a thousand steps with changing lengths and rates compile once") {
  const Kernel adamw = runtime.kernel("adamw");
  for (int step = 1; step <= 1000; ++step) {
    const std::int64_t n = step % 512 + 1;
    adamw({f32({n}), f32({n}), f32({n}), f32({n}), step, 1.0 / step});
  }
  CHECK(runtime.stats().compiles == 1);
  CHECK(runtime.stats().launches == 1000);
}

TEST_CASE_METHOD(Keys, "an entry that another build of Kiln made is a miss") {
  lion.prepare({p, g, m, 0.1});
  const TemporaryFolder old;
  cache::for_each_entry(cache.path(), [&](const cache::Listed& listed) {
    cache::Key key = listed.entry->key;
    std::ranges::find(key.fields, "compiler", &cache::Field::name)->value[0] ^= 1;
    cache::Store({old.path()})
        .get(key, [](const cache::Entry&) { return true; }, [&] { return *listed.entry; });
  });
  REQUIRE_FALSE(std::filesystem::is_empty(old.path()));
  const Runtime later({.cache_dir = old.path()});
  later.kernel("lion").prepare({p, g, m, 0.1});
  CHECK(later.stats().compiles == 1);
  CHECK(later.stats().disk_hits == 0);
}

TEST_CASE_METHOD(Keys, "an entry for one CPU level is never found for another") {
  const auto was_cached = [&](std::string_view target) {
    return runtime::precompile(lion, std::vector<Argument>{p, g, m, 0.1}, target).at(0).was_cached;
  };
  CHECK_FALSE(was_cached("x86-64-v4"));
  CHECK_FALSE(was_cached("x86-64-v3"));
  CHECK(was_cached("x86-64-v4"));
}

}  // namespace
}  // namespace kiln::test::key_test
