// Each test declares what an example takes for granted, includes it, and checks what it did.
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>

#include "kiln/kiln.h"
#include "kiln/kiln.hpp"
#include "kiln/optim.hpp"
#include "kiln/sparse.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test::examples_test {
namespace {

constexpr void* stream = nullptr;

/// A working folder that is also the cache folder.
class Reader {
 public:
  Reader() {
    setenv("KILN_CACHE_DIR", folder_.path().c_str(), 1);
    std::filesystem::current_path(folder_.path());
  }
  ~Reader() { std::filesystem::current_path(before_); }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
  TemporaryFolder folder_;
};

struct Floats {
  explicit Floats(std::initializer_list<std::int64_t> shape, float value = 0)
      : values(Tensor(nullptr, DType::f32, shape).size(), value),
        tensor(values.data(), DType::f32, shape) {}

  std::vector<float> values;
  Tensor tensor;
};

/// Queries of 0 weigh all visible keys alike, and the value of key `j` is `j`.
struct Averaging {
  explicit Averaging(std::int64_t length)
      : zeros({1, 1, length, 1}), values({1, 1, length, 1}), means({1, 1, length, 1}) {
    std::iota(values.values.begin(), values.values.end(), 0.0F);
  }

  Floats zeros, values, means;
  const Runtime runtime;
  const Kernel attention = runtime.kernel("attention");
};

/// One step of Lion from these moves a weight from 1 by the learning rate, against the gradient.
struct LionStep {
  Floats p{{4097, 1024}, 1}, g{{4097, 1024}, 3}, m{{4097, 1024}};

  void check() const {
    CHECK(std::ranges::count(p.values, 1 - 1e-4F) == p.tensor.size());
    CHECK(m.values.back() == 3 * 0.01F);
  }
};

bool is_near(double value, double expected) { return std::abs(value - expected) < 1e-3; }

TEST_CASE_METHOD(Reader, "the README calls axpy") {
  std::filesystem::copy_file(KILN_BLOCKS "/README-1.kiln.inc", "axpy.kiln");
  const Floats ones({3}, 1), fours({3}, 4);
  const Tensor &y = ones.tensor, &x = fours.tensor;
#include "manual/README-1.cpp.inc"
  CHECK(ones.values == std::vector<float>(3, 3));
}

TEST_CASE_METHOD(Reader, "embedding.md steps Lion from C++") {
  const LionStep tensors;
  void *weights = tensors.p.tensor.data(), *gradients = tensors.g.tensor.data();
  void* momentum = tensors.m.tensor.data();
#include "manual/embedding-1.cpp.inc"
  tensors.check();
}

TEST_CASE_METHOD(Reader, "embedding.md steps Lion from C") {
  const LionStep tensors;
  void *weights = tensors.p.tensor.data(), *gradients = tensors.g.tensor.data();
  void* momentum = tensors.m.tensor.data();
#include "manual/embedding-1.c.inc"
  tensors.check();
}

TEST_CASE_METHOD(Reader, "embedding.md steps a list") {
  const Floats weights({5}, 1), gradients({5}, 3), first({5}), second({5});
  const Kernel adamw = Runtime().kernel("adamw");
  const std::vector p{weights.tensor}, g{gradients.tensor}, m{first.tensor}, v{second.tensor};
#include "manual/embedding-2.cpp.inc"
  CHECK(std::abs(weights.values[4] - (1 - 1e-5 - 1e-3)) < 1e-6);
}

TEST_CASE_METHOD(Reader, "attention.md attends over tensors whose heads come last") {
  const Runtime runtime;
  const std::int64_t batch = 1, heads = 2, length = 9, dim = 1;
  using Halves = std::array<std::uint16_t, 18>;
  const auto bf16 = [](float x) { return std::bit_cast<std::uint32_t>(x) >> 16; };
  Halves zeros{}, places{}, means{};
  for (std::size_t i = 0; i < places.size(); ++i) places[i] = bf16(static_cast<float>(i));
  void *queries = &zeros, *keys = &zeros, *values = &places, *output = &means;
#include "manual/attention-1.cpp.inc"
  CHECK(means[16] == bf16(8));
  CHECK(means[17] == bf16(9));
}

TEST_CASE_METHOD(Reader, "attention.md keeps packed sequences apart") {
  const Averaging data(20);
  const Kernel& attention = data.attention;
  const Tensor &q = data.zeros.tensor, &k = q, &v = data.values.tensor, &o = data.means.tensor;
  std::array<std::int32_t, 3> bounds{0, 5, 20};
  void* zero_five_twenty = bounds.data();
#include "manual/attention-2.cpp.inc"
  CHECK(is_near(data.means.values[4], 2));
  CHECK(is_near(data.means.values[19], 12));
}

TEST_CASE_METHOD(Reader, "attention-training.md gives gradients") {
  const Averaging data(10);
  const Runtime& runtime = data.runtime;
  const Kernel& attention = data.attention;
  const Tensor &q = data.zeros.tensor, &k = q, &v = data.values.tensor, &o = data.means.tensor;
  const Floats sums({1, 1, 10}), ones({1, 1, 10, 1}, 1);
  const Floats for_q({1, 1, 10, 1}), for_k({1, 1, 10, 1}), for_v({1, 1, 10, 1});
  const Tensor &lse = sums.tensor, &d_o = ones.tensor;
  const Tensor &dq = for_q.tensor, &dk = for_k.tensor, &dv = for_v.tensor;
#include "manual/attention-training-1.cpp.inc"
  CHECK(is_near(for_v.values[8], 1.0 / 9 + 1.0 / 10));
}

TEST_CASE_METHOD(Reader, "sparse.md attends to the live blocks") {
  const std::int64_t kv_heads = 1, q_len = 2048, k_len = 2048;
  const Averaging data(q_len);
  const Kernel& attention = data.attention;
  const Tensor &q = data.zeros.tensor, &k = q, &v = data.values.tensor, &o = data.means.tensor;
#include "manual/sparse-1.cpp.inc"
  double sum = 0, count = 0;
  for (int column = 0; column < 128; ++column) {
    sum += live[50 * 128 + column] * (column * 16 + 7.5);
    count += live[50 * 128 + column];
  }
  CHECK(count < 8);
  CHECK(is_near(data.means.values[800], sum / count));
}

TEST_CASE_METHOD(Reader, "optimizers.md accumulates a gradient") {
  struct {
    void* take(std::size_t bytes) { return blocks.emplace_back(bytes).data(); }
    std::deque<std::vector<std::byte>> blocks;
  } arena;
  const Runtime runtime;
  const Floats weights({5}, 1), threes({5}, 3);
  const std::vector params{weights.tensor}, gradients{threes.tensor};
#include "manual/optimizers-1.cpp.inc"
  CHECK(*static_cast<const float*>(optimizer.state("multi_steps_acc_grads")[0].data()) == 3);
  CHECK(weights.values[0] == 1);
}

}  // namespace
}  // namespace kiln::test::examples_test
