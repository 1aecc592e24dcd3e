// The passes that lead to canonical form, each on one store, which is read back as an expression.
#include <fmt/ranges.h>

#include "ir/passes/definitions.hpp"
#include "ir/passes/index_analysis.hpp"
#include "ir/passes/pipeline.hpp"
#include "tests/ir/fixture.hpp"

namespace kiln::test::canonical_form_test {
namespace {

using ir::Kernel, ir::Opcode;

/// A call with aligned tensors, on a GPU.
ir::Specialization call_of(const Kernel& kernel) {
  ir::Specialization call = plain_call(kernel);
  for (std::size_t i = 0; i < call.arguments.size(); ++i)
    call.arguments[i].has_unit_stride = call.arguments[i].is_aligned =
        kernel.parameters[i].rank() > 1;
  call.sm = 90;
  return call;
}

/// `lines` follow 8 rows `r`, 8 columns `c`, tiles `t` and `u`, and their product `d`.
Kernel in_grid(const std::string& lines, const std::string& preamble = "") {
  const Kernel kernel = parse(fmt::format(
      R"(kernel k(x: f32[m, w], y: out f32[m, w], z: out bf16[m, w], a: f32, n: i32) {{ {}
        grid p in 4 {{ let r, c = p * 8 + row_index(8), column_index(8)
        let t, u = x[r, c], x[r + 32, c] let d = dot(t, u) {} }} }})",
      preamble, lines));
  return tidy(with_shapes(kernel, call_of(kernel)));
}

std::string expression_of(const Kernel& kernel, const ir::Definitions& definitions, ir::Value value,
                          bool is_nested = false) {
  const ir::Definitions::Definition& made = definitions[value];
  const std::string& name = kernel.values[value].name;
  if (made.code == Opcode::constant) return made.literal.to_string();
  if (name.size() == 1 || made.code == Opcode::branch) return name;
  const ir::OpcodeInfo& row = info(made.code);
  const bool is_operator =
      row.notation == ir::Notation::infix || row.notation == ir::Notation::prefix;
  std::vector<std::string> parts;
  parts.reserve(made.operands.size());
  for (const ir::Value operand : made.operands)
    parts.push_back(expression_of(kernel, definitions, operand, is_operator));
  if (made.code == Opcode::load)
    return fmt::format("{}[{}]", kernel.parameters[made.parameter].name, fmt::join(parts, ", "));
  if (!is_operator) {
    return fmt::format("{}({})",
                       made.code == Opcode::cast ? name_of(kernel.dtype(value)) : row.name,
                       fmt::join(parts, ", "));
  }
  const std::string text =
      fmt::format("{}{} {}", parts.size() > 1 ? parts[0] + " " : "", row.spelling, parts.back());
  return is_nested ? "(" + text + ")" : text;
}

/// What the last store stores. Values whose names have one letter stand for themselves, and a
/// load's mask is its last index.
std::string stored_by(Kernel kernel) {
  kernel = tidy(std::move(kernel));
  verify(kernel);
  verify_shapes(kernel);
  ir::Value value = ir::no_value;
  walk(kernel.body, [&](const ir::Op& op) {
    if (op.code == Opcode::store) value = op.operands.back();
  });
  return expression_of(kernel, ir::Definitions(kernel), value);
}

Kernel canonical(const Kernel& kernel) { return tidy(canonicalize(kernel, call_of(kernel))); }
Kernel storing(const std::string& value, const std::string& preamble = "") {
  return in_grid("y[r, c] = " + value, preamble);
}

/// Rows of an expression, and of what `pass` must make of it.
template <typename Pass>
void check_rewrites(const Pass& pass,
                    const std::vector<std::pair<std::string, std::string>>& rows) {
  for (const auto& [before, after] : rows) {
    INFO(before);
    CHECK(stored_by(pass(storing(before))) == after);
  }
}

TEST_CASE("arithmetic has one order, and a sum with a dot is its addend") {
  check_rewrites(canonical, {{"2 * (a * t)", "(t * a) * 2.0"},
                             {"f32(c << 3)", "f32(c * 8)"},
                             {"-u + t", "t - u"},
                             {"t * broadcast(a, 8, 8)", "t * a"},
                             {"f32(i32(i64(c)))", "f32(c)"},
                             {"f32(bf16(t))", "f32(bf16(t))"},
                             {"t * a + dot(u, t)", "dot(u, t, t * a)"},
                             {"fma(t, a, dot(u, t))", "dot(u, t, t * a)"},
                             {"t + (dot(u, t) + dot(u, u))", "dot(u, u, dot(u, t, t))"},
                             {"t - dot(u, t)", "0.0 - dot(u, t, - t)"},
                             {"(d + t) * d", "d * (t + d)"}});
}

TEST_CASE("a dot that is smaller than its sum takes no addend") {
  check_rewrites(canonical, {{"fma(x[r, 0], x[0, c], dot(t, x[r, 1]))",
                              "fma(x[r, 0], x[0, c], dot(t, x[r, 1], 0.0))"}});
}

TEST_CASE("a mask has one direction, and holds for what is kept") {
  check_rewrites(
      canonical,
      {{"select(c > r, a, t)", "select(c <= r, t, a)"},
       {"select(not (c > r or c >= n), t, a)", "select((c <= r) and (c < n), t, a)"},
       {"select((c > r) == false, t, a)", "select(c <= r, t, a)"},
       {"select(select(c > r, false, c < n), t, a)", "select((c <= r) and (c < n), t, a)"},
       {"select(c < min(r, n), t, a)", "select((c < r) and (c < n), t, a)"},
       {"select(abs(r - c) < n, t, a)", "select(((r - c) < n) and ((- (r - c)) < n), t, a)"},
       {"select(abs(r - c / n) < n, t, a)", "select(abs(r - (c / n)) < n, t, a)"},
       {"select(c > r, t - a, t)", "select(c <= r, t, t - a)"},
       {"d + (1 - f32(c <= r)) * -8", "select(c <= r, d, d + -8.0)"}});
}

TEST_CASE("a NaN and the sign of a zero keep masks as they are") {
  check_rewrites(canonical, {{"select(t > a, 0, u)", "select(a < t, 0.0, u)"},
                             {"f32(not (t > a))", "f32(not (a < t))"},
                             {"t + select(c <= r, a, 0)", "t + select(c <= r, a, 0.0)"}});
}

TEST_CASE("a comparison from outside the grid is negated correctly") {
  CHECK(stored_by(canonical(storing("select(is_many, a, t)", "let is_many = n > 5"))) ==
        "select(n <= 5, t, a)");
}

TEST_CASE("a condition whose parts double at each level is looked into once") {
  const std::string doubled = "var ok = n > p " + repeat("ok = ok and ok ", 64);
  CHECK_THAT(body_of(canonical(in_grid(doubled + "y[r, c] = f32(not ok)"))), contains("not ok"));
}

TEST_CASE("only data is transposed") {
  check_rewrites(canonical,
                 {{"f32(transpose(c * 2))", "f32(row_index(8) * 2)"},
                  {"transpose(transpose(t))", "t"},
                  {"transpose(dot(u, transpose(t)))", "dot(t, transpose(u), 0.0)"},
                  {"dot(t, x[c, row_index(8)])", "dot(t, transpose(x[row_index(8), c]), 0.0)"}});
}

TEST_CASE("an index that a loop advances evenly is worked out from the loop's index") {
  const auto index_in = [](const std::string& step) {
    return stored_by(
        expose_indices(in_grid("var at = c; for j in 0..n { y[r, c] = f32(at); " + step + " }")));
  };
  CHECK(index_in("at += 8") == "f32(c + (j * 8))");
  CHECK(index_in("at = n + at - 1") == "f32(c + (j * (n - 1)))");
  CHECK(index_in("at += r") == "f32(broadcast(c, 8, 8) + (j * r))");
  CHECK(index_in("at = 8 - at") == "f32(at)");
}

TEST_CASE("loops and branches pass on no tile of indices where a scalar or a select will do") {
  const auto passes_tile = [](const std::string& lines) {
    const Kernel kernel = tidy(expose_indices(in_grid("var at = c; " + lines + "; y[r, at] = t")));
    verify_shapes(kernel);
    return contains(kernel.body.ops.back(), [&](const ir::Op& op) {
      return !op.blocks.empty() && kernel.shape_of_all(op.results).is_tile();
    });
  };
  CHECK_FALSE(passes_tile("for j in 0..n { if j > p { at += j } else { at = 3 + at - n } }"));
  CHECK_FALSE(passes_tile("if n > p { at *= 2 }"));
  CHECK(passes_tile("for j in 0..n { at = j - at }"));
}

TEST_CASE("an if around a loop's body becomes its bounds, unless other iterations do something") {
  const auto keeps_branch = [](const std::string& body) {
    const Kernel kernel = in_grid("var s = t; for j in 0..n { " + body + " }; y[r, c] = s");
    const Kernel narrowed = tidy(narrow_loops(canonical(kernel), call_of(kernel)));
    return body_of(narrowed).find("if ") != std::string::npos;
  };
  CHECK_FALSE(keeps_branch("if j <= p { s *= u }"));
  CHECK_FALSE(keeps_branch("if j > p and j % 8 == 0 { s *= u }"));
  CHECK(keeps_branch("if j <= p { s *= u } else { s = -s }"));
  CHECK(keeps_branch("if j <= p { s *= u }; s += t"));
  CHECK(keeps_branch("if j <= p { s *= u }; z[r, j] = 1"));
  // The product may wrap round.
  CHECK(keeps_branch("if j * 8 <= p { s *= u }"));
}

Kernel with_simple_indices(const Kernel& kernel) {
  return canonical(tidy(simplify_indices(canonical(kernel), call_of(kernel))));
}

TEST_CASE("indices are i32 where they fit, and lose what their ranges decide") {
  check_rewrites(with_simple_indices, {{"f32(i64(r) * 4 < i64(n))", "f32((r * 4) < n)"},
                                       {"f32(max(r, 0) % 32)", "f32(r)"},
                                       {"select(c < 8, t, a)", "t"},
                                       {"f32(c | p * 8)", "f32(c + (p * 8))"},
                                       {"f32(c | p * 4)", "f32(c | (p * 4))"},
                                       {"f32(r % 31)", "f32(r % 31)"},
                                       {"f32(i64(r) * i64(n))", "f32(i64(r) * i64(n))"},
                                       {"f32(u32(c) - 1)", "f32(u32(c) - 1)"}});
}

TEST_CASE("what is not negative is divided by shifting, and a small integer is not rounded") {
  check_rewrites(with_simple_indices, {{"f32(r / 8)", "f32(r >> 3)"},
                                       {"f32(r % 8)", "f32(r & 7)"},
                                       {"f32((r - 1) / 8)", "f32((r - 1) / 8)"},
                                       {"f32(bf16(f32(r * 8)))", "f32(r * 8)"},
                                       {"f32(bf16(f32(r * 9)))", "f32(bf16(f32(r * 9)))"}});
}

TEST_CASE("a mask that repeats a tensor's bounds is dropped, and no other") {
  check_rewrites(with_simple_indices,
                 {{"x[r, c where r < i32(m) and i64(c) <= w - 1]", "x[r, c]"},
                  {"x[r, c + 8 where c < i32(w) - 8 and r < n]", "x[r, c + 8, r < n]"},
                  {"select(r < i32(m), t, 0)", "t"},
                  {"select(r < i32(m), t, -0.0)", "select(r < i32(m), t, -0.0)"},
                  {"x[r, c where r < i32(m) - 1]", "x[r, c, r < (i32(m) - 1)]"},
                  {"x[r, c where r < i32(w)]", "x[r, c, r < i32(w)]"},
                  // The sum on the right wraps round for the largest m.
                  {"x[r, c where r + 9 < i32(m) + 9]", "x[r, c, (r + 9) < (i32(m) + 9)]"}});
}

Kernel without_clamps(const Kernel& kernel) {
  return drop_clamps(canonical(kernel), call_of(kernel));
}

TEST_CASE("a clamp is dropped if it changes only what is not stored") {
  check_rewrites(without_clamps, {{"dot(x[r % i32(m), c], u)", "dot(x[r, c], u, 0.0)"},
                                  {"row_sum(x[min(r, i32(m) - 1), c])", "row_sum(x[r, c])"},
                                  {"dot(u, x[r % i32(m), c])", "dot(u, x[r % i32(m), c], 0.0)"},
                                  {"column_sum(x[r % i32(m), c])", "column_sum(x[r % i32(m), c])"},
                                  {"transpose(x[r % i32(m), c])", "transpose(x[r % i32(m), c])"},
                                  {"x[r % i32(w), c]", "x[r % i32(w), c]"},
                                  {"x[min(r, i32(m) - 2), c]", "x[min(r, i32(m) - 2), c]"}});
}

TEST_CASE("a clamp stays if a later iteration, or another store, needs what it changes") {
  for (const std::string lines :
       {"var last = t; for j in 0..n { let at = r - j; y[at, c] = last; last = x[at % i32(m), c] }",
        "let v = x[r % i32(m), c]; y[r, c] = v; z[r - 8, c] = bf16(v)"}) {
    CHECK_THAT(body_of(without_clamps(in_grid(lines))), contains(" % "));
  }
}

Kernel reassociated(const Kernel& kernel) { return reassociate(canonical(kernel)); }

TEST_CASE("a positive factor of a product passes a mask and a maximum, and ends in one fma") {
  check_rewrites(reassociated,
                 {{"row_max(select(c < n, d * 3, -inf))", "row_max(select(c < n, d, -inf)) * 3.0"},
                  {"fma(select(c < n, d * 3, -inf), 2, t)", "fma(select(c < n, d, -inf), 6.0, t)"},
                  {"d * a + t", "fma(d, a, t)"}});
}

TEST_CASE("a factor stays where moving it could change more than rounding") {
  const std::string value = GENERATE("row_max(d * a)", "row_max(d * -2)", "select(c < n, d * 2, 1)",
                                     "select(c < n, d * a, -inf)", "d * 3 - t", "t * 3 + u");
  // A `require` never changes rounding.
  const Kernel kernel = storing(value, R"(require a > 0, "positive")");
  CHECK(stored_by(reassociated(kernel)) == stored_by(canonical(kernel)));
}

/// `lines` follow a 16-bit product `h`.
Kernel after_halves(const std::string& lines) {
  return canonical(in_grid("let h = dot(bf16(t), bf16(u)) " + lines));
}

TEST_CASE("a scaled product is divided by a scalar in two products, however small that is") {
  const auto quotient = [](const std::string& value) {
    const Kernel kernel = choose_approximations(after_halves("y[r, c] = " + value), true);
    return stored_by(reassociate(tidy(kernel)));
  };
  CHECK(quotient("h * 3 / a") == fmt::format("(h * (3.0 * {0})) * (1.0 / (a * {0}))",
                                             "select(abs(a) < 1.1754944e-38, 16777216.0, 1.0)"));
  CHECK(quotient("h * 3 / t") == "fast_divide(h * 3.0, t)");
}

TEST_CASE("a constant factor joins a product's scale, through a mask and a maximum") {
  CHECK(stored_by(fold_factors(after_halves(
            "let v1 = select(c <= r, h * a, -8); y[r, c] = (v1 - row_max(v1)) * 1.5"))) ==
        "select(c <= r, h * (a * 1.5), -12.0) - row_max(select(c <= r, h * (a * 1.5), -12.0))");
}

TEST_CASE("a running maximum takes on the factor, and other users get it scaled back") {
  const Kernel folded = fold_factors(after_halves(R"(var top = f32(-inf)
    for j in 0..n { top = max(top, row_max(h * a)); z[r, c] = bf16((h * a - top) * 2) }
    y[r, c] = top)"));
  CHECK(stored_by(folded) == "top * 0.5");
  CHECK_THAT(body_of(tidy(folded)), contains("= a * "));
}

TEST_CASE("a factor stays outside where a term or a user could tell") {
  const Kernel kernel = after_halves(GENERATE(
      "y[r, c] = (h * a - row_max(t)) * 1.5", "y[r, c] = (h * a - 1) * 1000",
      "y[r, c] = (d * a - 1) * 1.5", "y[r, c] = (h * a - 1) * 1.5 + h * a",
      "y[r, c] = select(c < n, h * a, -3e38) * 1.5", "y[r, c] = (h * 3 + f32(c < n) * a) * 1.5",
      "let top = max(row_max(h * a), -1e30); y[r, c] = select(top == -1e30, "
      "0, (h * a - top) * 1.5)"));
  CHECK(body_of(tidy(fold_factors(kernel))) == body_of(kernel));
}

TEST_CASE("a function is approximate only for a 16-bit product or a 16-bit result") {
  const auto is_approximate = [](const std::string& lines) {
    return body_of(tidy(choose_approximations(in_grid(lines), true))).find("fast_") !=
           std::string::npos;
  };
  for (const std::string function : {"exp({})", "log({})", "tanh({})", "sigmoid({})", "{} / u"}) {
    INFO(function);
    const auto of = [&](const char* x) { return fmt::format(fmt::runtime(function), x); };
    CHECK(is_approximate("y[r, c] = " + of("dot(bf16(t), bf16(u))")));
    CHECK(is_approximate("z[r, c] = bf16(2 * " + of("t") + ")"));
    CHECK_FALSE(is_approximate("y[r, c] = " + of("d")));
    CHECK_FALSE(is_approximate("let v = " + of("t") + "; y[r, c], z[r, c] = v, bf16(v)"));
  }
  CHECK_FALSE(is_approximate("z[r, c] = bf16(floor(t / u))"));
}

/// What is known about `index`, after `lines`.
ir::IndexFacts facts_of(const std::string& index, const std::string& lines = "",
                        const std::string& preamble = "") {
  const Kernel kernel = canonical(in_grid(fmt::format("{} y[{}, 0] = 1", lines, index), preamble));
  const ir::Value value = kernel.body.ops.back().blocks[0].ops.back().operands[0];
  return ir::IndexAnalysis(kernel, call_of(kernel))[value];
}

TEST_CASE("the index analysis finds ranges, steps and divisors") {
  const ir::IndexFacts tile = facts_of("r * 3 - c");
  CHECK((tile.range == ir::Interval{-7, 93} && tile.down.is(3) && tile.across.is(-1)));
  CHECK(facts_of("i32(r < 32 and m > 0) + i32(c > 7)").range == ir::Interval{1, 1});
  CHECK(facts_of("(p << 3) | c").across.is(1));
  CHECK(facts_of("r / 4").down.counts_groups);
  CHECK(facts_of("column_index(32) % i32(w)").across.length == 8);
  CHECK(facts_of("n + c", "", R"(require n % 6 == 0 and n % 4 == 0, "n")").across.divisor == 12);
  CHECK(facts_of("at", "var at = i32(64); for j in 0..n { if j > p { at += 16 } }").divisor() ==
        16);
  CHECK(facts_of("at", "var at, by = i32(0), i32(0); for j in 0..n { at += by; by += 4 }")
            .divisor() == 4);
}

TEST_CASE("an index has steps only if any of its elements can be worked out alone") {
  const std::string carried =
      "var s = t; for j in 0..n { s *= u }; let one = 1 + i32(u8(s)) / 256;";
  CHECK_FALSE(facts_of("c * one", carried).across.is(1));
  CHECK_FALSE(facts_of("c / (one * 8)", carried).across.is(0));
}

TEST_CASE("the index analysis allows for wrapping round and for negative numbers") {
  CHECK(facts_of("n + c").may_wrap);
  CHECK_FALSE(facts_of("n * 8 + c").may_wrap);
  CHECK(facts_of("n * 24").divisor() == 8);
  CHECK_FALSE(facts_of("i64(n + c)").is_affine());
  CHECK(facts_of("u32(r / 4) - 1").may_wrap);
  // Division rounds toward zero, so the groups below zero are not aligned.
  CHECK(facts_of("(r - 16) / 4").down.length == 1);
  CHECK(facts_of("(r - 16) % 4").down.length == 1);
  CHECK(facts_of("(r - 16) >> 2").down.length == 4);
}

}  // namespace
}  // namespace kiln::test::canonical_form_test
