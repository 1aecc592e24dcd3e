// The public functions that make rules and schedules.
#include <fmt/format.h>

#include <limits>

#include "kiln/detail/text.hpp"
#include "src/optim/node.hpp"

namespace kiln::optim {
namespace {

Settings with_dtype(Settings settings, const char* name, std::optional<DType> dtype) {
  if (dtype) settings.emplace(name, *dtype);
  return settings;
}

Settings with_decay(Settings settings, const Schedule& weight_decay, const Mask& mask) {
  settings.emplace("weight_decay", Access::of(weight_decay));
  if (mask) settings.emplace("mask", *mask);
  return settings;
}

template <typename Options>
Settings adam_settings(const Schedule& learning_rate, const Options& options) {
  return with_dtype({{"learning_rate", Access::of(learning_rate)},
                     {"b1", options.b1},
                     {"b2", options.b2},
                     {"eps", options.eps},
                     {"eps_root", options.eps_root},
                     {"nesterov", options.nesterov}},
                    "mu_dtype", options.mu_dtype);
}

Schedule make_schedule(std::string_view name,
                       std::initializer_list<std::pair<const char*, double>> numbers) {
  return Access::schedule(make_node(name, {numbers.begin(), numbers.end()}));
}

Rule make_rule(std::string_view name, Settings settings, const std::vector<Rule>& inner = {}) {
  std::vector<NodePointer> nodes;
  nodes.reserve(inner.size());
  for (const Rule& rule : inner) nodes.push_back(Access::of(rule));
  return Access::rule(make_node(name, std::move(settings), std::move(nodes)));
}

Schedule warmed_up(double learning_rate, std::optional<double> steps) {
  return steps ? warmup_constant_schedule(0, learning_rate, *steps) : learning_rate;
}

Rule orthogonal_steps(const Schedule& learning_rate, const MuonOptions& options) {
  std::vector<double> coefficients;
  for (const auto& step : options.ns_coeffs)
    coefficients.insert(coefficients.end(), step.begin(), step.end());
  const Settings settings{{"learning_rate", Access::of(learning_rate)},
                          {"ns_coeffs", coefficients},
                          {"ns_steps", static_cast<double>(options.ns_steps)},
                          {"beta", options.beta},
                          {"eps", options.eps},
                          {"nesterov", options.nesterov},
                          {"adaptive", options.adaptive},
                          {"consistent_rms", options.consistent_rms.value_or(0)}};
  return make_rule("muon", with_decay(with_dtype(settings, "mu_dtype", options.mu_dtype),
                                      options.weight_decay, options.weight_decay_mask));
}

}  // namespace

Schedule linear_schedule(double init_value, double end_value, double transition_steps,
                         double transition_begin) {
  return make_schedule("linear_schedule", {{"init_value", init_value},
                                           {"end_value", end_value},
                                           {"transition_steps", transition_steps},
                                           {"transition_begin", transition_begin}});
}

Schedule warmup_constant_schedule(double init_value, double peak_value, double warmup_steps) {
  return make_schedule(
      "warmup_constant_schedule",
      {{"init_value", init_value}, {"peak_value", peak_value}, {"warmup_steps", warmup_steps}});
}

Schedule cosine_decay_schedule(double init_value, double decay_steps, double alpha,
                               double exponent) {
  return make_schedule("cosine_decay_schedule", {{"init_value", init_value},
                                                 {"decay_steps", decay_steps},
                                                 {"alpha", alpha},
                                                 {"exponent", exponent}});
}

Schedule warmup_cosine_decay_schedule(double init_value, double peak_value, double warmup_steps,
                                      double decay_steps, double end_value, double exponent) {
  return make_schedule("warmup_cosine_decay_schedule", {{"init_value", init_value},
                                                        {"peak_value", peak_value},
                                                        {"warmup_steps", warmup_steps},
                                                        {"decay_steps", decay_steps},
                                                        {"end_value", end_value},
                                                        {"exponent", exponent}});
}

Rule sgd(const Schedule& learning_rate, const SgdOptions& options) {
  return make_rule("sgd", with_dtype({{"learning_rate", Access::of(learning_rate)},
                                      {"momentum", options.momentum},
                                      {"nesterov", options.nesterov}},
                                     "accumulator_dtype", options.accumulator_dtype));
}

Rule adam(const Schedule& learning_rate, const AdamOptions& options) {
  return make_rule("adam", adam_settings(learning_rate, options));
}

Rule adamw(const Schedule& learning_rate, const AdamWOptions& options) {
  return make_rule("adamw", with_decay(adam_settings(learning_rate, options), options.weight_decay,
                                       options.mask));
}

Rule lion(const Schedule& learning_rate, const LionOptions& options) {
  const Settings settings{
      {"learning_rate", Access::of(learning_rate)}, {"b1", options.b1}, {"b2", options.b2}};
  return make_rule("lion", with_decay(with_dtype(settings, "mu_dtype", options.mu_dtype),
                                      options.weight_decay, options.mask));
}

Rule lamb(const Schedule& learning_rate, const LambOptions& options) {
  const Settings settings{{"learning_rate", Access::of(learning_rate)},
                          {"b1", options.b1},
                          {"b2", options.b2},
                          {"eps", options.eps},
                          {"eps_root", options.eps_root}};
  return make_rule("lamb", with_decay(settings, options.weight_decay, options.mask));
}

Rule adafactor(const Schedule& learning_rate, const AdafactorOptions& options) {
  constexpr double never = std::numeric_limits<double>::infinity();
  const Settings settings{
      {"learning_rate", Access::of(learning_rate)},
      {"min_dim_size_to_factor", options.factored ? options.min_dim_size_to_factor : never},
      {"decay_rate", options.decay_rate},
      {"decay_offset", options.decay_offset},
      {"multiply_by_parameter_scale", options.multiply_by_parameter_scale},
      {"clipping_threshold", options.clipping_threshold.value_or(never)},
      {"momentum", options.momentum},
      {"eps", options.eps}};
  return make_rule("adafactor",
                   with_decay(with_dtype(settings, "momentum_dtype", options.dtype_momentum),
                              options.weight_decay_rate, options.weight_decay_mask));
}

Rule muon(const Schedule& learning_rate, const MuonOptions& options) {
  Settings settings;
  if (options.muon_weight_dimension_numbers) {
    std::vector<Label> labels;
    for (const auto& axes : *options.muon_weight_dimension_numbers)
      labels.push_back(axes ? Label{1, axes->reduction_axis, axes->output_axis} : Label{});
    settings.emplace("labels", std::move(labels));
  }
  const Rule others = adamw(options.adam_learning_rate.value_or(learning_rate),
                            {.b1 = options.adam_b1,
                             .b2 = options.adam_b2,
                             .eps = options.eps,
                             .eps_root = options.adam_eps_root,
                             .mu_dtype = options.mu_dtype,
                             .weight_decay = options.adam_weight_decay,
                             .nesterov = options.nesterov});
  return make_rule("multi_transform", std::move(settings),
                   {others, orthogonal_steps(learning_rate, options)});
}

Rule ema(double decay, const EmaOptions& options) {
  return make_rule("ema", with_dtype({{"decay", decay}, {"debias", options.debias}},
                                     "accumulator_dtype", options.accumulator_dtype));
}

Rule set_to_zero() { return make_rule("set_to_zero", {}); }

Rule clip_by_global_norm(double max_norm) {
  return make_rule("clip_by_global_norm", {{"max_norm", max_norm}});
}

Rule chain(const std::vector<Rule>& rules) { return make_rule("chain", {}, rules); }

Rule schedule_free(const Rule& base_optimizer, const Schedule& learning_rate,
                   const ScheduleFreeOptions& options) {
  const Settings settings{{"learning_rate", Access::of(learning_rate)},
                          {"b1", options.b1},
                          {"weight_lr_power", options.weight_lr_power}};
  return make_rule("schedule_free", with_dtype(settings, "state_dtype", options.state_dtype),
                   {base_optimizer});
}

Rule schedule_free_sgd(double learning_rate, const ScheduleFreeSgdOptions& options) {
  const Schedule rate = warmed_up(learning_rate, options.warmup_steps);
  const Rule decay = make_rule("add_decayed_weights", {{"weight_decay", options.weight_decay}});
  return schedule_free(chain({decay, sgd(rate)}), rate,
                       {options.b1, options.weight_lr_power, options.state_dtype});
}

Rule schedule_free_adamw(double learning_rate, const ScheduleFreeAdamWOptions& options) {
  const Schedule rate = warmed_up(learning_rate, options.warmup_steps);
  const Rule base = adamw(
      rate, {.b1 = 0, .b2 = options.b2, .eps = options.eps, .weight_decay = options.weight_decay});
  return schedule_free(base, rate, {options.b1, options.weight_lr_power, options.state_dtype});
}

Rule multi_transform(const std::map<std::string, Rule>& transforms,
                     const std::vector<std::string>& param_labels) {
  std::vector<Rule> rules;
  rules.reserve(transforms.size());
  for (const auto& [label, rule] : transforms) rules.push_back(rule);
  std::vector<Label> labels;
  for (const std::string& label : param_labels) {
    const auto found = transforms.find(label);
    if (found == transforms.end()) {
      throw ArgumentError(
          fmt::format("multi_transform: argument 'transforms' has no rule for the label '{}'",
                      detail::printable(label)));
    }
    labels.push_back({std::distance(transforms.begin(), found)});
  }
  return make_rule("multi_transform", {{"labels", std::move(labels)}}, rules);
}

Rule MultiSteps(const Rule& opt, const Schedule& every_k_schedule,
                const MultiStepsOptions& options) {
  return make_rule("MultiSteps",
                   {{"every_k_schedule", Access::of(every_k_schedule)},
                    {"use_grad_mean", options.use_grad_mean},
                    {options.accumulator_dtype ? "accumulator_dtype" : "least_dtype",
                     options.accumulator_dtype.value_or(DType::f32)}},
                   {opt});
}

Rule apply_if_finite(const Rule& inner, int max_consecutive_errors) {
  return make_rule("apply_if_finite",
                   {{"max_consecutive_errors", static_cast<double>(max_consecutive_errors)}},
                   {inner});
}

Rule custom(std::string_view text,
            const std::vector<std::pair<std::string, Schedule>>& hyperparameters) {
  Settings settings;
  for (const auto& [name, value] : hyperparameters) settings[name] = Access::of(value);
  return Access::rule(make_custom_node(text, std::move(settings)));
}

}  // namespace kiln::optim
