#include "tests/random/generator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "kiln/detail/code_writer.hpp"
#include "tests/random/expressions.hpp"

namespace kiln::test {
namespace {

Shape no_axes(std::int64_t /*n*/) { return {}; }

class Generator {
 public:
  Generator(std::uint64_t seed, Trial& trial)
      : dice_(seed, seed >= first_seed_with_quarters),
        parameters_(dice_, trial),
        values_(dice_, parameters_) {}

  std::string text() {
    output_ = parameters_.stream(DType::u32, "inout");
    values_.globals.push_back({"n", DType::i64, Reach::member});
    out_.open();
    if (dice_.one_in(4)) out_.line("require n >= 0, \"n is {{}}\", n");
    for (int stages = dice_.pick({1, 1, 1, 2, 2, 3}); stages > 0; --stages) {
      if (dice_.one_in(3)) scalar_code();
      stage(stages > 1);
    }
    if (has_totals_ || dice_.one_in(6)) scalar_code();
    out_.close();
    return fmt::format("{}kernel random{} {}", helper_functions(), parameters_.signature(),
                       out_.take());
  }

 private:
  /// Where the statements that are being written stand.
  struct Place {
    /// The variable into which values are hashed.
    std::string seen;
    /// What the values here, and the conditions around them, may vary with.
    Reach reach = Reach::member, control = Reach::call;
    int depth = 0;
    /// A tensor with an element for each block, if the stage has blocks.
    Variable per_block;
  };

  std::string fresh(std::string_view stem) { return fmt::format("{}{}", stem, names_++); }
  std::string value(DType dtype, Reach reach) {
    values_.may_reduce_blocks = !place_.per_block.text.empty() && place_.control <= Reach::member;
    return values_.make(dtype, reach, dice_.between(1, 3));
  }
  Reach any_reach() {
    const Reach reach =
        dice_.pick({Reach::call, Reach::member, Reach::block, place_.reach, place_.reach});
    return std::min(reach, place_.reach);
  }
  void observe(std::string_view text) {
    out_.line("{0} = {0} * 33 + word({1})", place_.seen, text);
  }

  void scalar_code() {
    place_ = {fresh("seen")};
    out_.line("var {} = u32(0)", place_.seen);
    if (std::exchange(has_totals_, false)) {
      for (const Variable& variable : values_.locals) observe(variable.text);
    }
    statements(dice_.between(0, 3));
    for (Variable& variable : values_.locals) variable.is_assignable = false;
    if (dice_.one_in(2)) counter();
    out_.line("{}[] = {}", parameters_.tensor(DType::u32, "out", true, no_axes), place_.seen);
  }

  void counter() {
    const DType dtype = dice_.dtype(ir::numbers);
    const std::string tensor = parameters_.tensor(dtype, "inout", false, no_axes);
    const std::string count = fresh("count");
    out_.line("let {} = {}[]", count, tensor);
    out_.line("{}[] = {} + {}", tensor, count, value(dtype, Reach::call));
    values_.locals.push_back({count, dtype, Reach::call});
  }

  void stage(bool has_successor) {
    const std::size_t outer = values_.locals.size();
    const std::vector<Variable> scratch =
        has_successor ? declare_scratch() : std::vector<Variable>{};
    const int block = dice_.one_in(2) ? 1 << dice_.between(0, 11) : 0;
    place_ = {fresh("seen"), Reach::element};
    out_.open("each i{} in n{}", block > 0 ? ", b" : "",
              block > 0 ? fmt::format(" by {}", block) : "");
    out_.line("var {} = {}[i]", place_.seen, output_);
    // A stage that never uses its index is free to visit the elements in any order.
    if (dice_.one_in(2)) values_.locals.push_back({"i", DType::i64, Reach::element});
    if (block > 0) enter_blocks(block);
    statements(dice_.between(2, 5));
    for (const Variable& target : scratch) {
      out_.line("{} = {}", target.text, value(target.dtype, Reach::element));
    }
    std::vector<Variable> totals(dice_.pick({0, 0, 1, 2}));
    for (Variable& total : totals) total = reduction();
    out_.line("{}[i] = {}", output_, place_.seen);
    out_.close();
    values_.locals.resize(outer);
    values_.locals.insert(values_.locals.end(), totals.begin(), totals.end());
    for (const Variable& written : scratch) {
      const std::string name = written.text.substr(0, written.text.find('['));
      values_.globals.push_back({name + "[i]", written.dtype, Reach::element});
    }
  }

  std::vector<Variable> declare_scratch() {
    std::vector<Variable> targets(dice_.between(0, 2));
    for (Variable& target : targets) {
      const std::string name = fresh("kept");
      const bool is_stream = parameters_.takes_lists() && dice_.one_in(2);
      target = {name + (is_stream ? "[i]" : "[n - 1 - i]"), dice_.dtype()};
      out_.line("scratch {}: {}[{}n]", name, name_of(target.dtype), is_stream ? "*" : "");
    }
    return targets;
  }

  void enter_blocks(int size) {
    const DType dtype = dice_.dtype();
    const auto blocks = [&](std::int64_t n) { return Shape{(n + size - 1) / size}; };
    place_.per_block = {parameters_.tensor(dtype, "inout", true, blocks) + "[b]", dtype};
    values_.locals.push_back({"b", DType::i64, Reach::block});
    if (dice_.one_in(2)) return;
    out_.line("let old = {}", place_.per_block.text);
    observe("old");
    values_.locals.push_back({"old", dtype, Reach::block});
  }

  Variable reduction() {
    const ir::GlobalReduction how = dice_.pick(ir::global_reductions);
    const Variable total{fresh("total"), dice_.dtype(how.accepts), Reach::call};
    std::string operand = value(total.dtype, Reach::element);
    // One NaN or huge term would hide the order of a sum.
    if (ir::is_float(total.dtype) && !dice_.one_in(4)) {
      operand = fmt::format("clamp(tidy({}), -99, 99)", operand);
    }
    out_.line("reduce {} = {}({})", total.text, how.spelling, operand);
    has_totals_ = true;
    return total;
  }

  void statements(int count) {
    const std::size_t outer = values_.locals.size();
    for (; count > 0; --count) statement();
    for (const Variable& variable : std::span(values_.locals).subspan(outer)) {
      observe(variable.text);
    }
  }

  void statement() {
    const int roll = dice_.between(0, 19);
    if (roll < 5 && place_.depth < 2) return roll < 3 ? branch() : loop();
    if (roll < 9 && assignment()) return;
    if (roll >= 14 && place_.reach == Reach::element) return store();
    if (roll == 13 && dice_.one_in(4)) return debugging();
    declaration(dice_.dtype(), any_reach());
  }

  void declaration(DType dtype, Reach reach) {
    const Variable variable{fresh("v"), dtype, reach, true};
    out_.line("var {} = {}", variable.text, value(dtype, reach));
    values_.locals.push_back(variable);
  }

  bool assignment() {
    std::vector<Variable> targets = values_.locals;
    std::erase_if(targets, [&](const Variable& variable) {
      return !variable.is_assignable || variable.reach < place_.control;
    });
    if (targets.empty()) return false;
    const Variable target = dice_.pick(targets);
    out_.line("{} = {}", target.text, value(target.dtype, target.reach));
    return true;
  }

  void nested(Reach control, const std::vector<Variable>& indices = {}) {
    const Place outer = place_;
    const std::size_t names = values_.locals.size();
    place_.control = std::max(place_.control, control);
    ++place_.depth;
    values_.locals.insert(values_.locals.end(), indices.begin(), indices.end());
    statements(dice_.between(1, 2));
    if (dice_.one_in(2)) assignment();
    values_.locals.resize(names);
    place_ = outer;
  }

  void branch() {
    const Reach reach = any_reach();
    out_.open("if {}", value(DType::boolean, reach));
    nested(reach);
    if (dice_.one_in(2)) {
      out_.reopen("else");
      nested(reach);
    }
    out_.close();
  }

  void loop() {
    const Reach reach = any_reach();
    std::string swap;
    if (dice_.one_in(2)) {
      const Variable pair{{}, dice_.dtype(), std::max({any_reach(), reach, place_.control})};
      declaration(pair.dtype, pair.reach);
      declaration(pair.dtype, pair.reach);
      swap = fmt::format("{0}, {1} = {1}, {0}", values_.locals.rbegin()[0].text,
                         values_.locals.rbegin()[1].text);
    }
    const Variable index{fresh("k"), dice_.dtype(ir::integers), reach};
    const ir::WideInt base =
        dice_.pick({ir::WideInt{0}, std::max<ir::WideInt>(ir::lowest(index.dtype), -2),
                    ir::highest(index.dtype) - 4});
    values_.may_reduce_blocks = false;
    const std::string first = values_.below(2, reach);
    const std::string from = fmt::format("{} + {}({})", base, name_of(index.dtype), first);
    const std::string end =
        fmt::format("{} + {}({})", base, name_of(index.dtype), values_.below(5, reach));
    if (dice_.one_in(4)) {
      out_.line("var next_{0}, end_{0} = {1}, {2}", index.text, from, end);
      out_.open("while next_{0} < end_{0}", index.text);
      out_.line("let {0} = next_{0} next_{0} += 1", index.text);
    } else {
      out_.open("for {} in {}..{}", index.text, from, end);
    }
    nested(reach, {index});
    if (!swap.empty()) out_.line("{}", swap);
    out_.close();
  }

  void store() {
    const DType dtype = dice_.dtype();
    if (!place_.per_block.text.empty() && place_.control <= Reach::member && dice_.one_in(2)) {
      out_.line("{} = {}", place_.per_block.text, value(place_.per_block.dtype, Reach::block));
    } else if (dice_.one_in(5)) {
      const std::string tensor =
          parameters_.tensor(dtype, "inout", true, [](std::int64_t n) { return Shape{n, 3}; });
      const std::string stored = value(dtype, Reach::element);
      out_.line("{}[n - 1 - i, {}] = {}", tensor, values_.below(3, Reach::element), stored);
    } else if (dice_.one_in(6)) {
      const std::string tensor = parameters_.optional_stream(dtype);
      out_.open("if present({})", tensor);
      observe(tensor + "[i]");
      out_.line("{}[i] = {}", tensor, value(dtype, Reach::element));
      out_.close();
    } else if (dice_.one_in(3) && !std::exchange(has_type_variable_, true)) {
      const std::string element = parameters_.generic_stream() + "[i]";
      out_.line("{0} = {0} * T({1}) - T(T == f32)", element, value(dtype, Reach::element));
    } else {
      stream_store(dtype);
    }
  }

  void stream_store(DType dtype) {
    const bool is_read = place_.depth > 0 || dice_.one_in(2);
    const std::string element = parameters_.stream(dtype, is_read ? "inout" : "out") + "[i]";
    if (is_read) values_.globals.push_back({element, dtype, Reach::element});
    out_.line("{} = {}", element, value(dtype, Reach::element));
  }

  void debugging() {
    out_.line("assert n >= 0");
    out_.line("if n < 0 {{ print \"{{}}\", {} }}", place_.seen);
  }

  Dice dice_;
  Parameters parameters_;
  Expressions values_;
  detail::CodeWriter out_;
  Place place_;
  std::string output_;
  int names_ = 0;
  bool has_totals_ = false, has_type_variable_ = false;
};

}  // namespace

Trial random_trial(std::uint64_t seed) {
  Trial trial{fmt::format("seed {}", seed)};
  trial.text = Generator(seed, trial).text();
  return trial;
}

}  // namespace kiln::test
