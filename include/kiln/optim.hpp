// Optimizer rules with optax's names and maths. Any nesting of them becomes one kernel.
//
//   using namespace kiln::optim;
//   const Rule rule = apply_if_finite(chain({clip_by_global_norm(1), adamw(1e-3)}), 5);
//   Optimizer optimizer(runtime, rule, params, allocate);
//   optimizer.init();
//   optimizer.step(gradients);
//
// A wrong value or nesting is an ArgumentError from the function that was given it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kiln/kiln.hpp"

namespace kiln::optim {

struct Access;
struct Node;

/// A number that may depend on how many steps a rule has taken.
class Schedule {
 public:
  Schedule(double constant) : constant_(constant) {}

 private:
  friend Access;

  double constant_;
  std::shared_ptr<const Node> node_;
};

KILN_EXPORT Schedule linear_schedule(double init_value, double end_value, double transition_steps,
                                     double transition_begin = 0);
KILN_EXPORT Schedule warmup_constant_schedule(double init_value, double peak_value,
                                              double warmup_steps);
KILN_EXPORT Schedule cosine_decay_schedule(double init_value, double decay_steps, double alpha = 0,
                                           double exponent = 1);
KILN_EXPORT Schedule warmup_cosine_decay_schedule(double init_value, double peak_value,
                                                  double warmup_steps, double decay_steps,
                                                  double end_value = 0, double exponent = 1);

/// Turns gradients into updates. It holds no state, and copies are cheap.
class Rule {
 private:
  friend Access;
  explicit Rule(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  std::shared_ptr<const Node> node_;
};

/// For each parameter, whether it decays. Without a mask, all do.
using Mask = std::optional<std::vector<bool>>;

struct SgdOptions {
  double momentum = 0;
  bool nesterov = false;
  std::optional<DType> accumulator_dtype;
};

struct AdamOptions {
  double b1 = 0.9, b2 = 0.999, eps = 1e-8, eps_root = 0;
  std::optional<DType> mu_dtype;
  bool nesterov = false;
};

struct AdamWOptions {
  double b1 = 0.9, b2 = 0.999, eps = 1e-8, eps_root = 0;
  std::optional<DType> mu_dtype;
  Schedule weight_decay = 1e-4;
  Mask mask;
  bool nesterov = false;
};

struct LionOptions {
  double b1 = 0.9, b2 = 0.99;
  std::optional<DType> mu_dtype;
  Schedule weight_decay = 1e-3;
  Mask mask;
};

struct ScheduleFreeOptions {
  double b1 = 0.9, weight_lr_power = 2;
  std::optional<DType> state_dtype;
};

struct MultiStepsOptions {
  bool use_grad_mean = true;
  /// By default f32, or f64 for an f64 parameter.
  std::optional<DType> accumulator_dtype;
};

KILN_EXPORT Rule sgd(const Schedule& learning_rate, const SgdOptions& options = {});
KILN_EXPORT Rule adam(const Schedule& learning_rate, const AdamOptions& options = {});
KILN_EXPORT Rule adamw(const Schedule& learning_rate, const AdamWOptions& options = {});
KILN_EXPORT Rule lion(const Schedule& learning_rate, const LionOptions& options = {});
KILN_EXPORT Rule clip_by_global_norm(double max_norm);
KILN_EXPORT Rule chain(const std::vector<Rule>& rules);
KILN_EXPORT Rule schedule_free(const Rule& base_optimizer, const Schedule& learning_rate,
                               const ScheduleFreeOptions& options = {});
KILN_EXPORT Rule MultiSteps(const Rule& opt, const Schedule& every_k_schedule,
                            const MultiStepsOptions& options = {});
KILN_EXPORT Rule apply_if_finite(const Rule& inner, int max_consecutive_errors);

/// The rule that the last function in `text` defines, with a value for each of its f64 parameters.
/// Wrong text is a CompileError.
KILN_EXPORT Rule custom(std::string_view text,
                        const std::vector<std::pair<std::string, Schedule>>& hyperparameters = {});

struct OptimizerOptions {
  /// For the state whose rule names no dtype. By default it has its parameter's, or f32 for f16.
  std::optional<DType> state_dtype;
  /// Whether 16-bit weights round up or down without bias, as 16-bit state always does. `seed` then
  /// decides the noise of both.
  bool stochastic_rounding = false;
  std::uint64_t seed = 0;
  /// Whether each 16-bit weight is the rounding of one in f32, which takes the steps. The state
  /// "master" holds what the weight lacks of it.
  bool master_weights = false;
};

/// Steps a list of parameters, which lie on one device. One thread may use it at a time.
class KILN_EXPORT Optimizer {
 public:
  /// Gives memory on the parameters' device, aligned to 16, that outlasts the optimizer.
  using Allocator = std::function<void*(std::size_t bytes)>;

  /// Takes memory for the state, and writes none of it: call `init`, or restore `state`.
  Optimizer(const Runtime& runtime, const Rule& rule, std::span<const Tensor> params,
            const Allocator& allocate, const OptimizerOptions& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  void init(const CallOptions& options = {});
  /// Takes one gradient for each parameter. It never waits for a GPU.
  void step(std::span<const Tensor> gradients, const CallOptions& options = {});
  /// Turns a copy of the parameters into those that a `schedule_free` rule is evaluated at.
  void to_eval_params(std::span<const Tensor> copy, const CallOptions& options = {}) const;
  /// Writes each parameter's master to an f32 tensor of its shape, or its weights if it has none.
  void read_master_weights(std::span<const Tensor> masters, const CallOptions& options = {}) const;

  /// All that a checkpoint needs, such as "adamw_count" and "adamw_mu".
  [[nodiscard]] std::vector<std::string> state_names() const;
  /// One 0-d tensor, or one tensor for each parameter. It is empty for one that lacks this state.
  [[nodiscard]] std::span<const Tensor> state(std::string_view name) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kiln::optim
