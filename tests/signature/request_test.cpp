#include "src/signature/request.hpp"

#include <set>

#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "src/signature/difference.hpp"
#include "src/signature/fallback.hpp"
#include "src/signature/key.hpp"
#include "tests/signature/fixture.hpp"

namespace kiln::test::request_test {
namespace {

using Lines = std::set<std::string>;

const ir::Kernel& ir_of(const Kernel& kernel) { return runtime::Access::of(kernel).ir(); }

ir::Specialization bound(const Kernel& kernel, Kernel::ArgumentList arguments) {
  signature::Call call;
  runtime::Access::of(kernel).signature().bind(arguments, signature::Purpose::describe, call);
  return call.groups.front();
}

std::vector<ir::Specialization> read(const Kernel& kernel, std::string_view words) {
  return signature::from_words(ir_of(kernel), runtime::deploy::split_words(words));
}

Lines lines_of(const Kernel& kernel, const std::vector<ir::Specialization>& all) {
  Lines lines;
  for (const ir::Specialization& each : all) lines.insert(signature::to_words(ir_of(kernel), each));
  return lines;
}

struct Requests : Host {
  Kernel rows = runtime.parse(R"(
    kernel rows<T: f16 | f32>(x: T[m, const w], b: T[m | 1, w | 1]?, y: out T[m, w], by: f32 = 1,
                              const limit: f32?, const few: bool = m <= 8) {
      grid i in m { let c = column_index(w) y[i, c] = select(few, x[i, c], b[i, c]) } })");

  static void check(const Kernel& kernel, Kernel::ArgumentList arguments, std::string_view words) {
    const ir::Specialization specialization = bound(kernel, arguments);
    CHECK(signature::to_words(ir_of(kernel), specialization) == words);
    CHECK((read(kernel, words) == std::vector{specialization}));
  }

  static cache::Key key(const Kernel& kernel, std::string_view words) {
    return signature::key_of(ir_of(kernel), read(kernel, words).at(0), {});
  }

  /// The loss, or -1 where it cannot stand in.
  static int loss(const Kernel& kernel, std::string_view wanted, std::string_view offered) {
    const auto found = signature::stand_in(ir_of(kernel), read(kernel, wanted).at(0),
                                           key(kernel, wanted), key(kernel, offered));
    if (found) CHECK((found->specialization == read(kernel, offered).at(0)));
    return found ? found->loss : -1;
  }
};

TEST_CASE_METHOD(Requests, "a call's words give its specialization back") {
  const Tensor p = f32({6, 8}), half = tensor(DType::bf16, {6, 8});
  check(lion, {p, half, f32({6, 8}), 0.1}, " p=f32 g=bf16 m=f32");
  check(lion,
        {std::vector{p},
         std::vector{half.with_strides({1, 6})},
         std::vector{f32({6, 8})},
         0.1,
         {"seed", 3}},
        " p=f32 g=bf16 m=f32 seed=0 strided2 list");
  const auto on_gpu = [&](const std::vector<std::int64_t>& shape) {
    return tensor(DType::f32, shape, Device::cuda());
  };
  check(lion, {on_gpu({4}), on_gpu({4}), on_gpu({4}), on_gpu({})}, " p=f32 g=f32 m=f32 lr=f32[]");

  check(rows, {f32({9, 8}), std::nullopt, f32({9, 8})}, " x=f32 y=f32 few=false w=8");
  check(rows, {f32({2, 3}).with_strides({1, 2}), f32({1, 3}), f32({2, 3}), {"limit", -0.0}},
        " x=f32:unit-stride:transposed b=f32:unit-stride:one-row y=f32:unit-stride limit=-0.0"
        " few=true w=3");
  check(rows, {f32({2, 8}).with_strides({0, 2}), std::nullopt, f32({2, 8})},
        " x=f32:strided y=f32 few=true w=8");
  Tensor nan = f32({});
  first_of<std::uint32_t>(nan) = 0xffc00123;
  check(rows, {f32({0, 0}), f32({1, 1}), f32({0, 0}), {"limit", nan}},
        " x=f32:unit-stride b=f32:unit-stride:one-row:one-column y=f32:unit-stride"
        " limit=nan(0xffc00123) few=true w=0");
}

TEST_CASE_METHOD(Requests, "alternatives multiply out, and a name repeats a choice") {
  CHECK(lines_of(lion, read(lion, "P = float16 | torch.bfloat16 G=P m=np.float32 single|list")) ==
        Lines{" p=f16 g=f16 m=f32", " p=f16 g=f16 m=f32 list", " p=bf16 g=bf16 m=f32",
              " p=bf16 g=bf16 m=f32 list"});
  CHECK(lines_of(rows, read(rows, "T=f16 w=8|4 limit=none|1")) ==
        Lines{" x=f16 y=f16 few=false w=8", " x=f16 y=f16 limit=1.0 few=false w=8",
              " x=f16:unit-stride y=f16:unit-stride few=false w=4",
              " x=f16:unit-stride y=f16:unit-stride limit=1.0 few=false w=4"});
}

TEST_CASE_METHOD(Requests, "the arguments of the command line are words too") {
  CHECK(lines_of(lion, read(lion, "'p=f32[4097, 1024]' 'g=bf16[p]' 'm=[p]:0' lr=1e-4")) ==
        Lines{" p=f32 g=bf16 m=f32"});
  CHECK(lines_of(rows, read(rows, "x=f32[4,16]:0..1 b=f32[1,16]")) ==
        Lines{" x=f32 b=f32:unit-stride:one-row y=f32 few=true w=16"});
}

TEST_CASE_METHOD(Requests, "a tensor that may repeat is aligned only if it is large") {
  const Lines aligned{" x=f32 b=f32:aligned y=f32 few=false w=256"};
  CHECK(lines_of(rows, read(rows, "x=f32[256,256] b=f32[256,256]")) == aligned);
  CHECK(lines_of(rows, read(rows, "T=f32 w=256 b=f32:aligned")) == aligned);
  CHECK(lines_of(rows, read(rows, "x=f32[255,256] b=f32[255,256]")) ==
        Lines{" x=f32 b=f32:unit-stride y=f32 few=false w=256"});
  CHECK_THROWS_WITH(read(rows, "T=f32 w=256 b=f32:aligned:one-row"), contains("stands alone"));
}

TEST_CASE_METHOD(Requests, "wrong words are refused with the cause") {
  for (const auto& [words, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"w=8", "'x' needs a dtype, as in x=f16 or T=f16"},
           {"T=f32", "'w' is compiled in, so it needs a size"},
           {"T=f64 w=8", "f16 or f32"},
           {"T=float w=8", "a dtype is bool, i8"},
           {"T=f16,f32 w=8", "write alternatives with '|'"},
           {"T=f16 x=f32 w=8", "its type T is given as f16"},
           {"T=f32 w=8 w=8", "'w' is given twice"},
           {"T=f32 w=-1", "a size is a whole number"},
           {"T=f32 w=8 limt=1", "did you mean 'limit'?"},
           {"T=f32 w=8 few=2", "argument 'few' must be a bool"},
           {"T=f32 w=8 x=none", "'x'"},
           {"w=8 x=[y] y=[x]", "the name in it has no tensor"},
           {"w=8 x=f32:one-row", "that axis cannot repeat"},
           {"w=8 x=f32:fast", "after ':' write"},
           {"T=f32 w=8 list", "'list' needs a [*n] or each parameter"},
           {"T=f32 w=8 lists", "is neither NAME=VALUE nor single"},
           {"a=|||||||||0 b=|||||||||0 c=|||||||||0 d=|||||||||0 e=|0",
            "more than 10000 requests"}}) {
    CAPTURE(words);
    CHECK_THAT(message_of<ArgumentError>([&, &given = words] { read(rows, given); }),
               contains(cause));
  }
}

TEST_CASE_METHOD(Requests, "fallbacks are the other lengths and the general layouts") {
  CHECK(lines_of(rows, signature::with_fallbacks(ir_of(rows), read(rows, "T=f32 w=8").at(0))) ==
        Lines{" x=f32 y=f32 few=false w=8", " x=f32 y=f32 few=true w=8",
              " x=f32:strided y=f32:strided few=false w=8",
              " x=f32:strided y=f32:strided few=true w=8"});
  CHECK(lines_of(lion, signature::with_fallbacks(ir_of(lion),
                                                 read(lion, "P=f32 G=P M=P strided2").at(0))) ==
        Lines{" p=f32 g=f32 m=f32", " p=f32 g=f32 m=f32 strided2", " p=f32 g=f32 m=f32 strided16"});
}

TEST_CASE_METHOD(Requests, "only a binary that assumes less stands in") {
  CHECK(loss(rows, "T=f32 w=8", "x=f32:unit-stride w=8") == 1);
  CHECK(loss(rows, "T=f32 w=8", "x=f32:strided y=f32:strided w=8") == 4);
  CHECK(loss(rows, "T=f32 w=8 b=f32:one-row", "T=f32 w=8 b=f32:strided") == 2);
  CHECK(loss(lion, "P=f32 G=P M=P strided2", "P=f32 G=P M=P strided16") == 2);

  CHECK(loss(rows, "x=f32:unit-stride w=8", "T=f32 w=8") == -1);
  CHECK(loss(rows, "T=f32 w=8 b=f32:one-row", "T=f32 w=8 b=f32") == -1);
  CHECK(loss(rows, "T=f32 w=8 b=f32", "T=f32 w=8 b=f32:strided:one-row") == -1);
  CHECK(loss(rows, "T=f32 w=8", "x=f32:strided w=16") == -1);
  CHECK(loss(rows, "T=f32 w=8", "x=f16:strided w=8") == -1);
  CHECK(loss(rows, "T=f32 w=8", "x=f32:strided w=8 few=true") == -1);
  CHECK(loss(lion, "P=f32 G=P M=P strided4", "P=f32 G=P M=P strided2") == -1);
  CHECK(loss(lion, "P=f32 G=P M=P", "P=f32 G=P M=P list") == -1);
}

TEST_CASE_METHOD(Requests, "the nearest key is the one that differs least") {
  const cache::Key wanted = key(lion, "p=bf16 g=f32 m=f32 list");
  signature::Nearest nearest(wanted);
  for (const char* words : {"P=f16 G=P M=P", "P=f32 G=P M=P list", "P=f32 G=P M=P"}) {
    nearest.consider(key(lion, words));
  }
  nearest.consider(wanted);
  CHECK(describe(nearest.differences()) == "p: f32 -> bf16");
}

}  // namespace
}  // namespace kiln::test::request_test
