// Attention on a set of calls in which every option meets every other.
#include <set>

#include "tests/support/catch.hpp"
#include "tests/tiles/attention.hpp"
#include "tests/tiles/attention_calls.hpp"

namespace kiln::test::attention_pairs_test {
namespace {

using Kind = Backend::Kind;
using namespace option;

const AttentionOptions options{
    {"d64/64", "d40/40", "d48/48", "d80/80", "d88/88", "d96/96", "d128/128", "d256/256", "d5/5",
     "d192/72"},
    {"", "bias:1H1K", "bias:1HQK", "bias:B11K", "bias:B1QK", "bias:BHQ1"},
    {"", "k_lengths", "packed", "packed,max_q_len", "pages:16", "pages:7,k_lengths"},
    {"", "interleaved", "sliced", "misaligned", "transposed"},
    {"", "left:70", "right:9", "left:3,right:100"},
    {"f16", "bf16", "f32"},
    {"", "causal", "causal,top_left"},
    {"", "mask:BHQK", "mask:B11K"},
    {"", "slopes", "slopes:batch"},
    {"", "f32-bias"},
    {"", "softcap"},
    {"", "decode"},
    {"", "lse"},
    {"113/203", "128/217", "113/211", "108/256", "256/512", "512/256", "1024/1024", "1023/1024",
     "1024/1023", "2048/2048"},
    {"h2/2", "h4/2", "h3/1"},
    {"", "scale"},
    {""},
    {""}};

const std::vector<Row>& rows() {
  static const std::vector<Row> all = rows_covering(options);
  return all;
}

Case case_of(const Row& row) {
  return {name_of(options, row),
          [row](Kind kind) { return attention_problem(call_of(options, row, kind)); }};
}

TEST_CASE("the calls of attention cover every pair of options that may go together") {
  const int count = static_cast<int>(options.size());
  for (int b = 0; b < count; ++b) {
    for (int a = 0; a < b; ++a) {
      std::set<std::pair<int, int>> allowed;
      std::set<std::pair<int, int>> seen;
      for (int x = 0; x < std::ssize(options[a]); ++x) {
        for (int y = 0; y < std::ssize(options[b]); ++y) {
          if (are_compatible(options, {a, x}, {b, y})) allowed.emplace(x, y);
        }
      }
      for (const Row& row : rows()) seen.emplace(row[a], row[b]);
      CHECK(seen == allowed);
    }
  }
}

TEST_CASE("attention is accurate for every pair of options", "[pairs][slow]") {
  std::vector<Case> cases;
  for (const Row& row : rows()) cases.push_back(case_of(row));
  CHECK(failures_in(cases, 11) == 0);
}

TEST_CASE("attention stays inside its tensors in each layout and way of batching", "[memcheck]") {
  std::vector<Case> cases;
  std::set<std::pair<AttentionOption, int>> seen;
  for (const Row& row : rows()) {
    if (row[lengths] > 3) continue;
    bool is_new = false;
    for (const AttentionOption option : {batching, layout, decode, dtype}) {
      is_new |= seen.emplace(option, row[option]).second;
    }
    if (is_new) cases.push_back(case_of(row));
  }
  CHECK(failures_in(cases) == 0);
}

}  // namespace
}  // namespace kiln::test::attention_pairs_test
