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

#include <array>
#include <cstddef>
#include <functional>
#include <map>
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

struct LambOptions {
  double b1 = 0.9, b2 = 0.999, eps = 1e-6, eps_root = 0;
  Schedule weight_decay = 0;
  Mask mask;
};

struct AdafactorOptions {
  int min_dim_size_to_factor = 128;
  double decay_rate = 0.8, decay_offset = 0;
  bool multiply_by_parameter_scale = true;
  std::optional<double> clipping_threshold = 1;
  double momentum = 0;
  std::optional<DType> dtype_momentum = DType::f32;
  Schedule weight_decay_rate = 0;
  double eps = 1e-30;
  bool factored = true;
  Mask weight_decay_mask;
};

/// The axes of one kind are neighbours. Those of neither kind make a batch of matrices.
struct MuonDimensionNumbers {
  std::vector<std::int64_t> reduction_axis{0}, output_axis{1};
};

struct MuonOptions {
  /// Those of every step, or of each.
  std::vector<std::array<double, 3>> ns_coeffs{{3.4445, -4.775, 2.0315}};
  int ns_steps = 5;
  double beta = 0.95, eps = 1e-8;
  Schedule weight_decay = 0;
  Mask weight_decay_mask;
  std::optional<DType> mu_dtype;
  bool nesterov = true, adaptive = false;
  double adam_b1 = 0.9, adam_b2 = 0.999, adam_eps_root = 0;
  Schedule adam_weight_decay = 0;
  std::optional<Schedule> adam_learning_rate;
  /// For each parameter, or nothing for one that takes AdamW. By default, all but matrices do.
  std::optional<std::vector<std::optional<MuonDimensionNumbers>>> muon_weight_dimension_numbers;
  std::optional<double> consistent_rms;
};

struct EmaOptions {
  bool debias = true;
  std::optional<DType> accumulator_dtype;
};

struct ScheduleFreeSgdOptions {
  std::optional<double> warmup_steps;
  double b1 = 0.9, weight_decay = 0, weight_lr_power = 2;
  std::optional<DType> state_dtype;
};

struct ScheduleFreeAdamWOptions {
  std::optional<double> warmup_steps;
  double b1 = 0.9, b2 = 0.999, eps = 1e-8, weight_decay = 0, weight_lr_power = 2;
  std::optional<DType> state_dtype;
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
KILN_EXPORT Rule lamb(const Schedule& learning_rate, const LambOptions& options = {});
KILN_EXPORT Rule adafactor(const Schedule& learning_rate = 1, const AdafactorOptions& options = {});
KILN_EXPORT Rule muon(const Schedule& learning_rate, const MuonOptions& options = {});
KILN_EXPORT Rule ema(double decay, const EmaOptions& options = {});
KILN_EXPORT Rule set_to_zero();
KILN_EXPORT Rule clip_by_global_norm(double max_norm);
KILN_EXPORT Rule chain(const std::vector<Rule>& rules);
KILN_EXPORT Rule schedule_free(const Rule& base_optimizer, const Schedule& learning_rate,
                               const ScheduleFreeOptions& options = {});
KILN_EXPORT Rule schedule_free_sgd(double learning_rate = 1,
                                   const ScheduleFreeSgdOptions& options = {});
KILN_EXPORT Rule schedule_free_adamw(double learning_rate = 0.0025,
                                     const ScheduleFreeAdamWOptions& options = {});
/// `param_labels` has one of the keys of `transforms` for each parameter.
KILN_EXPORT Rule multi_transform(const std::map<std::string, Rule>& transforms,
                                 const std::vector<std::string>& param_labels);
KILN_EXPORT Rule MultiSteps(const Rule& opt, const Schedule& every_k_schedule,
                            const MultiStepsOptions& options = {});
KILN_EXPORT Rule apply_if_finite(const Rule& inner, int max_consecutive_errors);

/// The rule that the last function in `text` defines, with a value for each of its f64 parameters.
/// Wrong text is a CompileError.
KILN_EXPORT Rule custom(std::string_view text,
                        const std::vector<std::pair<std::string, Schedule>>& hyperparameters = {});

struct OptimizerOptions {
  /// For the state whose rule names no dtype. By default it has its parameter's, or f32 for f16.
  /// With i8 or u8, moments take 8 bits.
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
