// The public functions that make rules and schedules.
#include "src/optim/node.hpp"

namespace kiln::optim {
namespace {

Settings with_dtype(Settings settings, const char* name, std::optional<DType> dtype) {
  if (dtype) settings.emplace(name, *dtype);
  return settings;
}

template <typename Options>
Settings with_decay(Settings settings, const Options& options) {
  settings.emplace("weight_decay", Access::of(options.weight_decay));
  if (options.mask) settings.emplace("mask", *options.mask);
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
  return make_rule("adamw", with_decay(adam_settings(learning_rate, options), options));
}

Rule lion(const Schedule& learning_rate, const LionOptions& options) {
  const Settings settings{
      {"learning_rate", Access::of(learning_rate)}, {"b1", options.b1}, {"b2", options.b2}};
  return make_rule("lion", with_decay(with_dtype(settings, "mu_dtype", options.mu_dtype), options));
}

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
