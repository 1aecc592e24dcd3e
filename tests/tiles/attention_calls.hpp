// Calls of attention, made from a choice for each of its options.
#pragma once

#include <string>
#include <vector>

#include "tests/support/backend.hpp"
#include "tests/tiles/call.hpp"
#include "tests/tiles/covering.hpp"

namespace kiln::test {

namespace option {
// clang-format off
enum AttentionOption : std::uint8_t {
  dims, bias, batching, layout, window, dtype, causal, mask, slopes, bias_dtype, softcap, decode,
  lse, lengths, heads, scale, dropout, deterministic
};
// clang-format on
}  // namespace option

/// The names of each option's values. A name with two numbers gives sizes: of q and k, of k and v,
/// or of a window's sides. Letters say which axes a bias or a mask has in full.
using AttentionOptions = std::vector<std::vector<std::string>>;

bool are_compatible(const AttentionOptions& options, Choice a, Choice b);
std::vector<Row> rows_covering(const AttentionOptions& options);
std::string name_of(const AttentionOptions& options, const Row& row);
/// A forward call, at a size that suits the kind of back end.
Call call_of(const AttentionOptions& options, const Row& row, Backend::Kind kind);

}  // namespace kiln::test
