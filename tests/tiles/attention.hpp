#pragma once

#include <algorithm>
#include <cmath>

#include "tests/tiles/attention_oracle.hpp"
#include "tests/tiles/harness.hpp"

namespace kiln::test {

struct AttentionSizes {
  std::int64_t batch = 1, heads = 1, q_len = 1, k_len = 1, dim = 16;
  std::int64_t kv_heads = heads, v_dim = dim;
};

/// Normal inputs, and an output full of NaN.
inline Call attention_call(DType dtype, const AttentionSizes& n, unsigned seed = 0) {
  return {"attention",
          {{"q", Array::normal(dtype, {n.batch, n.heads, n.q_len, n.dim}, seed + 1)},
           {"k", Array::normal(dtype, {n.batch, n.kv_heads, n.k_len, n.dim}, seed + 2)},
           {"v", Array::normal(dtype, {n.batch, n.kv_heads, n.k_len, n.v_dim}, seed + 3)}},
          {{"o", Array::filled(dtype, {n.batch, n.heads, n.q_len, n.v_dim}, NAN)}}};
}

inline void ask_for_lse(Call& call) {
  const Sizes& q = call.inputs.at("q").shape;
  call.outputs["lse"] = Array::filled(DType::f32, {q[0], q[1], q[2]}, NAN);
}

/// f32 must be within 1e-5 of f64. A 16-bit type may err twice as much as plain attention in that
/// type does, which is the rule of flash-attention's tests.
inline Problem attention_problem(Call call) {
  const DType dtype = call.inputs.at("q").dtype;
  Attended exact = plain_attention(call, DType::f64);
  double allowed = 1e-5;
  double allowed_in_lse = 1e-5;
  if (dtype != DType::f32) {
    const std::vector<double> plain = plain_attention(call, dtype).o;
    for (std::size_t i = 0; i < plain.size(); ++i) {
      allowed = std::max(allowed, 2 * std::abs(plain[i] - exact.o[i]));
    }
    // A GPU's fast_tanh is good to 11 bits.
    if (const auto cap = call.scalars.find("softcap"); cap != call.scalars.end()) {
      allowed_in_lse = std::get<double>(detail::variant_of(cap->second)) * 0x1p-11;
    }
  }
  return {std::move(call), [=, exact = std::move(exact)](const Arrays& got) {
            std::string wrong = mismatch(got.at("o"), exact.o, allowed);
            if (!wrong.empty() || !got.contains("lse")) return wrong;
            wrong = mismatch(got.at("lse"), exact.lse, allowed_in_lse, 1e-6);
            return wrong.empty() ? wrong : "lse: " + wrong;
          }};
}

}  // namespace kiln::test
