// Equal maths gets an equal schedule, however it is spelled.
#include "tests/tiles/spellings.hpp"

#include <fmt/format.h>

#include <random>

#include "src/runtime/inspect.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compilers.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduling.hpp"

namespace kiln::test::spellings {
namespace {

std::string text_of(const std::string& kernel, const Spelling& spelling) {
  const std::optional<std::string> text = respelled(kernel, spelling);
  if (!text) throw Error(fmt::format("'{}' edits what the kernel lacks", spelling.name));
  return *text;
}

/// All but the arithmetic.
std::string schedule_of(const std::string& text, int sm = 90) {
  const Scheduled scheduled(text, sm);
  const codegen::GridReport report = scheduled.report();
  return fmt::format(
      "{}\n{}\n{}\n{}\n{}", fmt::join(report.roles, ", "), fmt::join(report.buffers, "\n"),
      fmt::join(report.layouts, "\n"), scheduled.remarks(),
      scheduled.outline("read write acquire copy clear wait release load_shared store_shared "
                        "store_async commit_copies wait_copies barrier dot mma_start mma_wait "
                        "take_turn pass_turn vote combine columns_below"));
}

/// Whether a mask on the scores is worked out only in a branch of the loop.
bool guards_masks(const Scheduled& scheduled) {
  bool is_guarded = true;
  const ir::Kernel& kernel = scheduled.grid().kernel;
  walk(kernel.body, [&](const ir::Op& loop) {
    if (loop.code != ir::Opcode::loop) return;
    for (const ir::Op& op : loop.blocks[0].ops) {
      if (op.code == ir::Opcode::select) is_guarded &= kernel.shape(op.result()).columns == 1;
    }
  });
  return is_guarded;
}

void check_fast_attention(const std::string& text) {
  const Scheduled scheduled(text);
  CHECK(scheduled.report().back_end == "TMA and wgmma");
  CHECK(scheduled.remarks() == "");
  // The second dot runs an iteration late, right behind the first.
  CHECK_THAT(scheduled.outline("take_turn pass_turn mma_start"),
             Catch::Matches(".*take_turn (mma_start ){2,3}pass_turn.*"));
  // A warp rescales only after a vote, and the totals are combined once, after the loop.
  const Scheduled early(text, 90, "skip_idle_rows");
  CHECK_THAT(early.outline("vote multiply dot"), contains("vote if { multiply } dot }"));
  CHECK_THAT(early.outline("combine dot"), contains("dot } combine:add"));
  CHECK(guards_masks(early));
}

TEST_CASE("each spelling of a matrix product gets the same schedule", "[no-device]") {
  CHECK(Scheduled(product).report().back_end == "TMA and wgmma");
  CHECK(Scheduled(product).remarks() == "");
  for (const int sm : {90, 86}) {
    const std::string expected = schedule_of(product, sm);
    for (const Spelling& spelling : products) {
      INFO(spelling.name << " on sm_" << sm);
      CHECK(schedule_of(text_of(product, spelling), sm) == expected);
    }
  }
}

TEST_CASE("each spelling of attention gets the same schedule", "[no-device]") {
  check_fast_attention(attention);
  const std::string expected = schedule_of(attention);
  for (const Spelling& spelling : attentions) {
    INFO(spelling.name);
    CHECK(schedule_of(text_of(attention, spelling)) == expected);
  }
}

TEST_CASE("several respellings at once get the same schedule", "[no-device]") {
  for (const auto& [kernel, list] : {std::pair(product, products), {attention, attentions}}) {
    const std::string expected = schedule_of(kernel);
    for (unsigned seed = 0; seed < 24; ++seed) {
      std::mt19937 random(seed);
      std::string text = kernel;
      std::vector<Spelling> left = list;
      for (int tries = 0; tries < 10; ++tries) {
        std::swap(left[random() % left.size()], left.back());
        text = respelled(text, left.back()).value_or(text);
        left.pop_back();
      }
      INFO("seed " << seed << text);
      CHECK(schedule_of(text) == expected);
    }
  }
}

TEST_CASE("variations on a matrix product keep TMA and wgmma", "[no-device]") {
  for (const Spelling& spelling : other_products) {
    INFO(spelling.name);
    const Scheduled scheduled(text_of(product, spelling));
    CHECK(scheduled.report().back_end == "TMA and wgmma");
    CHECK(scheduled.remarks() == "");
  }
}

TEST_CASE("a load that TMA cannot gather is copied in vectors, with a remark", "[no-device]") {
  for (const Spelling& spelling : gathered_products) {
    INFO(spelling.name);
    const Scheduled scheduled(text_of(product, spelling));
    CHECK(scheduled.report().back_end == "cp.async, TMA and wgmma");
    CHECK_THAT(scheduled.remarks(), contains("11: 'a' is copied by cp.async and not by TMA"));
  }
}

TEST_CASE("variations on attention keep every fast path", "[no-device]") {
  for (const Spelling& spelling : other_attentions) {
    INFO(spelling.name);
    check_fast_attention(text_of(attention, spelling));
  }
}

TEST_CASE("linear attention in chunks of 32 keeps TMA and wgmma", "[no-device]") {
  CHECK_THAT(Scheduled(linear_attention).report().back_end, contains("TMA") && contains("wgmma"));
}

Call product_call(const std::string& text) {
  const auto factor = [](const Sizes& shape, unsigned seed) {
    return Array::integers(DType::bf16, shape, -2, 2, seed);
  };
  return {text,
          {{"a", factor({136, 72}, 1)},
           {"b", factor({72, 40}, 2)},
           {"bt", factor({40, 72}, 3)},
           {"ids", Array::integers(DType::i32, {136}, -5, 140, 4)}},
          {{"c", Array::integers(DType::f32, {136, 40}, 100, 200, 5)}}};
}

Call attention_call(const std::string& text) {
  const auto tokens = [](unsigned seed) { return Array::normal(DType::bf16, {1, 150, 128}, seed); };
  return {text,
          {{"q", tokens(1)}, {"k", tokens(2)}, {"v", tokens(3)}},
          {{"o", tokens(4)}},
          {{"scale", 0.125}}};
}

std::vector<std::pair<std::string, Call>> all_calls() {
  std::vector<std::pair<std::string, Call>> calls;
  for (const auto* list : {&products, &other_products, &gathered_products}) {
    for (const Spelling& spelling : *list)
      calls.emplace_back("product: " + spelling.name, product_call(text_of(product, spelling)));
  }
  for (const auto* list : {&attentions, &other_attentions}) {
    for (const Spelling& spelling : *list) {
      calls.emplace_back("attention: " + spelling.name,
                         attention_call(text_of(attention, spelling)));
    }
  }
  Call linear = attention_call(linear_attention);
  for (auto& [name, array] : linear.inputs)
    array = Array::integers(DType::bf16, array.shape, -1, 1, name[0]);
  calls.emplace_back("linear attention", linear);
  return calls;
}

TEST_CASE("each spelling computes what the interpreter makes of its text", "[slow]") {
  std::vector<Case> cases;
  for (const auto& [name, call] : all_calls()) {
    cases.push_back(
        {name, [call](Backend::Kind) {
           const auto [output, expected] = *run(Runtime({.interpret = true}), call).begin();
           const double tolerance = expected.dtype == DType::bf16 ? 0x1p-6 : 0;
           return Problem{call, [=](const Arrays& got) {
                            return mismatch(got.at(output), expected.values, tolerance, tolerance);
                          }};
         }});
  }
  CHECK(failures_in(cases, 8) == 0);
}

TEST_CASE("no spelling spills, or has its wgmma serialized", "[no-device][slow]") {
  if (const std::string why = why_no_nvrtc(); !why.empty()) SKIP_TEST(why);
  const TemporaryFolder cache;
  const Runtime runtime({.cache_dir = cache.path()});
  for (const auto& [name, call] : all_calls()) {
    INFO(name);
    std::map<std::string, Tensor> tensors;
    std::vector<Argument> arguments;
    for (const Arrays* arrays : {&call.inputs, &call.outputs}) {
      for (const auto& [key, array] : *arrays) {
        const Tensor tensor(nullptr, array.dtype, array.shape, Device::cuda());
        arguments.emplace_back(key, tensors.emplace(key, tensor).first->second);
      }
    }
    for (const auto& [key, value] : call.scalars) arguments.emplace_back(key, value);
    const Kernel kernel = runtime.parse(call.kernel);
    const auto built = runtime::precompile(kernel, arguments, "sm_90a", true);
    const codegen::Resources resources =
        built.at(0).grids.at(0).resources.value_or(codegen::Resources{});
    CHECK(resources.registers > 0);
    CHECK(resources.spill_bytes == 0);
    CHECK(resources.serialization == "");
  }
}

}  // namespace
}  // namespace kiln::test::spellings
