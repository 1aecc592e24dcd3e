// Each pass of the GPU's scheduler, by the operations that it leaves.
#include <fmt/format.h>

#include "tests/support/catch.hpp"
#include "tests/tiles/scheduling.hpp"
#include "tests/tiles/spellings.hpp"

namespace kiln::test::schedule_passes_test {
namespace {

using spellings::attention, spellings::product;

/// `lines` follow 64 rows `r` and 64 columns `c`.
std::string in_grid(const std::string& lines, const std::string& schedule = "") {
  return fmt::format(R"(kernel k(a: bf16[m, w], b: bf16[m, w], y: out f32[m, w], n: i32) {{
    grid p in m {} {{ let r, c = p * 64 + row_index(64), column_index(64)
    {} }} }})",
                     schedule, lines);
}

std::string after(std::string_view pass, const std::string& text, const std::string& names,
                  int sm = 90) {
  return Scheduled(text, sm, pass).outline(names);
}

TEST_CASE("select_instructions chooses for each dot by its shape and the target", "[no-device]") {
  const auto chosen = [](int rows, int columns, int sm, const std::string& schedule = "") {
    const std::string lines =
        fmt::format("let i, j = row_index({}), column_index({}); y[i, j] = dot(a[i, c], b[r, j])",
                    rows, columns);
    return Scheduled(in_grid(lines, schedule), sm).report().dots.at(0);
  };
  CHECK_THAT(chosen(128, 64, 90), contains("128 x 64 x 64 by wgmma, 8 x 1 warps"));
  CHECK_THAT(chosen(128, 64, 86), contains("128 x 64 x 64 by mma.sync"));
  CHECK_THAT(chosen(64, 128, 90, "schedule warps = 8"), contains("by wgmma, 4 x 2 warps"));
  CHECK_THAT(chosen(8, 64, 90), contains("by wgmma, transposed"));
  CHECK_THAT(chosen(64, 8, 90), contains("64 x 8 x 64 by wgmma"));
  CHECK_THAT(chosen(1, 64, 90), contains("by fma"));
  CHECK(after("select_instructions", attention, "transpose dot") == "for { dot dot }");
}

TEST_CASE("remark_on_spellings names what no later pass can mend", "[no-device]") {
  const auto remarks = [](const std::string& body) {
    const std::string lines =
        "var s, next = f32(0), b[r, c]; for j in 0..n { let t = a[r, c + j * 64]; " + body +
        " } y[r, c] = s";
    return Scheduled(in_grid(lines), 90, "remark_on_spellings").remarks();
  };
  CHECK(remarks("s += select(c + j < r, dot(t, t), 0)") == "");
  CHECK(remarks("s += select((c + j) % 3 < r, dot(t, t), 0)") ==
        "3: this mask is applied to every tile: its indices' ranges do not decide it\n");
  CHECK(remarks("s += dot(f32(t), f32(t))") ==
        "3: this 'dot' is slower than it need be: its factors are widened to f32\n");
  CHECK(remarks("s += dot(t, next); next = b[r, c + j * 64]") ==
        "3: 'b' reaches its 'dot' through registers: it is loaded an iteration early\n");
}

TEST_CASE("stage_loads turns the loads of factors into copies", "[no-device]") {
  CHECK(after("stage_loads", product, "read copy load_shared dot") == "for { copy:a copy:b dot }");
  const std::string decoded = in_grid(R"(var s = f32(0)
    for j in 0..n { s = dot(a[r, c + j * 64] * 2, b[r, c + j * 64], s) } y[r, c] = s + f32(a[r, c]))");
  CHECK(after("stage_loads", decoded, "read copy load_shared dot") ==
        "for { copy:a load_shared:a copy:b dot } copy:a load_shared:a");
}

TEST_CASE("assign_layouts spreads a dot's layout, and coalesces without one", "[no-device]") {
  const auto layouts = [](const std::string& text) {
    return fmt::format("{}",
                       fmt::join(Scheduled(text, 90, "assign_layouts").report().layouts, "; "));
  };
  CHECK(layouts(attention) == "mma, 8 x 1 warps");
  CHECK(layouts(in_grid("y[r, c] = f32(a[r, c])")) == "blocked, 16 x 8 threads, vectors of 8");
}

TEST_CASE("a tile of positions is worked out anew at each use, unless that is dear",
          "[no-device]") {
  const auto is_kept = [](const std::string& index) {
    const Scheduled scheduled(in_grid("y[r, c] = f32(" + index + ")"), 90, "select_instructions");
    bool is_found = false;
    walk(scheduled.grid().program(), [&](const ir::Op& op) {
      is_found |= !op.results.empty() && scheduled.grid().is_in_registers(op.result());
    });
    return is_found;
  };
  CHECK_FALSE(is_kept("(r - c) / n"));
  CHECK(is_kept("f32(r - c) / f32(n)"));
  CHECK(is_kept("i32(f32(r - c) * 0.3)"));
}

TEST_CASE("drop_private_barriers spares an update whose elements each have one thread",
          "[no-device]") {
  const auto accesses = [](std::string_view pass, const std::string& value) {
    return after(pass,
                 fmt::format(R"(kernel k(x: inout f32[m, w]) {{
      grid p in m {{ let r, c = p * 64 + row_index(64), column_index(64); x[r, c] = {} }} }})",
                             value),
                 "read barrier write");
  };
  CHECK(accesses("assign_layouts", "x[r, c] * 2") == "read:x barrier write:x barrier");
  CHECK(accesses("drop_private_barriers", "x[r, c] * 2") == "read:x write:x");
  CHECK(accesses("drop_private_barriers", "x[r, 63 - c]") == "read:x barrier write:x barrier");
}

TEST_CASE("convert_layouts brings each operand to where its user needs it", "[no-device]") {
  const auto moves = [](const std::string& value) {
    return after("convert_layouts", in_grid("let s = dot(a[r, c], b[r, c]); y[r, c] = " + value),
                 "dot convert store_shared load_shared row_sum combine");
  };
  CHECK(moves("dot(bf16(s), b[r, c])") == "dot convert dot");
  CHECK_THAT(moves("dot(a[r, c], bf16(s))"), contains("store_shared"));
  CHECK(moves("s + row_sum(s)") == "dot row_sum combine:add");
}

TEST_CASE("defer_reductions combines a loop's total once, unless the loop reads it",
          "[no-device]") {
  CHECK(after("defer_reductions", attention, "combine") == "for { combine:max } combine:add");
  const std::string reading = in_grid(R"(var total = f32(0)
    for j in 0..n { total += row_sum(f32(a[r, c + j * 64])); y[r, j] = total })");
  CHECK(after("defer_reductions", reading, "combine") == "for { combine:add }");
}

TEST_CASE("skip_idle_rows rescales an accumulator only after a vote", "[no-device]") {
  CHECK_THAT(after("defer_reductions", attention, "vote multiply dot"), contains("multiply dot }"));
  CHECK_THAT(after("skip_idle_rows", attention, "vote multiply dot"),
             contains("vote if { multiply } dot }"));
}

TEST_CASE("skip_idle_rows votes on a narrower condition only under the wider one's vote",
          "[no-device]") {
  const auto votes = [](const std::string& condition) {
    return after("skip_idle_rows",
                 in_grid(fmt::format(R"(var top, s = f32(0), f32(0)
      for j in 0..n {{
        let scores = dot(a[r, c], b[r, c + j * 64]); let highest = row_max(scores)
        let rises = highest > top + 4
        top = select(rises, highest, top)
        s += select({} and top > 100, -scores, scores)
      }} y[r, c] = s)",
                                     condition)),
                 "vote negate");
  };
  CHECK(votes("rises") == "for { vote if { vote if { negate } } }");
  CHECK(votes("top < 200") == "for { vote vote if { negate } }");
}

TEST_CASE("store_by_tma sends a box through shared memory, behind a fence", "[no-device]") {
  const auto stores = [](const std::string& index, int sm) {
    return after("store_by_tma", in_grid("y[" + index + "] = dot(a[r, c], b[r, c])"),
                 "write wait_stores store_shared fence store_async", sm);
  };
  CHECK(stores("r, c", 90) == "wait_stores store_shared:y fence store_async:y");
  CHECK(stores("r * 2, c", 90) == "write:y");
  CHECK(stores("r, c", 86) == "write:y");
}

TEST_CASE("sink_to_users moves arithmetic next to its one user", "[no-device]") {
  const std::string text = in_grid(R"(let s = dot(a[r, c], b[r, c]); let late = -s
    y[r, c] = dot(b[r, c], a[r, c]) * late)");
  CHECK(after("convert_layouts", text, "dot negate") == "dot negate dot");
  CHECK(after("sink_to_users", text, "dot negate") == "dot dot negate");
}

TEST_CASE("dots that add to each other start together, after their factors", "[no-device]") {
  const std::string text = in_grid(R"(let s = dot(a[r, c], b[r, c] * 2)
    y[r, c] = dot(b[r, c + 64], a[r, c + 64] * 3, s))");
  CHECK(after("convert_layouts", text, "store_shared dot").ends_with("dot store_shared:tile dot"));
  CHECK(after("start_dots", text, "mma_start mma_wait") ==
        "consumers { mma_start mma_start mma_wait:0 }");
}

TEST_CASE("factors that loops do not change are made once, and many wait in shared memory",
          "[no-device]") {
  const auto outline = [](int depth) {
    const std::string lines = fmt::format(R"(let x = a[r, column_index({0})]; var s = f32(0)
      for i in 0..n {{ for j in 0..n {{
        let left = x * 2; s = dot(left, b[(i + j) * 64 + row_index({0}), c], s) }} }}
      y[r, c] = s)",
                                          depth);
    return after("convert_layouts", in_grid(lines), "store_shared dot");
  };
  CHECK(outline(64) == "for { for { dot } }");
  CHECK(outline(192) == "store_shared:left for { for { dot } }");
}

TEST_CASE("a tile that reaches a dot through a mask is fetched ahead, once", "[no-device]") {
  const std::string text = in_grid(R"(var o = f32(0)
    for j in 0..n {
      var s = dot(a[r, c], b[r, c + j * 64]) * f32(n) + f32(a[r, c + j * 64 + 64])
      if j == n - 1 { s = select(c < n, s, 0) }
      o = dot(bf16(s), b[r, c + j * 64 + 128], o)
    } y[r, c] = o)");
  CHECK(after("stage_loads", text, "read load_shared") == "for { load_shared:a }");
}

TEST_CASE("an occupancy divides shared memory, and gives way where it cannot", "[no-device]") {
  const auto scheduled = [](int depth, int occupancy) {
    const std::string lines = fmt::format(R"(var s = f32(0)
      for j in 0..n {{ s = dot(a[r, j * {0} + column_index({0})], b[j * {0} + row_index({0}), c], s) }}
      y[r, c] = s)",
                                          depth);
    return Scheduled(in_grid(lines, fmt::format("schedule occupancy = {}", occupancy)));
  };
  CHECK(scheduled(64, 1).grid().shared_bytes > 56 * 1024);
  CHECK(scheduled(64, 4).grid().shared_bytes <= 56 * 1024);
  CHECK(scheduled(64, 4).grid().even_registers() == 64);
  CHECK(scheduled(64, 9).grid().occupancy() == 4);
  CHECK(scheduled(256, 4).grid().occupancy() == 3);
  CHECK_THAT(scheduled(256, 4).remarks(), contains("no room for an occupancy of 4"));
}

TEST_CASE("place_waits brackets each slot's readers", "[no-device]") {
  CHECK(after("place_waits", attention, "wait dot release") ==
        "wait:q for { wait:k dot release:k wait:v dot release:v } release:q");
}

TEST_CASE("specialize_warps leaves each role its own work", "[no-device]") {
  CHECK(after("specialize_warps", product, "acquire copy wait dot release") ==
        "loader { for { acquire:a copy:a acquire:b copy:b } } "
        "consumers { for { wait:a wait:b dot release:a release:b } }");
}

/// A loop of dots, for j in 0..`end`.
std::string summing(const std::string& end, const std::string& schedule = "",
                    const std::string& guard = "true") {
  return in_grid(fmt::format(R"(var s = f32(0)
    for j in 0..{} {{ if {} {{ s += dot(a[r, c + j * 64], b[row_index(64), c + j * 64]) }} }} y[r, c] = s)",
                             end, guard),
                 schedule);
}

TEST_CASE("specialize_warps balances programs whose dots differ, unless told", "[no-device]") {
  const auto is_balanced = [](const std::string& text, int sm = 90) {
    return Scheduled(text, sm, "specialize_warps").grid().is_balanced();
  };
  CHECK_FALSE(is_balanced(summing("n")));
  CHECK_FALSE(is_balanced(summing("n", "", "j % 3 != 1")));
  CHECK(is_balanced(summing("p")));
  CHECK(is_balanced(summing("n", "", "a[p, j] > 0")));
  CHECK(is_balanced(summing("n", "schedule balanced = true")));
  CHECK_FALSE(is_balanced(summing("p", "schedule balanced = false")));
  CHECK_FALSE(is_balanced(summing("p"), 86));
}

TEST_CASE("multicast_loads branches to a shared copy, and drains its rings at the end",
          "[no-device]") {
  const std::string text = summing("n", "schedule multicast = true, stages = 2");
  const Scheduled paired(text, 90, "multicast_loads");
  CHECK(paired.grid().cluster == 2);
  CHECK(paired.outline("acquire copy") ==
        "loader { for { acquire:a if { copy:a } else { copy:a } "
        "acquire:b if { copy:b } else { copy:b } } acquire:a acquire:a acquire:b acquire:b }");
  CHECK_THAT(paired.text(), contains("from TMA with multicast"));
  CHECK(Scheduled(summing("n")).grid().cluster == 1);
  CHECK(Scheduled(text, 86).grid().cluster == 1);
}

TEST_CASE("multicast_loads says why it pairs no programs", "[no-device]") {
  const Scheduled uneven(summing("p", "schedule multicast = true, balanced = false"));
  CHECK(uneven.grid().cluster == 1);
  CHECK(uneven.remarks() ==
        "2: this grid multicasts nothing: its programs differ in their loops\n");
  CHECK_THAT(Scheduled(summing("n", "schedule multicast = true, persistent = false")).remarks(),
             contains("its blocks do not take programs in turn"));
}

TEST_CASE("split_long_sums cuts a loop that accumulates into laps", "[no-device]") {
  CHECK(after("split_long_sums", product, "set_aside dot add_aside") ==
        "consumers { for { set_aside for { dot } } add_aside }");
}

TEST_CASE("unswitch_loops takes a branch that never changes out of a loop", "[no-device]") {
  const std::string text = in_grid(R"(var s = f32(0)
    for j in 0..n { s = dot(a[r, c + j * 64], b[r, c], s); if n > 3 { s = -s } } y[r, c] = s)");
  CHECK(after("specialize_warps", text, "dot negate") == "consumers { for { dot if { negate } } }");
  CHECK(after("unswitch_loops", text, "dot negate") ==
        "consumers { if { for { dot negate } } else { for { dot } } }");
}

TEST_CASE("prefetch_loads starts a later iteration's copies before it computes", "[no-device]") {
  const std::string text = in_grid(R"(var s = f32(0)
    for j in 0..i32(4) { s = dot(a[r, c + j * 64], b[r, c + j * 64], s) } y[r, c] = s)",
                                   "schedule stages = 3");
  CHECK(after("prefetch_loads", text, "copy commit_copies wait_copies barrier dot", 86) ==
        "consumers { for { if { copy:a copy:b } commit_copies } "
        "for { wait_copies:1 barrier if { copy:a copy:b } commit_copies dot } }");
}

TEST_CASE("delay_dots runs the last dot an iteration late, unless told not to", "[no-device]") {
  const std::string names = "dot take_turn pass_turn row_max";
  CHECK_THAT(after("delay_dots", attention, names),
             contains("dot row_max for { take_turn dot dot pass_turn row_max } dot"));
  std::string in_order = attention;
  in_order.insert(in_order.find("128) {") + 4, " schedule overlap = false");
  CHECK_THAT(after("delay_dots", in_order, names), contains("for { dot row_max dot }"));
}

TEST_CASE("start_dots waits as late as it can, and releases after the wait", "[no-device]") {
  CHECK_THAT(after("start_dots", product, "dot mma_start mma_wait release"),
             contains("for { mma_start mma_wait:1 if { release:a release:b } } mma_wait:0"));
  CHECK_THAT(after("start_dots", attention, "mma_start mma_wait release row_max"),
             contains("mma_start mma_start mma_wait:1 release:k row_max mma_wait:0 release:v"));
}

TEST_CASE("place_barriers parts the writers of a buffer from its readers", "[no-device]") {
  const std::string text = in_grid("y[r, c] = transpose(f32(a[r, c]))");
  CHECK_THAT(after("place_barriers", text, "acquire wait barrier store_shared load_shared"),
             contains(" barrier load_shared") && !contains("wait") && !contains("acquire"));
}

TEST_CASE("allocate_shared_memory overlays buffers that are never live together", "[no-device]") {
  const auto bytes = [](const std::string& lines) {
    return Scheduled(in_grid(lines), 86).grid().shared_bytes;
  };
  const std::string first = "y[r, c] = dot(a[r, c], b[r, c])\n";
  CHECK(bytes(first) >= 2 * 64 * 64 * 2);
  CHECK(bytes(first + "y[r, c + 64] = dot(a[r, c + 64], b[r, c + 64])") == bytes(first));
  CHECK(bytes("let kept = a[r, c]; y[r, c] = dot(kept, b[r, c]) * dot(a[r, c + 64], b[r, c + 64])"
              "; y[r, c + 64] = dot(kept, kept)") > bytes(first));
}

TEST_CASE("scratch whose rows are a multiple of 16 bytes is loaded by TMA", "[no-device]") {
  const Scheduled scheduled(R"(kernel k(a: bf16[m, w], y: out f32[64, 64]) {
    scratch t: bf16[m, ceil_div(w, 64) * 64]
    grid p in 1 { let r, c = row_index(64), column_index(64); t[r, c] = a[r, c] }
    grid p in 1 { let r, c = row_index(64), column_index(64); y[r, c] = dot(t[r, c], t[r, c]) } })");
  CHECK(scheduled.report().back_end == "TMA and wgmma");
  CHECK(scheduled.remarks() == "");
}

TEST_CASE("a load whose alignment is in doubt gets a warning, which a require ends",
          "[no-device]") {
  std::string text = in_grid("y[r, c] = dot(a[r, n + c], b[r, c])");
  const Scheduled doubtful(text);
  CHECK(doubtful.remarks() ==
        "3: 'a' is loaded an element at a time: its first column is not known to be a multiple "
        "of 8\n");
  CHECK(doubtful.grid().remarks.at(0).is_warning);
  text.insert(text.find("grid"), "require n % 8 == 0, \"'n' must be a multiple of 8\"\n");
  CHECK(Scheduled(text).remarks() == "");
}

}  // namespace
}  // namespace kiln::test::schedule_passes_test
