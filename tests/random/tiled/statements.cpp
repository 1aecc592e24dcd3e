#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "tests/random/tiled/generator.hpp"

namespace kiln::test::tiled {

Generator::Generator(int seed, int least_programs)
    : seed_(seed),
      least_programs_(least_programs),
      dice_(seed),
      variants_(seed + (1 << 20)),
      oddness_(dice_.pick({0, 4, 4, 12, 12, 30, 50})),
      half_(dice_.pick({DType::f16, DType::bf16})) {
  const bool is_small = dice_.one_in(4);
  for (int i = 0; i < 3; ++i) {
    if (is_odd()) {
      sizes_.push_back(dice_.pick({1, 2, 3, 8, 20, 24, 33, 40, 48, 72, 80, 96, 100}));
    } else {
      sizes_.push_back(is_small ? dice_.pick({16, 32, 64}) : dice_.pick({32, 64, 64, 64, 128}));
    }
  }
  if (!is_small) sizes_[0] = dice_.pick({sizes_[0], 64, 128});
}

Sample Generator::generate() {
  axes_ = {{"i", dice_.between(1, 3)}, {"j", dice_.one_in(3) ? 2 : 1}};
  layers_ = (least_programs_ - 1) / (axes_[0].count * axes_[1].count) + 1;
  for (int count = dice_.between(0, 1); count > 0; --count) statement(1);
  if (dice_.one_in(3)) {
    attend();
  } else if (!dice_.one_in(5)) {
    loop(2);
  }
  for (int count = dice_.between(0, 2); count > 0; --count) statement(2);
  for (const Expression& each : std::vector(scope_.variables)) store(each);
  if (call_.outputs.empty()) store(value({sizes_[0], sizes_[1]}, 3));

  call_.scalars = {{"down", axes_[0].count}, {"across", axes_[1].count}, {"one", 1}};
  call_.kernel = fmt::format(
      "kernel random_{}(\n    {},\n    down: i32, across: i32, one: i32) {{\n"
      "  grid {}i in down, j in across{} {{\n{}  }}\n}}\n",
      seed_, fmt::join(parameters_, ",\n    "),
      layers_ > 1 ? fmt::format("z in {}, ", layers_) : "", schedule(), body_);
  return {fmt::format("seed {}", seed_),
          fmt::format("// {} down={} across={} one=1\n{}", fmt::join(arguments_, " "),
                      axes_[0].count, axes_[1].count, call_.kernel),
          call_};
}

std::string Generator::schedule() {
  std::vector<std::string> settings;
  if (dice_.one_in(3)) {
    // Few warps would spill large tiles, which takes the compiler long.
    const int least = std::ranges::max(sizes_) > 64 ? 4 : 1;
    settings.push_back(
        fmt::format("warps = {}", std::max(least, dice_.pick({1, 2, 3, 4, 4, 8, 8, 12, 16}))));
  }
  if (dice_.one_in(2)) settings.push_back(fmt::format("stages = {}", dice_.between(1, 4)));
  for (const char* flag :
       {"overlap", "ping_pong", "persistent", "balanced", "left_in_registers", "multicast"}) {
    if (dice_.one_in(4)) settings.push_back(fmt::format("{} = {}", flag, dice_.one_in(2)));
  }
  return settings.empty() ? "" : fmt::format(" schedule {}", fmt::join(settings, ", "));
}

void Generator::line(const std::string& text) {
  body_ += fmt::format("{:{}}{}\n", "", 2 * indent_, text);
}

Generator::Expression Generator::let(Expression expression) {
  const std::string name = fresh("t");
  line(fmt::format("let {} = {}", name, std::exchange(expression.text, name)));
  scope_.values.push_back(expression);
  return expression;
}

void Generator::statement(int depth) {
  // A kernel can have only so many parameters.
  if (parameters_.size() > 16) return;
  const int choice = dice_.between(0, 9);
  if (choice < 2) {
    let(load(any_shape(), half_));
  } else if (choice < 4) {
    let(value(any_shape(), 2));
  } else if (choice == 4) {
    store(value(any_shape(), 2));
  } else if (choice == 5) {
    add_atomically(value(any_shape(), 2));
  } else if (choice == 6) {
    update_in_place();
  } else if (depth > 0) {
    choice == 7 ? loop(depth) : branch(depth);
  }
}

void Generator::block(const std::string& head, int depth, const std::function<void()>& core,
                      const std::string& opening) {
  const Scope outer = scope_;
  line(head + " {" + opening);
  ++indent_;
  if (dice_.one_in(3)) statement(depth - 1);
  core();
  if (dice_.one_in(5)) statement(depth - 1);
  --indent_;
  line("}");
  scope_ = outer;
}

Generator::Expression Generator::variable(Shape shape) {
  return variable(shape, is_odd() ? DType::i32 : DType::f32);
}

Generator::Expression Generator::variable(Shape shape, DType dtype) {
  Expression start{"0", dtype};
  if (dice_.one_in(4)) start = below(term_bound, repeating(shape, 1));
  const Expression made{fresh("v"), dtype, shape, variable_bound};
  start.text = fmt::format("{}({})", name_of(dtype), start.text);
  line(fmt::format("var {} = {}", made.text, filling(shape, start).text));
  scope_.variables.push_back(made);
  return made;
}

void Generator::update(const Expression& variable) {
  const std::string& name = variable.text;
  const Shape shape = variable.shape;
  const bool takes_dot = variable.dtype == DType::f32 && shape.rows > 1 && shape.columns > 1;
  std::string old = name;
  if (dice_.one_in(3)) {
    const Shape along = is_odd() ? Shape{1, shape.columns} : Shape{shape.rows, 1};
    old = fmt::format("{} * {}", name, let(as(variable.dtype, below(1, value(along, 2)))).text);
  }
  if (takes_dot && dots_ < 4 && !dice_.one_in(6)) {
    const bool is_addend = dice_.one_in(2);
    const std::string product = dot(shape, 3, is_addend ? old : "").text;
    return line(is_addend ? fmt::format("{} = {}", name, product)
                          : fmt::format("{} = {} + {}", name, old, product));
  }
  const std::string term = as(variable.dtype, below(term_bound, repeating(shape, 3))).text;
  const int choice = dice_.between(0, 5);
  if (choice == 0) return line(fmt::format("{} = max({}, {})", name, old, term));
  if (choice > 1) return line(fmt::format("{} = {} + {}", name, old, term));
  line(fmt::format("{} = select({}, {}, {})", name, mask(shape, 2), term, old));
}

void Generator::loop(int depth) {
  if (scope_.loops.size() == 2) return;
  // What a loop uses again and again, such as attention's queries.
  if (dice_.one_in(2)) let(load({sizes_[0], dice_.pick(sizes_)}, half_));
  std::vector<Expression> updated;
  if (dice_.one_in(3))
    updated.push_back(variable(dice_.pick<Shape>({{sizes_[0], 1}, {1, sizes_[1]}, {1, 1}})));
  if (scope_.loops.empty() || scope_.variables.empty()) {
    updated.push_back(variable(dice_.one_in(4) ? any_shape() : Shape{sizes_[0], sizes_[1]}));
    if (dice_.one_in(6)) updated.push_back(variable(any_shape()));
  } else {
    updated.push_back(dice_.pick(scope_.variables));
  }
  repeat(depth, [&] {
    for (const Expression& each : updated) update(each);
    const Expression& a = updated.front();
    const Expression& b = updated.back();
    if (&a != &b && a.shape == b.shape && a.dtype == b.dtype && dice_.one_in(2))
      line(fmt::format("{0}, {1} = {1}, {0}", a.text, b.text));
  });
}

/// The shape of attention's loops, which the scheduler does most for.
void Generator::attend() {
  const int rows = sizes_[0];
  const int keys = dice_.pick(sizes_);
  const Expression queries = let(load({rows, sizes_[2]}, half_));
  const Expression top = variable({rows, 1}, DType::f32);
  const Expression total = variable({rows, 1}, DType::f32);
  const Expression sum = variable({rows, sizes_[1]}, DType::f32);
  const auto core = [&] {
    dots_ += 2;
    const Expression own = dice_.one_in(4) ? factor({sizes_[2], keys}, half_, 1)
                                           : transposed(load({keys, sizes_[2]}, half_));
    Expression scores{fmt::format("dot({}, {})", queries.text, own.text),
                      DType::f32,
                      {rows, keys},
                      queries.bound * own.bound * sizes_[2]};
    if (dice_.one_in(4)) {
      scores.text += " + " + as(DType::f32, below(16, repeating(scores.shape, 1))).text;
      scores.bound += 16;
    }
    if (dice_.one_in(2))
      scores.text = fmt::format("select({}, {}, -9)", mask(scores.shape, 1), scores.text);
    rescale_and_add(let(scores), top, total, sum);
  };
  const auto guarded = [&] { block("if " + condition(), 1, core); };
  if (dice_.one_in(8)) return repeat(1, guarded);
  if (dice_.one_in(6)) return repeat(1, [&] { repeat(1, core); });
  repeat(1, core);
}

void Generator::rescale_and_add(const Expression& scores, const Expression& top,
                                const Expression& total, const Expression& sum) {
  const std::string highest = fmt::format("row_max({})", scores.text);
  const std::string rises = fresh("rises");
  const std::string next = fresh("top");
  const std::string scale = fresh("scale");
  line(fmt::format("let {} = {} > {} + {}", rises, highest, top.text, dice_.pick({0, 8, 40})));
  line(dice_.one_in(2)
           ? fmt::format("let {} = max({}, {})", next, top.text, highest)
           : fmt::format("let {} = select({}, {}, {})", next, rises, highest, top.text));
  line(dice_.one_in(2) ? fmt::format("let {} = select({}, f32(-1), 1)", scale, rises)
                       : fmt::format("let {} = f32(1 - i32({} - {}) % 2 * (i32({} - {}) % 2) * 2)",
                                     scale, next, top.text, next, top.text));
  const Expression weights = let(as(DType::f32, below(5, {fmt::format("{} - {}", scores.text, next),
                                                          DType::f32, scores.shape, 1 << 21})));
  line(fmt::format("{0} = {0} * {1} + row_sum({2})", total.text, scale, weights.text));
  const Expression narrow = as(half_, weights);
  const Expression values = factor({scores.shape.columns, sum.shape.columns}, half_, 1);
  const std::string old = dice_.one_in(4) ? sum.text : fmt::format("{} * {}", sum.text, scale);
  line(fmt::format("{} = dot({}, {}, {})", sum.text, narrow.text, values.text, old));
  line(fmt::format("{} = {}", top.text, next));
  if (!dice_.one_in(4)) return;
  // As the backward pass does for the queries' gradient.
  const Expression other = factor(sum.shape, half_, 1);
  add_atomically({fmt::format("dot(transpose({}), {})", narrow.text, other.text), DType::f32,
                  values.shape, narrow.bound * other.bound * sum.shape.rows});
}

void Generator::repeat(int depth, const std::function<void()>& core) {
  const int most = dice_.between(2, scope_.loops.empty() ? 5 : 3);
  std::string end = dice_.one_in(3) ? std::to_string(most) : fmt::format("one * {}", most);
  if (dice_.one_in(5)) end = fmt::format("min(i + j, {})", most);
  if (is_odd()) end = steered(most + 1).text;
  const std::string first = is_odd() ? dice_.pick({"1", "j", "one"}) : "0";
  const std::string index = fresh("s");
  const Scope outer = scope_;
  Counter step{fmt::format("i32({})", index), most};
  std::string advance;
  std::string opening;
  if (dice_.one_in(8)) {
    step = {fresh("n"), most + 1};
    line(fmt::format("var {} = i32(0)", step.text));
    advance = step.text + " += 1";
  } else if (const int size = dice_.pick(sizes_); size > 1 && dice_.one_in(4)) {
    const bool is_row = dice_.one_in(2);
    const std::string name = fresh("at");
    line(fmt::format("var {} = {}", name, index_tile(size, is_row)));
    scope_.cursors.push_back({is_row ? Shape{size, 1} : Shape{1, size}, {name, most * size}});
    advance = fmt::format("{} += {}", name, size);
  }
  scope_.loops.push_back(step);
  std::string head = fmt::format("for {} in {}..{}", index, first, end);
  if (variants_.one_in(8)) {
    line(fmt::format("var next_{} = i32({})", index, first));
    head = fmt::format("while next_{} < {}", index, end);
    opening = fmt::format(" let {0} = next_{0} next_{0} += 1", index);
  }
  block(
      head, depth,
      [&] {
        core();
        if (!advance.empty()) line(advance);
      },
      opening);
  scope_ = outer;
}

void Generator::branch(int depth) {
  if (scope_.variables.empty()) variable(any_shape());
  const Expression updated = dice_.pick(scope_.variables);
  const auto core = [&] { update(updated); };
  block("if " + condition(), depth, core);
  if (dice_.one_in(2)) return;
  body_.resize(body_.rfind('\n', body_.size() - 2) + 1);
  block("} else", depth, core);
}

void Generator::update_in_place() {
  const Shape shape = any_shape();
  if (!shape.is_tile()) return;
  const std::vector<Subscript> part = own_part(shape);
  const DType dtype = or_quarter(dice_.pick({half_, DType::f32, DType::i32}));
  const std::string tensor = declare(array_for(dtype, part, -3, 3), "inout");
  const std::string element = fmt::format("{}[{}]", tensor, joined(part));
  const Expression old = let({element, dtype, shape, 3});
  Expression next = as(DType::f32, below(term_bound, value(shape, 2)));
  next = {fmt::format("f32({}) + {}", old.text, next.text), DType::f32, shape, next.bound + 3};
  if (shape.rows == shape.columns && dice_.one_in(2)) next = transposed(next);
  line(fmt::format("{} = {}", element, as(dtype, below(3, next)).text));
  if (dice_.one_in(2)) let({element, dtype, shape, 3});
}

}  // namespace kiln::test::tiled
