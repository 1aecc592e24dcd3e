#include <fmt/format.h>
#include <fmt/ranges.h>

#include <deque>

#include "kiln/detail/text.hpp"
#include "src/optim/compose.hpp"

namespace kiln::optim {
namespace {

constexpr std::string_view start_text = R"(
kernel start<S: any, P: float>(state: out S[*n], value: f64, p: P[*n]?) {
  each i in n { if present(p) { state[i] = S(p[i]) } else { state[i] = S(value) } }
})";

constexpr std::string_view masters_text = R"(
import _step
kernel read_master_weights<P: float, R: i16 | f32>(
    p: P[*n], masters: out f32[*n], master: R[*n]?) {
  let weights = weights_in(p, master)
  each i in n { masters[i] = weights.at(i, f32) }
})";

void check_parameters(std::span<const Tensor> params) {
  if (params.empty()) throw ArgumentError("Optimizer: argument 'params' is empty");
  for (std::size_t i = 0; i < params.size(); ++i) {
    const std::string subject = fmt::format("Optimizer: argument 'params[{}]'", i);
    require_float(subject, params[i].dtype());
    if (params[i].device() != params[0].device())
      throw ArgumentError(subject + " is on another device than 'params[0]'");
  }
}

std::vector<Value> mask_values(const Input& input, std::size_t members) {
  const auto& mask = std::get<std::vector<bool>>(input.value);
  if (mask.size() != members) {
    throw ArgumentError(fmt::format("Optimizer: '{}' has {} entries, but there are {} parameters",
                                    input.name, mask.size(), members));
  }
  std::vector<Value> values;
  values.reserve(members);
  for (const bool decays : mask) values.emplace_back(decays ? 1.0 : 0.0);
  return values;
}

/// The dtypes of the tensors decide the arithmetic and the rounding.
Usage usage_for(const Node& rule, std::span<const Tensor> params, const OptimizerOptions& options) {
  if (options.state_dtype) require_float("argument 'state_dtype'", *options.state_dtype);
  Usage usage{.rounds_stochastically = options.stochastic_rounding,
              .has_master_weights = options.master_weights};
  const Layout layout = lay_out(rule, usage);
  for (const Tensor& param : params) {
    usage.is_wide |= param.dtype() == DType::f64;
    for (const State& state : layout.state) {
      if (state.shape != State::Shape::tensor) continue;
      const std::optional<DType> dtype = state.dtype_for(param.dtype(), options.state_dtype);
      usage.is_wide |= dtype == DType::f64;
      usage.has_narrow_state |= dtype == DType::bf16 || dtype == DType::f16;
    }
  }
  return usage;
}

std::vector<Tensor> allocate_state(const State& state, std::span<const Tensor> params,
                                   const Optimizer::Allocator& allocate,
                                   std::optional<DType> option) {
  const bool is_scalar = state.shape == State::Shape::scalar;
  std::vector<Tensor> tensors;
  for (const Tensor& like : is_scalar ? params.first(1) : params) {
    const std::optional<DType> dtype = state.dtype_for(like.dtype(), option);
    if (!dtype) {
      tensors.push_back(Tensor(nullptr, DType::boolean, {0}, like.device()));
      continue;
    }
    const std::size_t bytes = size_of(*dtype) * (is_scalar ? 1 : like.size());
    void* const data = bytes > 0 ? allocate(bytes) : nullptr;
    if (bytes > 0 && data == nullptr) {
      throw Error(fmt::format("Optimizer: cannot allocate {} bytes for '{}'", bytes, state.name));
    }
    tensors.emplace_back(data, *dtype, like.shape().first(is_scalar ? 0 : like.rank()),
                         like.device());
  }
  return tensors;
}

/// As a kernel takes them. No tensor of state is of bools, but for those that stand for none.
std::vector<Value> members_of(std::span<const Tensor> tensors) {
  std::vector<Value> members;
  members.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    members.push_back(tensor.dtype() == DType::boolean ? Value() : Value(tensor));
  return members;
}

}  // namespace

struct Optimizer::Parts {
  NodePointer rule;
  Layout layout;
  Runtime runtime;
  Kernel kernel, start, swap;
  std::vector<Tensor> params;
  /// One for each of the layout's.
  std::vector<std::vector<Tensor>> state;
  std::deque<std::vector<Value>> lists;
  /// They borrow from the fields above. The first is the gradients.
  std::vector<Argument> arguments;
};

Optimizer::Optimizer(const Runtime& runtime, const Rule& rule, std::span<const Tensor> params,
                     const Allocator& allocate, const OptimizerOptions& options) {
  check_parameters(params);
  const Node& root = *Access::of(rule);
  Composition composition = compose(root, usage_for(root, params, options));
  parts_ = std::make_unique<Parts>(Parts{Access::of(rule),
                                         std::move(composition.layout),
                                         runtime,
                                         runtime.parse(composition.kernels[0]),
                                         runtime.parse(start_text),
                                         runtime.kernel("schedule_free_swap"),
                                         {params.begin(), params.end()}});
  std::vector<Argument>& arguments = parts_->arguments;
  arguments = {{"g", std::nullopt}, {"p", parts_->params}};
  for (const Input& input : parts_->layout.inputs) {
    arguments.emplace_back(
        input.name, input.kind == Input::Kind::mask
                        ? Value(parts_->lists.emplace_back(mask_values(input, params.size())))
                        : Value(std::get<double>(input.value)));
  }
  if (options.stochastic_rounding) {
    std::vector<Value>& ids = parts_->lists.emplace_back();
    for (std::size_t id = 0; id < params.size(); ++id) ids.emplace_back(id);
    arguments.insert(arguments.end(), {{"seed", options.seed}, {"tensor_id", ids}});
  }
  for (const State& state : parts_->layout.state) {
    const auto& tensors =
        parts_->state.emplace_back(allocate_state(state, params, allocate, options.state_dtype));
    arguments.emplace_back(state.name,
                           state.shape == State::Shape::scalar
                               ? Value(tensors[0])
                               : Value(parts_->lists.emplace_back(members_of(tensors))));
  }
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::init(const CallOptions& options) {
  for (std::size_t i = 0; i < parts_->state.size(); ++i) {
    const State& state = parts_->layout.state[i];
    const Value source = state.role == State::Role::weights ? Value(parts_->params) : Value();
    parts_->start({parts_->state[i], state.initial, {"p", source}}, options);
  }
}

void Optimizer::step(std::span<const Tensor> gradients, const CallOptions& options) {
  parts_->arguments[0].value = gradients;
  parts_->kernel(parts_->arguments, options);
}

void Optimizer::to_eval_params(std::span<const Tensor> copy, const CallOptions& options) const {
  if (!parts_->rule->has(Node::Kind::schedule_free))
    throw ArgumentError("Optimizer: only a rule with schedule_free has parameters for evaluation");
  parts_->swap({copy, state("schedule_free_z"), state("schedule_free_b1")[0]}, options);
}

void Optimizer::read_master_weights(std::span<const Tensor> masters,
                                    const CallOptions& options) const {
  const bool has_any = parts_->layout.usage.has_master_weights;
  const std::vector<Value> kept =
      has_any ? members_of(state("master")) : std::vector<Value>(parts_->params.size());
  parts_->runtime.parse(masters_text)({parts_->params, masters, kept}, options);
}

std::vector<std::string> Optimizer::state_names() const {
  std::vector<std::string> names;
  names.reserve(parts_->state.size());
  for (const State& state : parts_->layout.state) names.push_back(state.name);
  return names;
}

std::span<const Tensor> Optimizer::state(std::string_view name) const {
  if (const State* found = parts_->layout.find_state(name))
    return parts_->state[found - parts_->layout.state.data()];
  throw ArgumentError(fmt::format("Optimizer: there is no state '{}'; it has {}",
                                  detail::printable(name), fmt::join(state_names(), ", ")));
}

}  // namespace kiln::optim
