#include <algorithm>

#include "cache/listing.hpp"
#include "src/runtime/inspect.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::targets_test {
namespace {

const Tensor wide(nullptr, DType::f32, {1024}, Device::cuda());
const Tensor narrow(nullptr, DType::bf16, {1024}, Device::cuda());
const Tensor device_scalar(nullptr, DType::f32, {}, Device::cuda());

std::vector<Argument> arguments_of(std::string_view optimizer, const Value& tensor,
                                   const Value& scalar) {
  std::vector<Argument> arguments{
      {"p", tensor}, {"g", tensor}, {"m", tensor}, {"lr", scalar}, {"weight_decay", scalar}};
  if (optimizer == "adamw") arguments.insert(arguments.end(), {{"v", tensor}, {"step", scalar}});
  return arguments;
}

TEST_CASE("the optimizers compile for every generation of GPU with no spills",
          "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const std::string target =
      GENERATE("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120");
  const TemporaryFolder cache;
  const Runtime runtime({.cache_dir = cache.path()});
  const std::vector list{wide, narrow};
  for (const std::string_view name : {"lion", "adamw", "sgd"}) {
    runtime::precompile(runtime.kernel(name), arguments_of(name, list, 1), target);
  }
  int entries = 0;
  cache::for_each_entry(cache.path(), [&](const cache::Listed& listed) {
    INFO(target << ' ' << listed.entry->key.fields[0].value);
    CHECK(std::ranges::count(listed.entry->notes, cache::Field{"spill_bytes", "0"}) == 1);
    ++entries;
  });
  CHECK(entries == 6);
}

TEST_CASE("no element of an optimizer's step costs an f64 instruction", "[no-device]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const std::string name = GENERATE("lion", "adamw", "sgd");
  const Kernel kernel = Runtime({.interpret = true}).kernel(name);
  for (const Value& scalar : {Value(1), Value(device_scalar)}) {
    const std::string ptx =
        runtime::dump_stages(kernel, arguments_of(name, wide, scalar), "sm_86").back().text;
    const std::size_t start = ptx.find(".entry " + name + "_stage1");
    REQUIRE(start != std::string::npos);
    CHECK_THAT(ptx.substr(start, ptx.find(".entry", start + 1) - start),
               contains("fma.rn.f32") && !contains(".f64"));
  }
}

}  // namespace
}  // namespace kiln::test::targets_test
