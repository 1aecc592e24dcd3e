#include "src/optim/pass.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

namespace kiln::optim {
namespace {

/// Where in the nesting a rule stands.
struct Context {
  /// The condition under which it runs.
  std::string runs;
  /// Whether its output is the update. A gate there skips the store, and so moves no memory.
  bool is_last = false;
};

/// An element's value goes from rule to rule as an expression. It is thus computed inside the
/// branch that uses it, where its reads are in flight together with that branch's others.
class PassWriter {
 public:
  PassWriter(const Layout& layout, int pass, detail::CodeWriter& out)
      : layout_(layout),
        pass_(pass),
        is_update_(pass > std::ssize(layout.sums)),
        sums_left_(is_update_ ? -1 : layout.sums[pass - 1]),
        scalars_(out) {}

  void run() {
    // Indents the stage as the kernel's body is.
    body_.open();
    body_.take();
    body_.open("each i in n");
    for (int place = 0; place < sums_left_; ++place) body_.line("var term{} = f32(0)", place);
    if (layout_.usage.rounds_stochastically) draw_noise();
    if (layout_.usage.gives_updates) {
      write(layout_.root, "f32(g[i])", {"true", is_update_});
    } else {
      write_with_loss_scale();
    }
    if (!is_update_) reduce();
    if (is_update_ && layout_.find_state("skipped") != nullptr)
      scalars_.line("skipped[] = {}", fmt::join(skips_, " or "));
    body_.close();
    scalars_.verbatim(body_.take());
    if (!is_update_ && layout_.usage.is_sharded) {
      for (int place = 0; place < layout_.sums[pass_ - 1]; ++place)
        scalars_.line("totals{0}[{1}] = total{0}_{1}", pass_, place);
    }
  }

 private:
  void write_with_loss_scale() {
    const std::string gradient =
        "select(present(grad_scale), unscale(f32(g[i]), grad_scale), f32(g[i]))";
    if (!is_update_) {
      write(layout_.root, gradient, {});
      return;
    }
    scalars_.line("let runs = not (present(found_inf) and found_inf != 0)");
    skips_.emplace_back("not runs");
    body_.open("if runs");
    write(layout_.root, gradient, {"runs", true});
    body_.close();
    if (layout_.usage.rounds_stochastically)
      scalars_.line("if runs {{ calls[] = call{} + 1 }}", pass_);
  }

  void reduce() {
    for (int place = 0; place < layout_.sums[pass_ - 1]; ++place) {
      body_.line("reduce total{0}_{1} = sum(term{1}{2})", pass_, place,
                 layout_.usage.is_sharded ? " * f32(share)" : "");
    }
  }

  /// Word 0 is the parameter's, and the tensors of state take the rest in order.
  void draw_noise() {
    scalars_.line("let call{} = calls[]", pass_);
    const auto words = 1 + std::ranges::count(layout_.state, false, &State::is_scalar);
    for (int first = 0; first < words; first += 4) {
      body_.line("let noise{}, noise{}, noise{}, noise{} =", first, first + 1, first + 2,
                 first + 3);
      body_.line("    rounding_words(seed, tensor_id, call{}, offset + i, {})", pass_, first / 4);
    }
  }

  /// Once a pass has made its sums, it has no use for the rules that follow.
  [[nodiscard]] bool is_done() const { return sums_left_ == 0; }

  [[nodiscard]] std::string local(const Part& part, std::string_view what) const {
    return fmt::format("{}_{}_in{}", part.id, what, pass_);
  }

  std::string let(detail::CodeWriter& out, const Part& part, std::string_view what,
                  std::string_view value) const {
    std::string name = local(part, what);
    out.line("let {} = {}", name, value);
    return name;
  }

  std::string read(const Part& part, std::string_view what) {
    return let(scalars_, part, what, part.name_of(what) + "[]");
  }

  /// Stores scalars of state, when the rule runs in the update.
  void keep(const Part& part, const Context& context,
            const std::vector<std::pair<std::string_view, std::string>>& values) {
    if (!is_update_) return;
    scalars_.open("if {}", context.runs);
    for (const auto& [what, value] : values) scalars_.line("{}[] = {}", part.name_of(what), value);
    scalars_.close();
  }

  [[nodiscard]] std::string rounded(std::string_view type, std::string_view value,
                                    std::ptrdiff_t word) const {
    if (!layout_.usage.rounds_stochastically) return fmt::format("{}({})", type, value);
    return fmt::format("round_stochastically({}(0), {}, noise{})", type, value, word);
  }

  [[nodiscard]] std::string rounded_for(const std::string& name, std::string_view value) const {
    const State* state = layout_.find_state(name);
    const auto before = std::count_if(layout_.state.data(), state,
                                      [](const State& other) { return !other.is_scalar; });
    return rounded(type_of(layout_, *state), value, 1 + before);
  }

  void store(const std::string& name, std::string_view value) {
    if (is_update_) body_.line("{}[i] = {}", name, rounded_for(name, value));
  }

  /// A setting's value after `count` steps.
  std::string setting(const Part& part, const std::string& what, std::string_view count = {}) {
    const Setting& value = part.node->settings.at(what);
    std::string name = input_name(part, what);
    if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
    if (std::holds_alternative<Supplied>(value))
      return let(scalars_, part, what, fmt::format("f64({}[])", name));
    const auto* schedule = std::get_if<NodePointer>(&value);
    if (schedule == nullptr) return name;
    std::string call = fmt::format("{}(f64({})", (*schedule)->name, count);
    for (const Function::Parameter& argument : (*schedule)->function.parameters)
      call += fmt::format(", {}_{}", name, argument.name);
    return let(scalars_, part, what, call + ")");
  }

  void add_term(const Part& part, std::string_view term) {
    body_.line("term{} = {}", part.place, term);
    --sums_left_;
  }

  [[nodiscard]] std::string total(const Part& part) const {
    if (layout_.usage.is_sharded) return fmt::format("totals{}[{}]", part.pass, part.place);
    return fmt::format("total{}_{}", part.pass, part.place);
  }

  /// Gives the rule's output, unless it is the last or the pass is done.
  std::string write(const Part& part, const std::string& input, const Context& context) {
    switch (part.node->kind) {
      case Node::Kind::function: return finish(write_function(part, input, context), context);
      case Node::Kind::clip: return finish(write_clip(part, input, context), context);
      case Node::Kind::schedule_free: return finish(write_average(part, input, context), context);
      case Node::Kind::multi_steps: return write_accumulation(part, input, context);
      case Node::Kind::apply_if_finite: return write_check(part, input, context);
      case Node::Kind::chain:
      case Node::Kind::schedule: break;
    }
    std::string value = input;
    for (const Part& inner : part.inner) {
      if (is_done()) break;
      value = write(inner, value, {context.runs, context.is_last && &inner == &part.inner.back()});
    }
    return value;
  }

  std::string finish(std::string output, const Context& context) {
    if (!context.is_last) return output;
    if (layout_.usage.gives_updates) {
      body_.line("update[i] = G({})", output);
    } else {
      body_.line("p[i] = {}", rounded("P", "f32(p[i]) + " + output, 0));
    }
    return {};
  }

  std::string write_function(const Part& part, const std::string& input, const Context& context) {
    const Node& node = *part.node;
    const std::string count = part.counter.empty() ? "" : read(part, "count");
    std::vector<std::string> arguments;
    std::vector<std::string> results{local(part, "0")};
    for (const auto& [name, role] : node.function.parameters) {
      using enum Function::Role;
      if (role == gradient) arguments.push_back(input);
      if (role == param) arguments.emplace_back("f32(p[i])");
      if (role == step) arguments.push_back(fmt::format("i64({}) + 1", count));
      if (role == number || role == flag) arguments.push_back(setting(part, name, count));
      if (name == "weight_decay" && node.settings.contains("mask"))
        arguments.back() += " * " + part.name_of("mask");
      if (role != state) continue;
      arguments.push_back(name == node.idle_state ? "f32(0)"
                                                  : fmt::format("f32({}[i])", part.name_of(name)));
      results.push_back(local(part, name));
    }
    body_.line("let {} =", fmt::join(results, ", "));
    body_.line("    {}({})", part.callee, fmt::join(arguments, ", "));
    for (const auto& [name, role] : node.function.parameters) {
      if (role == Function::Role::state && name != node.idle_state)
        store(part.name_of(name), local(part, name));
    }
    if (!count.empty()) keep(part, context, {{"count", fmt::format("counted({})", count)}});
    return results[0];
  }

  std::string write_clip(const Part& part, const std::string& input, const Context& context) {
    if (part.pass == pass_) {
      add_term(part, fmt::format("{0} * {0}", let(body_, part, "input", input)));
      return {};
    }
    const std::string norm = let(scalars_, part, "norm", fmt::format("sqrt({})", total(part)));
    keep(part, context, {{"norm", norm}});
    const std::string factor =
        let(scalars_, part, "factor",
            fmt::format("clip_factor({}, {})", norm, setting(part, "max_norm")));
    return fmt::format("{} * {}", input, factor);
  }

  std::string write_average(const Part& part, const std::string& input, const Context& context) {
    const std::string step = write(part.inner[0], input, {context.runs});
    if (is_done()) return {};
    const std::string count = read(part, "step_count");
    const std::string rate = setting(part, "learning_rate", count);
    const std::string b1 = setting(part, "b1");
    const std::string max_lr = local(part, "max_lr");
    const std::string weight_sum = local(part, "weight_sum");
    const std::string share = local(part, "share");
    scalars_.line("let {}, {}, {} =", max_lr, weight_sum, share);
    scalars_.line("    averaging({}[], {}[], {}, {})", part.name_of("max_lr"),
                  part.name_of("weight_sum"), rate, setting(part, "weight_lr_power"));
    keep(part, context,
         {{"b1", fmt::format("f32({})", b1)},
          {"weight_sum", weight_sum},
          {"max_lr", max_lr},
          {"step_count", fmt::format("counted({})", count)}});

    // The update follows z as it is stored, so that the average can be had back from the two.
    const std::string tensor = part.name_of("z");
    const std::string z = let(body_, part, "z", fmt::format("f32({}[i])", tensor));
    const std::string next = let(body_, part, "next", rounded_for(tensor, z + " + " + step));
    if (is_update_) body_.line("{}[i] = {}", tensor, next);
    return let(
        body_, part, "update",
        fmt::format("schedule_free_update(f32(p[i]), {}, f32({}), {}, {})", z, next, share, b1));
  }

  /// Runs `inner` if `opens`. Otherwise the output is 0, and `otherwise` is written.
  std::string write_gate(const Part& part, const std::string& opens, const Context& context,
                         const std::function<std::string(const Context&)>& inner,
                         const std::function<void()>& otherwise = {}) {
    std::string output = local(part, "output");
    if (!context.is_last) body_.line("var {} = f32(0)", output);
    body_.open("if {}", opens);
    const std::string value = inner({context.runs + " and " + opens, context.is_last});
    if (!context.is_last && !is_done()) body_.line("{} = {}", output, value);
    const bool gives_zero = context.is_last && layout_.usage.gives_updates;
    if (gives_zero || (is_update_ && otherwise)) body_.reopen("else");
    if (is_update_ && otherwise) otherwise();
    if (gives_zero) body_.line("update[i] = G(0)");
    body_.close();
    return output;
  }

  /// A round's first call does not read the accumulator, and its last does not write it.
  std::string write_accumulation(const Part& part, const std::string& input,
                                 const Context& context) {
    // Read in the stage, the count needs no launch before the first pass.
    detail::CodeWriter& out = pass_ == 1 && !is_update_ ? body_ : scalars_;
    const std::string rounds = read(part, "gradient_step");
    const std::string k = setting(part, "every_k_schedule", rounds);
    const std::string count = let(out, part, "mini_step", part.name_of("mini_step[]"));
    const std::string emits = let(out, part, "emits", fmt::format("{} + 1 >= i32({})", count, k));
    keep(part, context,
         {{"mini_step", fmt::format("select({}, 0, {} + 1)", emits, count)},
          {"gradient_step", fmt::format("select({0}, counted({1}), {1})", emits, rounds)}});

    const std::string tensor = part.name_of("acc_grads");
    const std::string type = type_of(layout_, *layout_.find_state(tensor));
    const std::string old = local(part, "old");
    const auto read_old = [&] {
      body_.line("var {} = {}(0)", old, type);
      body_.line("if {} > 0 {{ {} = {}[i] }}", count, old, tensor);
    };
    const std::string sum = fmt::format("accumulate(f32({}), {}, {}, {})", old, input, count,
                                        setting(part, "use_grad_mean"));
    if (is_update_) read_old();
    const auto inner = [&](const Context& inside) {
      if (!is_update_) read_old();
      return write(part.inner[0], sum, inside);
    };
    return write_gate(part, emits, context, inner, [&] { store(tensor, sum); });
  }

  std::string write_check(const Part& part, const std::string& input, const Context& context) {
    if (part.pass == pass_) {
      const std::string value = let(body_, part, "input", input);
      add_term(part, fmt::format("flaw({})", value));
      return is_done() ? "" : write(part.inner[0], value, context);
    }
    const std::string is_finite = let(scalars_, part, "is_finite", total(part) + " == 0");
    const std::string errors = let(
        scalars_, part, "errors",
        fmt::format("select({}, 0, counted({}[]))", is_finite, part.name_of("notfinite_count")));
    const std::string accepts = let(scalars_, part, "accepts",
                                    fmt::format("{} or f64({}) > {}", is_finite, errors,
                                                setting(part, "max_consecutive_errors")));
    const std::string all_errors = read(part, "total_notfinite");
    keep(part, context,
         {{"notfinite_count", errors},
          {"last_finite", is_finite},
          {"total_notfinite",
           fmt::format("select({0}, {1}, counted({1}))", is_finite, all_errors)}});
    skips_.push_back(fmt::format("{} and not {}", context.runs, accepts));
    return write_gate(part, accepts, context,
                      [&](const Context& inside) { return write(part.inner[0], input, inside); });
  }

  const Layout& layout_;
  int pass_;
  bool is_update_;
  int sums_left_;
  /// The statements before the stage, and those in it.
  detail::CodeWriter& scalars_;
  detail::CodeWriter body_;
  /// The conditions under which a step counts as skipped.
  std::vector<std::string> skips_;
};

}  // namespace

std::string type_of(const Layout& layout, const State& state) {
  return fmt::format("S{}", &state - layout.state.data());
}

void write_pass(const Layout& layout, int pass, detail::CodeWriter& out) {
  PassWriter(layout, pass, out).run();
}

}  // namespace kiln::optim
