#pragma once

#include <fmt/format.h>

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
/// type does, which is the rule of flash-attention's tests. `lse` may err as much as a score.
inline Problem attention_problem(Call call, double score_error = 0) {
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
            wrong = mismatch(got.at("lse"), exact.lse, allowed_in_lse + score_error, 1e-6);
            return wrong.empty() ? wrong : "lse: " + wrong;
          }};
}

inline Array holding(Array like, std::vector<double> values) {
  for (double& x : values) x = rounded(x, like.dtype);
  like.values = std::move(values);
  return like;
}

/// f32 must be within 1e-5 of f64, or of its largest value. A 16-bit type may err three times as
/// much as the plain chain rule in that type does, which is the rule of flash-attention's tests.
inline Problem gradient_problem(Call call, bool is_deterministic, Backend::Kind kind,
                                const std::string& unwanted = {}) {
  const Array o = call.outputs.at("o");
  const Sizes rows(o.shape.begin(), o.shape.end() - 1);
  call.inputs["d_o"] = Array::normal(o.dtype, o.shape, 11).in(o.layout);
  if (call.outputs.contains("lse")) call.inputs["d_lse"] = Array::normal(DType::f32, rows, 12);
  const Attended exact = plain_attention(call, DType::f64);
  const Attended plain = o.dtype == DType::f32 ? exact : plain_attention(call, o.dtype);

  call.kernel = "attention_backward";
  call.scalars["deterministic"] = is_deterministic;
  call.inputs["o"] = holding(o, exact.o);
  call.inputs["lse"] = holding({DType::f32, rows}, exact.lse);
  call.outputs.clear();
  std::map<std::string, double> allowed;
  for (const auto& [name, gradient] : exact.gradients) {
    if (name == unwanted) continue;
    const bool is_option = name.starts_with("d_");
    const Array& input = call.inputs.at(name.substr(is_option ? 2 : 1));
    call.outputs[name] =
        Array::filled(is_option ? DType::f32 : o.dtype, input.shape, NAN).in(input.layout);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      allowed[name] = std::max({allowed[name], 1e-5 * std::max(1.0, std::abs(gradient[i])),
                                3 * std::abs(plain.gradients.at(name)[i] - gradient[i])});
    }
  }
  const auto judge = [allowed, expected = exact.gradients](const Arrays& got) {
    for (const auto& [name, most] : allowed) {
      const std::string wrong = mismatch(got.at(name), expected.at(name), most);
      if (!wrong.empty()) return fmt::format("{}: {} (allowed {:.3g})", name, wrong, most);
    }
    return std::string();
  };
  return {std::move(call), judge, kind == Backend::Kind::gpu && !is_deterministic ? "dq" : ""};
}

}  // namespace kiln::test
