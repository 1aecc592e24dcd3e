#include "src/optim/node.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "kiln/detail/internal_error.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::optim {
namespace {

constexpr double huge = std::numeric_limits<double>::max();
constexpr double tiny = std::numeric_limits<double>::min();
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double under_one = 1 - 0x1p-53;
constexpr Range any_number{"be a number", -infinity, infinity};
constexpr Range any_finite{"be finite", -huge, huge};
constexpr Range not_negative{"be finite, and 0 or more", 0, huge};
constexpr Range limit{"be 0 or more", 0, infinity};
constexpr Range positive{"be positive", tiny, infinity};
constexpr Range below_one{"lie in [0, 1)", 0, under_one};
constexpr Range inside_one{"lie in (-1, 1)", -under_one, under_one};
constexpr Range above_zero{"lie in (0, 1]", tiny, 1};
constexpr Range from_one{"be a whole number from 1 up", 1, huge, true};

struct Form {
  std::string_view name;
  Node::Kind kind;
  /// A schedule's are in the order of its function's parameters.
  std::vector<std::pair<std::string_view, Range>> numbers;
};

Form form_of(std::string_view name) {
  using enum Node::Kind;
  const std::pair<std::string_view, Range> rate{"learning_rate", any_finite},
      decay{"weight_decay", any_finite}, b1{"b1", inside_one}, b2{"b2", below_one},
      eps{"eps", not_negative}, eps_root{"eps_root", not_negative}, init{"init_value", any_finite},
      peak{"peak_value", any_finite}, end{"end_value", any_finite},
      warmup{"warmup_steps", any_number}, steps{"decay_steps", positive},
      exponent{"exponent", any_finite};
  const std::initializer_list<Form> forms{
      {"sgd", function, {rate, {"momentum", any_finite}}},
      {"adam", function, {rate, b1, b2, eps, eps_root}},
      {"adamw", function, {rate, b1, b2, eps, eps_root, decay}},
      {"lion", function, {rate, {"b1", any_finite}, {"b2", any_finite}, decay}},
      {"lamb", function, {rate, b1, b2, eps, eps_root, decay}},
      {"adafactor",
       function,
       {rate,
        {"decay_rate", not_negative},
        {"decay_offset", any_finite},
        {"clipping_threshold", positive},
        {"momentum", inside_one},
        decay,
        eps,
        {"min_dim_size_to_factor", any_number}}},
      {"muon",
       function,
       {rate,
        {"beta", below_one},
        eps,
        decay,
        {"consistent_rms", not_negative},
        {"ns_steps", {"be a whole number from 0 to 32", 0, 32, true}}}},
      {"ema", function, {{"decay", below_one}}},
      {"add_decayed_weights", function, {decay}},
      {"set_to_zero", function, {}},
      {"multi_transform", partition, {}},
      {"clip_by_global_norm", clip, {{"max_norm", limit}}},
      {"chain", chain, {}},
      {"schedule_free", schedule_free, {rate, {"b1", above_zero}, {"weight_lr_power", any_finite}}},
      {"MultiSteps", multi_steps, {{"every_k_schedule", from_one}}},
      {"apply_if_finite", apply_if_finite, {{"max_consecutive_errors", any_number}}},
      {"linear_schedule",
       schedule,
       {init, end, {"transition_steps", any_number}, {"transition_begin", any_number}}},
      {"warmup_constant_schedule", schedule, {init, peak, warmup}},
      {"cosine_decay_schedule", schedule, {init, steps, {"alpha", any_finite}, exponent}},
      {"warmup_cosine_decay_schedule", schedule, {init, peak, warmup, steps, end, exponent}},
  };
  const auto* found = std::ranges::find(forms, name, &Form::name);
  if (found == forms.end()) throw detail::InternalError("no such rule or schedule");
  return *found;
}

[[noreturn]] void refuse_node(const Node& node, std::string_view problem) {
  throw ArgumentError(fmt::format("{}: {}", node.name, problem));
}

const Setting& setting_of(const Node& node, std::string_view name) {
  const auto found = node.settings.find(name);
  if (found == node.settings.end())
    refuse_node(node, fmt::format("argument '{}' is missing", name));
  return found->second;
}

void check_number(const Node& node, std::string_view name, const Range& range, bool may_vary) {
  const Setting& setting = setting_of(node, name);
  const auto* schedule = std::get_if<NodePointer>(&setting);
  const bool varies = std::holds_alternative<Supplied>(setting) ||
                      (schedule != nullptr && (*schedule)->kind == Node::Kind::schedule);
  if ((varies && may_vary) || std::holds_alternative<Deferred>(setting)) return;
  const auto* number = std::get_if<double>(&setting);
  if (number == nullptr) {
    refuse_node(node, fmt::format("argument '{}' must be a number{}", name,
                                  may_vary ? " or a schedule" : ""));
  }
  if (!(*number >= range.lowest && *number <= range.highest) ||
      (range.is_whole && *number != std::floor(*number))) {
    refuse_node(node,
                fmt::format("argument '{}' must {}, but got {}", name, range.wording, *number));
  }
}

/// The numbers 0 and 1 become bools.
void check_flag(Node& node, const std::string& name) {
  const Setting& setting = setting_of(node, name);
  if (setting == Setting(0.0) || setting == Setting(1.0)) {
    node.settings[name] = setting == Setting(1.0);
  } else if (!std::holds_alternative<bool>(setting)) {
    refuse_node(node, fmt::format("argument '{}' must be a bool", name));
  }
}

void check_dtypes(const Node& node) {
  for (const auto& [name, setting] : node.settings) {
    if (const auto* dtype = std::get_if<DType>(&setting))
      require_float(fmt::format("{}: argument '{}'", node.name, name), *dtype);
  }
}

int count_of(const Node& node, Node::Kind kind) {
  int count = node.kind == kind ? 1 : 0;
  for (const NodePointer& inner : node.inner) count += count_of(*inner, kind);
  return count;
}

int size_of_tree(const Node& node) {
  int size = 1;
  for (const NodePointer& inner : node.inner) size += size_of_tree(*inner);
  return size;
}

void check_nesting(const Node& node) {
  constexpr int most_rules = 32;
  if (count_of(node, Node::Kind::schedule) > 0 && !node.inner.empty())
    refuse_node(node, "it takes rules, but got a schedule; pass that as a learning rate");
  if ((node.kind == Node::Kind::chain || node.kind == Node::Kind::partition) && node.inner.empty())
    refuse_node(node, "it needs a rule");
  if (size_of_tree(node) > most_rules)
    refuse_node(node, fmt::format("a nesting may hold at most {} rules", most_rules));
  if (count_of(node, Node::Kind::schedule_free) > 1) {
    refuse_node(node,
                "it would hold schedule_free twice, and the parameters can lie between only one "
                "pair of sequences");
  }
  if (node.kind == Node::Kind::schedule_free && !node.has(Node::Kind::function)) {
    refuse_node(node, "argument 'base_optimizer' takes no step; it needs a rule such as adamw");
  }
}

/// NaN, of which no comparison holds, unless the setting is a known number.
double number_of(const Node& node, std::string_view name) {
  const auto found = node.settings.find(name);
  const double* number =
      found == node.settings.end() ? nullptr : std::get_if<double>(&found->second);
  return number == nullptr ? std::numeric_limits<double>::quiet_NaN() : *number;
}

void check_warmup(const Node& node) {
  const double warmup = number_of(node, "warmup_steps");
  if (number_of(node, "decay_steps") <= warmup)
    refuse_node(node, "argument 'decay_steps' includes 'warmup_steps', so it must be larger");
  if (node.name == "warmup_constant_schedule" && warmup <= 0 &&
      number_of(node, "init_value") == 0 && std::abs(number_of(node, "peak_value")) > 0) {
    refuse_node(node,
                "without 'warmup_steps' it would stay at 0 for ever; pass 'peak_value' as a "
                "constant");
  }
}

/// Takes out of the settings one that decides the kernel's text or the state's shapes.
template <typename Value>
Value take(Node& node, const std::string& name) {
  const auto* value = std::get_if<Value>(&setting_of(node, name));
  if (value == nullptr) refuse_node(node, fmt::format("argument '{}' cannot be traced", name));
  const Value taken = *value;
  node.settings.erase(name);
  return taken;
}

void take_coefficients(Node& node) {
  const auto given = take<std::vector<double>>(node, "ns_coeffs");
  const auto steps = static_cast<std::size_t>(take<double>(node, "ns_steps"));
  const bool repeats = given.size() == 3;
  if (given.empty() || given.size() % 3 != 0 || (!repeats && given.size() > 3 * steps) ||
      !std::ranges::all_of(given, [](double number) { return std::isfinite(number); })) {
    refuse_node(node,
                "argument 'ns_coeffs' must be three finite numbers, or three for each of at most "
                "'ns_steps' steps");
  }
  for (std::size_t step = 0; step < (repeats ? steps : 1); ++step)
    node.coefficients.insert(node.coefficients.end(), given.begin(), given.end());
}

void choose_function(Node& node) {
  std::string name = node.name;
  if (name == "adafactor") node.least_factored = take<double>(node, "min_dim_size_to_factor");
  if (name == "muon") {
    take_coefficients(node);
    if (take<bool>(node, "adaptive")) name = "adaptive_muon";
  }
  node.function = library_function(name);
  if (number_of(node, "momentum") == 0) node.idle_state = name == "sgd" ? "trace" : "ema";
  if (name.starts_with("adam") && number_of(node, "b1") == 0) node.idle_state = "mu";
}

}  // namespace

Range range_of(const Node& node, std::string_view setting) {
  if (!node.function.text.empty()) return any_finite;
  for (const auto& [name, range] : form_of(node.name).numbers) {
    if (name == setting) return range;
  }
  return any_finite;
}

void require_float(std::string_view subject, DType dtype) {
  if (dtype == DType::f64 || dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16)
    return;
  throw ArgumentError(
      fmt::format("{} must be f64, f32, bf16 or f16, but got {}", subject, name_of(dtype)));
}

bool Node::has(Kind wanted) const { return count_of(*this, wanted) > 0; }

NodePointer make_node(std::string_view name, Settings settings, std::vector<NodePointer> inner) {
  const Form form = form_of(name);
  Node node{form.kind, std::string(name), std::move(settings), std::move(inner)};
  for (const auto& [number, range] : form.numbers) {
    check_number(
        node, number, range,
        number == "learning_rate" || number == "weight_decay" || number == "every_k_schedule");
    if (form.kind == Node::Kind::schedule)
      node.function.parameters.push_back({std::string(number), Function::Role::number});
  }
  for (const char* flag :
       {"nesterov", "use_grad_mean", "debias", "adaptive", "multiply_by_parameter_scale"}) {
    if (node.settings.contains(flag)) check_flag(node, flag);
  }
  check_dtypes(node);
  check_nesting(node);
  check_warmup(node);
  if (form.kind == Node::Kind::function) choose_function(node);
  if (auto labels = node.settings.extract("labels")) node.labels = std::move(labels.mapped());
  return std::make_shared<const Node>(std::move(node));
}

NodePointer make_custom_node(std::string_view text, Settings settings) {
  Node node{.settings = std::move(settings), .function = custom_function(text)};
  node.name = node.function.name;
  std::vector<std::string> names;
  for (const auto& [name, role] : node.function.parameters) {
    if (role == Function::Role::number || role == Function::Role::flag) names.push_back(name);
  }
  for (const auto& [name, setting] : node.settings) {
    if (std::ranges::find(names, name) != names.end()) continue;
    refuse_node(node, fmt::format("it has no f64 or bool parameter '{}'{}", detail::printable(name),
                                  detail::suggestion(name, names)));
  }
  for (const auto& [name, role] : node.function.parameters) {
    if (role == Function::Role::number) check_number(node, name, any_finite, true);
    if (role == Function::Role::flag) check_flag(node, name);
  }
  return std::make_shared<const Node>(std::move(node));
}

}  // namespace kiln::optim
