#include "tests/scheduled/calls.hpp"

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <utility>

#include "kiln/sparse.hpp"
#include "tests/tiles/attention.hpp"

namespace kiln::test {
namespace {

constexpr DType bf16 = DType::bf16;
constexpr DType f32 = DType::f32;

Array unwritten(DType dtype, const Sizes& shape) { return Array::filled(dtype, shape, NAN); }

Array array_of(const sparse::Table& table) {
  return {DType::i32, table.shape, {table.values.begin(), table.values.end()}};
}

Call matmul_call(DType dtype, std::int64_t m, std::int64_t k, std::int64_t n,
                 Layout layout = Layout::dense) {
  return {
      "matmul",
      {{"a", Array::normal(dtype, {m, k}, 1)}, {"b", Array::normal(dtype, {k, n}, 2).in(layout)}},
      {{"c", unwritten(dtype, {m, n})}}};
}

Call with(Call call, const Arrays& inputs, const std::map<std::string, Value>& scalars = {}) {
  for (const auto& [name, array] : inputs) call.inputs[name] = array;
  for (const auto& [name, value] : scalars) call.scalars[name] = value;
  return call;
}

Call backward_of(Call call) {
  ask_for_lse(call);
  call.inputs.merge(run(reference_runtime(), call));
  call.inputs["d_o"] = Array::normal(bf16, call.inputs.at("o").shape, 11);
  call.kernel = "attention_backward";
  call.outputs.clear();
  for (const std::string name : {"q", "k", "v"})
    call.outputs["d" + name] = unwritten(bf16, call.inputs.at(name).shape);
  return call;
}

void add_attention(NamedCalls& calls) {
  const Call plain = attention_call(bf16, {.q_len = 270, .k_len = 400, .dim = 64});
  const Call causal =
      with(attention_call(bf16, {.q_len = 270, .k_len = 270, .dim = 128}), {}, {{"causal", true}});
  const Call small = attention_call(bf16, {.q_len = 150, .k_len = 260, .dim = 64});
  calls["attention"] = plain;
  calls["causal attention"] = causal;
  calls["attention in f32"] = attention_call(f32, {.q_len = 70, .k_len = 100, .dim = 40});
  calls["attention with a bias and a window"] =
      with(small, {{"bias", Array::normal(bf16, {1, 1, 150, 260}, 4)}}, {{"window_left", 70}});
  calls["packed attention"] = with(small, {{"q_offsets", {DType::i32, {3}, {0, 20, 150}}},
                                           {"k_offsets", {DType::i32, {3}, {0, 77, 260}}}});
  const Call decoding =
      attention_call(bf16, {.heads = 4, .q_len = 2, .k_len = 600, .dim = 128, .kv_heads = 1});
  calls["decoding"] = decoding;
  calls["paged decoding"] =
      with(decoding, {{"k", Array::normal(bf16, {30, 1, 16, 128}, 5)},
                      {"v", Array::normal(bf16, {30, 1, 16, 128}, 6)},
                      {"pages", Array::integers(DType::i32, {1, 25}, 0, 29, 7)},
                      {"k_lengths", {DType::i32, {1}, {390}}}});
  const Arrays pool{{"k", Array::normal(bf16, {3, 1, 260, 64}, 5)},
                    {"v", Array::normal(bf16, {3, 1, 260, 64}, 6)}};
  calls["attention to a padded row"] = with(with(small, pool),
                                            {{"k_lengths", {DType::i32, {1}, {230}}},
                                             {"k_rows", {DType::i32, {1}, {2}}},
                                             {"k_starts", {DType::i32, {1}, {37}}}},
                                            {{"causal", true}});
  calls["packed attention to pages"] =
      with(with(small, pool), {{"q_offsets", {DType::i32, {3}, {0, 20, 140}}},
                               {"k_offsets", {DType::i32, {3}, {0, 77, 400}}},
                               {"packed_pages", {DType::i32, {2, 2}, {1, -1, 2, 0}}}});
  Array live = Array::integers(DType::f64, {1, 5, 9}, 0, 1, 8);
  const auto [groups, units] =
      sparse::Layout({live.values.data(), DType::f64, live.shape}, 32).for_attention();
  const Call blocks =
      with(small, {{"block_groups", array_of(groups)}, {"block_units", array_of(units)}});
  calls["sparse attention"] = blocks;

  calls["attention backward"] = backward_of(small);
  calls["deterministic attention backward"] =
      with(calls["attention backward"], {}, {{"deterministic", true}});
  calls["causal attention backward"] = backward_of(causal);
  calls["attention backward with split queries"] = backward_of(
      attention_call(bf16, {.heads = 3, .q_len = 350, .k_len = 40, .dim = 16, .kv_heads = 1}));
  for (const auto& [dim, v_dim] : {std::pair(96, 96), {192, 128}, {256, 256}, {320, 320}}) {
    calls["attention backward of " + std::to_string(dim)] =
        backward_of(attention_call(bf16, {.q_len = 70, .k_len = 100, .dim = dim, .v_dim = v_dim}));
  }
  calls["sparse attention backward"] = backward_of(blocks);
}

void add_rotations(NamedCalls& calls) {
  for (const auto& [dim, pairs] : {std::pair(128, 64), {80, 16}, {512, 256}}) {
    const Arrays tables{{"cos", Array::normal(bf16, {40, pairs}, 1)},
                        {"sin", Array::normal(bf16, {40, pairs}, 2)}};
    const Array q = Array::normal(bf16, {2, 9, 3, dim}, 3);
    const Array cache = Array::normal(bf16, {8, 7, 1, dim}, 4);
    const std::string size = " of " + std::to_string(dim);
    calls["rotary in place" + size] = {"rotary", tables, {{"y", q}}, {{"start", 5}}};
    calls["interleaved rotary" + size] =
        with({"rotary", tables, {{"y", unwritten(bf16, q.shape)}}},
             {{"x", q}, {"starts", {DType::i32, {2}, {31, 2}}}}, {{"interleaved", true}});
    calls["kv_append" + size] = with({"kv_append",
                                      tables,
                                      {{"k_cache", cache},
                                       {"v_cache", cache},
                                       {"new_lengths", Array::filled(DType::i32, {2}, 0)},
                                       {"rotated_q", unwritten(bf16, q.shape)}}},
                                     {{"q", q},
                                      {"k", Array::normal(bf16, {2, 9, 1, dim}, 5)},
                                      {"v", Array::normal(bf16, {2, 9, 1, dim}, 6)},
                                      {"k_lengths", {DType::i32, {2}, {12, 0}}},
                                      {"pages", {DType::i32, {2, 3}, {5, 0, 7, 3, 1, -1}}}});
  }
}

void add_sparse(NamedCalls& calls) {
  Array live = Array::integers(DType::f64, {1, 3, 6}, 0, 1, 8);
  const auto [starts, blocks] =
      sparse::Layout({live.values.data(), DType::f64, live.shape}, 64).for_stored_blocks();
  const Sizes stored{1, blocks.shape[0], 64, 64};
  const Arrays tables{{"starts", array_of(starts)}, {"blocks", array_of(blocks)}};
  calls["sparse_sdd"] = {"sparse_sdd",
                         {{"a", Array::normal(bf16, {1, 1, 192, 136}, 1)},
                          {"b", Array::normal(bf16, {1, 1, 384, 136}, 2)},
                          {"blocks", array_of(blocks)}},
                         {{"c", unwritten(bf16, stored)}}};
  calls["sparse_dsd"] =
      with({"sparse_dsd",
            {{"a", Array::normal(bf16, stored, 1)}, {"b", Array::normal(bf16, {1, 1, 384, 72}, 2)}},
            {{"c", unwritten(bf16, {1, 1, 192, 72})}}},
           tables);
  calls["sparse_softmax"] = with(
      {"sparse_softmax", {{"x", Array::normal(bf16, stored, 1)}}, {{"y", unwritten(bf16, stored)}}},
      tables);
}

/// Small values, for kernels that do not keep their sums or exponents in range.
Array scaled(Array array, double factor) {
  for (double& value : array.values) value = rounded(value * factor, array.dtype);
  return array;
}

NamedCalls users_calls_by_file() {
  NamedCalls calls;
  const Call attend = attention_call(bf16, {.q_len = 390, .k_len = 390, .dim = 64});
  calls["flash"] = with(attend, {}, {{"scale", 0.125}});
  Array documents = Array::filled(DType::i32, {1, 390}, 1);
  std::fill_n(documents.values.begin(), 140, 0);
  calls["doc_attention"] = with(calls["flash"], {{"doc", documents}});
  calls["gated_linear_attention"] =
      with(attention_call(bf16, {.q_len = 150, .k_len = 150, .dim = 128}),
           {{"g", scaled(Array::integers(f32, {1, 1, 150, 128}, -2, 0, 4), 0x1p-6)}});
  calls["linear"] = {
      "",
      {{"x", Array::normal(bf16, {136, 328}, 1)}, {"w", Array::normal(bf16, {264, 328}, 2)}},
      {{"y", unwritten(bf16, {136, 264})}}};
  calls["int4_gemm"] = {"",
                        {{"x", Array::normal(bf16, {12, 640}, 1)},
                         {"w", Array::integers(DType::i32, {80, 136}, 0, (1 << 30) - 1, 2)},
                         {"scales", Array::normal(bf16, {5, 136}, 3)}},
                        {{"y", unwritten(bf16, {12, 136})}}};
  calls["transpose"] = {
      "", {{"x", Array::normal(bf16, {72, 136}, 1)}}, {{"y", unwritten(bf16, {136, 72})}}};
  calls["embedding_backward"] = {"",
                                 {{"dy", Array::normal(bf16, {9, 1200}, 1)},
                                  {"ids", Array::integers(DType::i64, {9}, 0, 4, 2)}},
                                 {{"dw", Array::filled(f32, {5, 1200}, 0)}}};
  calls["cross_entropy"] = {
      "",
      {{"target", Array::integers(DType::i64, {3}, 0, 4999, 2)}},
      {{"x", Array::normal(bf16, {3, 5000}, 1)}, {"loss", unwritten(f32, {3})}},
      {{"scale", 1.0}}};
  calls["scratch_rows"] = {
      "", {{"a", Array::normal(bf16, {64, 64}, 1)}}, {{"c", unwritten(f32, {64, 64})}}};
  calls["wide_accumulator"] = {"",
                               {{"q", scaled(Array::normal(bf16, {1, 64, 576}, 1), 0x1p-4)},
                                {"kv", Array::normal(bf16, {1, 192, 576}, 2)}},
                               {{"o", unwritten(bf16, {1, 64, 512})}}};
  return calls;
}

}  // namespace

const NamedCalls& library_calls() {
  static const NamedCalls all = [] {
    NamedCalls calls{
        {"matmul", matmul_call(bf16, 136, 2056, 72)},
        {"matmul with a bias",
         with(matmul_call(DType::f16, 70, 136, 72), {{"bias", Array::normal(DType::f16, {72}, 3)}},
              {{"activation", 2}})},
        {"matmul of a misaligned tensor", matmul_call(bf16, 70, 2056, 72, Layout::misaligned)},
        {"matmul of a long sum", with(matmul_call(DType::f16, 8, 33000, 8), {}, {{"tiling", 0}})},
        {"matmul in f32", matmul_call(f32, 70, 168, 72)},
        {"softmax",
         {"softmax",
          {{"x", Array::normal(bf16, {3, 2504}, 1)}},
          {{"y", unwritten(bf16, {3, 2504})}}}}};
    add_attention(calls);
    add_rotations(calls);
    add_sparse(calls);
    return calls;
  }();
  return all;
}

const NamedCalls& users_calls() {
  static const NamedCalls all = [] {
    NamedCalls calls = users_calls_by_file();
    for (auto& [name, call] : calls) {
      std::ifstream file(std::filesystem::path(KILN_BENCH_KERNELS) / (name + ".kiln"));
      call.kernel.assign(std::istreambuf_iterator<char>(file), {});
    }
    return calls;
  }();
  return all;
}

}  // namespace kiln::test
