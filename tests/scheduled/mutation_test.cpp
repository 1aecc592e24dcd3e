// What the interpreter reports when a correct schedule is spoiled.
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "codegen/cuda/schedule/editing.hpp"
#include "tests/scheduled/calls.hpp"
#include "tests/support/catch.hpp"
#include "tests/tiles/harness.hpp"
#include "tests/tiles/scheduled_call.hpp"

namespace kiln::test::mutation_test {
namespace {

using codegen::cuda::Buffer;
using codegen::cuda::Grid;
using ir::Op;
using ir::Opcode;

const std::set<Opcode> orderings{Opcode::acquire,  Opcode::wait,        Opcode::release,
                                 Opcode::mma_wait, Opcode::wait_copies, Opcode::wait_stores,
                                 Opcode::fence,    Opcode::barrier};

bool is_ordering(const Grid& grid, const Op& op) {
  // Only a ring's release is an instruction.
  return orderings.contains(op.code) &&
         (op.code != Opcode::release || grid.buffer_of(op.operands[0]).sync == Buffer::Sync::ring);
}

using Choice = std::function<bool(const Op&)>;

/// Removes the first operation that is chosen, and gives it.
std::optional<Op> remove_first(ir::Block& block, const Choice& is_chosen) {
  for (auto op = block.ops.begin(); op != block.ops.end(); ++op) {
    if (is_chosen(*op)) {
      Op removed = std::move(*op);
      block.ops.erase(op);
      return removed;
    }
    for (ir::Block& inner : op->blocks) {
      if (std::optional<Op> removed = remove_first(inner, is_chosen)) return removed;
    }
  }
  return std::nullopt;
}

/// The interpreter's report, or nothing. One block runs all programs, so its rings go round. A
/// kernel may split its work only for many processors, so it runs as for one and as for many.
std::string report_on(const ScheduledCall& scheduled, const std::vector<Grid>& grids,
                      std::uint64_t seed = 0) {
  try {
    for (const int claimed : {1, 64}) {
      static_cast<void>(
          scheduled.run_as(grids, {.processors = 1, .claimed_processors = claimed, .seed = seed}));
    }
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

struct Removals {
  std::set<Opcode> kinds;
  std::string reports;
};

void check_every_removal(const Call& call, const char* target, Removals& tried) {
  const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, target);
  REQUIRE(report_on(scheduled, scheduled.grids()) == "");
  for (std::size_t stage = 0; stage < scheduled.grids().size(); ++stage) {
    for (int number = 0;; ++number) {
      std::vector<Grid> grids = scheduled.grids();
      Grid& grid = grids[stage];
      int seen = 0;
      const std::optional<Op> removed = remove_first(grid.kernel.body, [&](const Op& op) {
        return is_ordering(grid, op) && seen++ == number;
      });
      if (!removed) break;
      tried.kinds.insert(removed->code);
      INFO(fmt::format("on {}, without ordering {}, the '{}' of line {}", target, number,
                       info(removed->code).name, removed->location.line));
      const std::string report = report_on(scheduled, grids, number);
      CHECK_THAT(report, contains("error: "));
      tried.reports += report;
    }
  }
}

/// A kernel on bf16 inputs `a` and `b`, with an f32 output `c`, all of 128 x 320.
/// The grid has two programs, and `r` and `d` index a tile of 64 x 64. `body` starts at line 3.
Call call_with(const std::string& body) {
  const Sizes shape{128, 320};
  return {
      "kernel f(a: bf16[m, n], b: bf16[m, n], c: inout f32[m, n], two: i32) {\n"
      "grid i in two schedule stages = 2 { let r, d = row_index(64), column_index(64)\n" +
          body + "} }",
      {{"a", Array::integers(DType::bf16, shape, -2, 2, 1)},
       {"b", Array::integers(DType::bf16, shape, -2, 2, 2)}},
      {{"c", Array::integers(DType::f32, shape, -2, 2, 3)}},
      {{"two", 2}}};
}

Call product() {
  return call_with(
      "for j in 0..two { var sum = f32(0)\n"
      "for k in 0..two + 3 { sum += dot(a[i * 64 + r, k * 64 + d], b[j * 64 + r, k * 64 + d]) }\n"
      "c[i * 64 + r, j * 64 + d] = sum }");
}

// Each call takes every path of its kernel that an ordering is there for, such as a second lap of a
// long sum.
TEST_CASE("removing any one wait, release, fence or barrier is caught", "[slow]") {
  Removals tried;
  const auto check = [&](const NamedCalls& calls, const char* target,
                         std::initializer_list<const char*> names) {
    for (const char* name : names) {
      INFO(name);
      check_every_removal(calls.at(name), target, tried);
    }
  };
  check(library_calls(), "sm_90a",
        {"matmul", "matmul of a misaligned tensor", "attention", "causal attention",
         "packed attention", "sparse attention", "sparse_sdd", "sparse_dsd"});
  check(users_calls(), "sm_90a",
        {"flash", "doc_attention", "int4_gemm", "linear", "wide_accumulator"});
  check(library_calls(), "sm_86", {"matmul of a long sum"});
  check(users_calls(), "sm_86", {"scratch_rows", "transpose", "gated_linear_attention"});

  const std::map<std::string, Call> own{
      {"a product", product()},
      {"atomic adds of products",
       call_with("for j in 0..two { for k in 0..two + 3 {\n"
                 "atomic_add(c[r, k * 64 + d], dot(a[r, k * 64 + d], b[r, k * 64 + d])) } }")},
      {"a reversal in place",
       call_with("for j in 0..two { c[i * 64 + r, d] = c[i * 64 + 63 - r, d] + 1 }")},
  };
  for (const auto& [name, call] : own) {
    INFO(name);
    for (const char* target : {"sm_86", "sm_90a"}) check_every_removal(call, target, tried);
  }
  Call paired = product();
  paired.kernel.replace(paired.kernel.find("two schedule"), 12,
                        "two + 1 schedule multicast = true,");
  check_every_removal(paired, "sm_90a", tried);
  CHECK(tried.kinds == orderings);
  for (const char* mistake : {"is never released", "before the other block of its cluster",
                              "is still pending when its block ends"}) {
    INFO(mistake);
    CHECK(tried.reports.find(mistake) != std::string::npos);
  }
}

/// The report on `product`, once `spoil` has changed its grid. It must not depend on the seed.
void check_report(const char* target, const std::function<void(Grid&)>& spoil,
                  const std::string& expected) {
  const Call call = product();
  const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, target);
  std::vector<Grid> grids = scheduled.grids();
  spoil(grids[0]);
  for (std::uint64_t seed = 0; seed < 4; ++seed)
    CHECK_THAT(report_on(scheduled, grids, seed), contains(expected));
}

/// Removes every operation of the kind.
auto without(Opcode code) {
  return [code](Grid& grid) {
    while (remove_first(grid.kernel.body, [&](const Op& op) { return op.code == code; })) {
    }
  };
}

template <typename Edit>
auto editing(Opcode code, Edit edit) {
  return [=](Grid& grid) {
    walk(grid.kernel.body, [&](Op& op) {
      if (op.code == code) edit(op);
    });
  };
}

TEST_CASE("a report names the line and the mistake") {
  check_report("sm_90a", without(Opcode::wait),
               ":4:23: error: 'mma_start' reads a slot of 'a' before its wait");
  check_report("sm_90a", without(Opcode::acquire),
               "writes a slot of 'a' before it has been acquired");
  check_report("sm_90a", without(Opcode::release),
               "deadlock: warp 0 of the consumers waits for ever at 'wait'");
  check_report("sm_90a", without(Opcode::mma_wait), "is released while a pending MMA reads it");
  check_report("sm_90a", without(Opcode::fence),
               "no proxy fence on 'c' between the write by 'store_shared' at line 5 and the read "
               "by 'store_async' at line 5");
  check_report("sm_90a", without(Opcode::wait_stores),
               "race on 'c': the write by 'store_shared' at line 5 does not wait for the read by "
               "'store_async' at line 5");
  check_report("sm_86", without(Opcode::commit_copies),
               "does not wait for the write by 'copy' at line 4");
}

TEST_CASE("a wait that leaves too much pending is caught") {
  const auto one_more = [](Op& op) { ++op.attributes.number; };
  check_report("sm_86", editing(Opcode::wait_copies, one_more),
               "does not wait for the write by 'copy'");
  check_report("sm_90a", editing(Opcode::mma_wait, one_more), "while a pending MMA reads it");
}

TEST_CASE("the registers of a pending MMA may not be touched") {
  const auto report_without_waits = [](const std::string& body) {
    const Call call = call_with(body);
    const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, "sm_90a");
    std::vector<Grid> grids = scheduled.grids();
    without(Opcode::mma_wait)(grids[0]);
    without(Opcode::release)(grids[0]);
    return report_on(scheduled, grids);
  };
  CHECK_THAT(report_without_waits("c[i * 64 + r, d] = dot(a[r, d], b[r, d])"),
             contains("reads the result of the MMA at line 3 before its wait"));
  CHECK_THAT(report_without_waits(
                 "var sum = f32(0)\n"
                 "for k in 0..two { sum += dot(abs(a[r, k * 64 + d]), b[r, k * 64 + d]) }\n"
                 "c[i * 64 + r, d] = sum"),
             contains("overwrites the left operand of the MMA at line 4 before its wait"));
}

TEST_CASE("a slot may not be read after its release") {
  const auto release_early = [](Grid& grid) {
    without(Opcode::release)(grid);
    codegen::cuda::for_each_block(grid.kernel.body, [](ir::Block& block) {
      const auto dot = std::ranges::find_if(block.ops, codegen::cuda::is_dot);
      if (dot != block.ops.end()) block.ops.insert(dot, Op{Opcode::release, {dot->operands[1]}});
    });
  };
  for (const char* target : {"sm_86", "sm_90a"})
    check_report(target, release_early, "reads a slot of 'b' after its release");
}

TEST_CASE("buffers that share memory while both are live are caught") {
  const auto overlap = [](Grid& grid) { grid.buffers[1].offset = grid.buffers[0].offset; };
  for (const char* target : {"sm_86", "sm_90a"}) check_report(target, overlap, "race on 'b'");
}

TEST_CASE("what the index analysis claims of an access is checked") {
  const auto widen = [](Op& op) { op.pattern.vector = 128; };
  check_report("sm_86", editing(Opcode::copy, widen), "is said to have aligned vectors");
}

TEST_CASE("TMA goes by a box's corner, and not by its offsets") {
  const Call call = product();
  const ScheduledCall scheduled(kernel_of(reference_runtime(), call), call, "sm_90a");
  std::vector<Grid> grids = scheduled.grids();
  // The two indices of the corner come before the slot.
  editing(Opcode::copy, [](Op& op) { op.operands.end()[-3] = op.operands.end()[-2]; })(grids[0]);
  const Arrays expected = run(reference_runtime(), call);
  CHECK(mismatch(scheduled.run().at("c"), expected.at("c").values) == "");
  CHECK(mismatch(scheduled.run_as(grids).at("c"), expected.at("c").values) != "");
}

}  // namespace
}  // namespace kiln::test::mutation_test
