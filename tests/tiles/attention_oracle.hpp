// Attention as a textbook has it: all the scores of a query, their softmax, and a weighted sum.
#pragma once

#include "tests/tiles/call.hpp"

namespace kiln::test {

struct Attended {
  std::vector<double> o, lse;
  /// dq, dk, dv, d_bias and d_sinks, if the call has an input `d_o`.
  std::map<std::string, std::vector<double>> gradients;
};

/// Rounds the result of each step to `precision`, as a program of tensor operations would.
Attended plain_attention(const Call& call, DType precision);

}  // namespace kiln::test
