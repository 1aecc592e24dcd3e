// What NVRTC makes of the library, with no GPU.
#include <fmt/format.h>

#include <atomic>
#include <future>
#include <map>

#include "cache/listing.hpp"
#include "src/runtime/inspect.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::tiled_targets_test {
namespace {

struct Variant {
  std::string kernel;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, Value> scalars;
  std::string target = "sm_90a";
  std::string lower_as;
  /// For a kernel that is not in the library.
  std::string text;
};

struct Outcome {
  std::string error;
  std::string key;
  std::map<std::string, std::string> notes;
  bool uses_wgmma = false;
};

Tensor on_gpu(DType dtype, const std::vector<std::int64_t>& shape) {
  return {nullptr, dtype, shape, Device::cuda()};
}

std::vector<Argument> arguments_of(const Variant& variant) {
  std::vector<Argument> arguments;
  for (const auto& [name, tensor] : variant.tensors) arguments.emplace_back(name, tensor);
  for (const auto& [name, scalar] : variant.scalars) arguments.emplace_back(name, scalar);
  return arguments;
}

Outcome compile(const Variant& variant) {
  const TemporaryFolder cache;
  const Runtime runtime({.cache_dir = cache.path(), .lower_as = variant.lower_as});
  Outcome outcome{.key = fmt::format("{} for {}", variant.kernel, variant.target)};
  try {
    const Kernel kernel =
        variant.text.empty() ? runtime.kernel(variant.kernel) : runtime.parse(variant.text);
    runtime::precompile(kernel, arguments_of(variant), variant.target);
  } catch (const CompileError& error) {
    outcome.error = error.what();
  }
  cache::for_each_entry(cache.path(), [&](const cache::Listed& listed) {
    for (const auto& [name, value] : listed.entry->key.fields) {
      const bool tells_apart = name.starts_with("arg.") || name == "lowered as";
      if (tells_apart && value != "absent") outcome.key += fmt::format("; {}: {}", name, value);
    }
    for (const auto& [name, value] : listed.entry->notes) outcome.notes[name] = value;
    outcome.uses_wgmma = listed.entry->source.find("wgmma.mma_async") != std::string::npos;
  });
  return outcome;
}

/// On two threads. Catch's assertions work on the main one alone.
std::vector<Outcome> compile_all(const std::vector<Variant>& variants) {
  std::vector<Outcome> outcomes(variants.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < variants.size(); i = next++)
      outcomes[i] = compile(variants[i]);
  };
  auto helper = std::async(std::launch::async, work);
  work();
  helper.get();
  return outcomes;
}

void check_all_compile(const std::vector<Variant>& variants) {
  for (const Outcome& outcome : compile_all(variants)) {
    INFO(outcome.key);
    CHECK(outcome.error == "");
  }
}

/// A call with the required arguments alone, in bf16 where it may be, and with every size 64.
Variant least_call(const Kernel& kernel, const std::string& target) {
  const ir::Kernel& code = runtime::Access::of(kernel).ir();
  Variant variant{.kernel = code.name, .target = target};
  for (const ir::Parameter& parameter :
       std::span(code.parameters).first(code.declared_parameters())) {
    if (parameter.may_be_omitted()) continue;
    if (!parameter.is_tensor()) {
      variant.scalars.emplace(parameter.name, 1);
      continue;
    }
    DType dtype = parameter.type.dtype;
    if (parameter.type.is_variable()) {
      const ir::DTypeSet allowed = code.type_variables[parameter.type.variable].allowed;
      dtype = allowed.contains(DType::bf16) ? DType::bf16 : allowed.members().front();
    }
    std::vector<std::int64_t> shape;
    for (const ir::Axis& axis : parameter.axes)
      shape.push_back(axis.dimension < 0 ? axis.size : 64);
    variant.tensors.emplace(parameter.name, on_gpu(dtype, shape));
  }
  return variant;
}

Variant attention(DType dtype, std::int64_t dim, std::int64_t queries, bool causal = false) {
  const Tensor q = on_gpu(dtype, {4, 32, queries, dim});
  const Tensor k = on_gpu(dtype, {4, 32, 2048, dim});
  return {"attention", {{"q", q}, {"k", k}, {"v", k}, {"o", q}}, {{"causal", causal}}};
}

Variant backward_of(Variant variant) {
  const Tensor q = variant.tensors.at("q");
  const Tensor k = variant.tensors.at("k");
  variant.kernel = "attention_backward";
  variant.tensors.insert({{"d_o", q}, {"dq", q}, {"dk", k}, {"dv", k}});
  variant.tensors.emplace("lse", on_gpu(DType::f32, {4, 32, 2048}));
  return variant;
}

Variant matmul(DType dtype) {
  const Tensor square = on_gpu(dtype, {4096, 4096});
  return {"matmul", {{"a", square}, {"b", square}, {"c", square}}};
}

struct Benchmarked {
  std::vector<Variant> by_wgmma, by_mma_sync;
};

Benchmarked benchmarked_variants() {
  std::vector by_wgmma{matmul(DType::bf16), attention(DType::bf16, 128, 1)};
  std::vector by_mma_sync{by_wgmma.back()};
  by_mma_sync.back().lower_as = "sm_80";
  for (const int dim : {64, 128}) {
    for (const bool causal : {false, true}) {
      by_wgmma.push_back(attention(DType::bf16, dim, 2048, causal));
      by_mma_sync.emplace_back(by_wgmma.back()).lower_as = "sm_80";
    }
  }
  by_wgmma.push_back(attention(DType::bf16, 96, 2048));
  for (const int dim : {64, 128})
    by_wgmma.push_back(backward_of(attention(DType::bf16, dim, 2048)));
  for (const auto& alibi : {std::pair("slopes", on_gpu(DType::f32, {1, 32})),
                            std::pair("bias", on_gpu(DType::f32, {1, 32, 1, 2048}))}) {
    by_wgmma.emplace_back(attention(DType::bf16, 80, 2048, true)).tensors.insert(alibi);
  }
  Variant& sparse = by_wgmma.emplace_back(attention(DType::bf16, 64, 2048));
  sparse.tensors.emplace("block_groups", on_gpu(DType::i32, {2, 1, 16, 12}));
  sparse.tensors.emplace("block_units", on_gpu(DType::i32, {1024}));
  return {by_wgmma, by_mma_sync};
}

TEST_CASE("every library kernel compiles for every generation of GPU", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  std::vector<Variant> variants;
  for (const std::string& name : runtime::library_kernel_names()) {
    const Kernel kernel = Runtime(Options{}).kernel(name);
    for (const char* target : {"sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"}) {
      variants.push_back(least_call(kernel, target));
    }
    if (!runtime::is_tiled(kernel)) variants.push_back(least_call(kernel, "sm_75"));
  }
  check_all_compile(variants);
}

TEST_CASE("a tiled kernel is refused on sm_75 in words", "[no-device]") {
  const auto [name, file] =
      GENERATE(table<std::string, std::string>({{"attention", "_attention_forward"},
                                                {"matmul", "_product"},
                                                {"softmax", "_rows"},
                                                {"rms_norm", "_rows"}}));
  CHECK_THAT(compile(least_call(Runtime(Options{}).kernel(name), "sm_75")).error,
             contains(file + ".kiln:") &&
                 contains("a 'grid' needs a GPU of sm_80 or later, but this one is sm_75"));
}

TEST_CASE("the largest tiles fit the shared memory of sm_86", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  std::vector variants{matmul(DType::f32)};
  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (const int queries : {2048, 1}) variants.push_back(attention(dtype, 256, queries));
    variants.push_back(backward_of(attention(dtype, 256, 2048)));
  }
  for (Variant& variant : variants) variant.target = "sm_86";
  check_all_compile(variants);
}

TEST_CASE("the benchmarked variants get the same source each time", "[no-device]") {
  const Benchmarked benchmarked = benchmarked_variants();
  const Runtime native(Options{});
  const Runtime forced({.lower_as = "sm_80"});
  for (const std::vector<Variant>* variants : {&benchmarked.by_wgmma, &benchmarked.by_mma_sync}) {
    for (const Variant& variant : *variants) {
      const Kernel kernel = (variant.lower_as.empty() ? native : forced).kernel(variant.kernel);
      const auto generate = [&] {
        return runtime::dump_stages(kernel, arguments_of(variant), variant.target, "source").back();
      };
      const std::string source = generate().text;
      CHECK(source.find("__global__") != std::string::npos);
      CHECK(source == generate().text);
    }
  }
}

TEST_CASE("attention keeps one layout, and fetches its keys ahead, at each head dim",
          "[no-device]") {
  const Variant variant =
      attention(DType::bf16, GENERATE(32, 64, 80, 96), 2048, GENERATE(false, true));
  const Kernel kernel = Runtime(Options{}).kernel("attention");
  const std::string text =
      runtime::dump_stages(kernel, arguments_of(variant), variant.target, "scheduled").back().text;
  CHECK_THAT(text,
             contains("layout 0") && !contains("layout 1") && !contains("1 slot of bf16[128"));
}

TEST_CASE("attention stores neighbouring results together", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const Kernel kernel = Runtime(Options{}).kernel("attention");
  const auto check = [&](const Variant& variant, const char* wide, const char* narrow) {
    INFO(variant.target << " with " << wide);
    const std::string assembly =
        runtime::dump_stages(kernel, arguments_of(variant), variant.target, "assembly").back().text;
    CHECK(assembly.find(wide) != std::string::npos);
    CHECK(assembly.find(narrow) == std::string::npos);
  };
  check(attention(DType::bf16, 128, 2048), "cp.async.bulk.tensor.4d.global.shared",
        "st.global.u32");
  Variant halves = attention(DType::bf16, 64, 2048, true);
  check(halves, "st.global.v4.u32", "st.global.u32");
  halves.target = "sm_86";
  check(halves, "st.global.v4.u32", "st.global.u32");
  Variant singles = attention(DType::f32, 64, 2048);
  check(singles, "cp.async.bulk.tensor.4d.global.shared", "st.global.v2.u32");
  singles.target = "sm_86";
  check(singles, "st.global.v2.u32", "st.global.f32");
}

TEST_CASE("the benchmarked variants have no spill and no serialized wgmma", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const auto [by_wgmma, by_mma_sync] = benchmarked_variants();
  for (const std::vector<Variant>* variants : {&by_wgmma, &by_mma_sync}) {
    for (const Outcome& outcome : compile_all(*variants)) {
      INFO(outcome.key);
      REQUIRE(outcome.error == "");
      CHECK(outcome.uses_wgmma == (variants == &by_wgmma));
      CHECK(outcome.notes.at("spill_bytes") == "0");
      CHECK(outcome.notes.at("serialized_wgmma") == "false");
    }
  }
}

TEST_CASE("attention under a window or documents does not spill", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  std::vector<Variant> variants;
  for (const auto& [dim, mask] :
       {std::pair(64, "at.query - at.key <= n"),
        {128, "ids[at.batch, at.query, 0] == ids[at.batch, at.key, 0]"}}) {
    Variant variant = attention(DType::bf16, dim, 2048);
    variant.tensors.emplace("ids", on_gpu(DType::i32, {4, 2048, 1}));
    variant.scalars = {{"n", 100}};
    variant.text = fmt::format(R"(import attention
      kernel masked(q: bf16[b, h, m, const d], k: bf16[b, h, keys, d], v: bf16[b, h, keys, d],
                    o: out bf16[b, h, m, d], ids: i32[b, m, 1], n: i32) {{
        attend(q, k, v, o, mask = fn(at) => at.query >= at.key and {})
      }})",
                               mask);
    variants.push_back(variant);
  }
  for (const Outcome& outcome : compile_all(variants)) {
    INFO(outcome.key);
    REQUIRE(outcome.error == "");
    CHECK(outcome.notes.at("spill_bytes") == "0");
  }
}

}  // namespace
}  // namespace kiln::test::tiled_targets_test
