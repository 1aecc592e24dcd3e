#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>

#include "kiln/detail/text.hpp"
#include "src/optim/compose.hpp"
#include "src/optim/member.hpp"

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

template <typename Entry>
const std::vector<Entry>& entries_of(const Input& input, std::size_t members) {
  const auto& entries = std::get<std::vector<Entry>>(input.value);
  if (entries.size() != members) {
    throw ArgumentError(fmt::format("Optimizer: '{}' has {} entries, but there are {} parameters",
                                    input.name, entries.size(), members));
  }
  return entries;
}

std::vector<MemberLayout> lay_out_members(const Layout& layout, std::span<const Tensor> params,
                                          std::optional<DType> state_dtype) {
  std::vector<MemberLayout> members;
  for (const Tensor& param : params) {
    Member member{
        param.dtype(), {param.shape().begin(), param.shape().end()}, param.size(), state_dtype};
    for (const Input& input : layout.inputs) {
      if (input.kind == Input::Kind::labels)
        member.labels[input.name] = entries_of<Label>(input, params.size())[members.size()];
    }
    members.push_back(lay_out_member(layout, member));
  }
  return members;
}

/// Of an input that has one for each member.
std::vector<Value> values_of(const Input& input, std::span<const MemberLayout> members) {
  std::vector<Value> values;
  for (const MemberLayout& member : members) {
    if (input.kind == Input::Kind::mask) {
      values.emplace_back(entries_of<bool>(input, members.size())[values.size()] ? 1.0 : 0.0);
    } else if (input.kind == Input::Kind::extent) {
      values.emplace_back(member.extents.at(input.name));
    } else {
      values.push_back(std::ranges::count(member.choices, input.name) > 0 ? Value(true) : Value());
    }
  }
  return values;
}

/// The dtypes of the tensors decide the arithmetic and the rounding.
Usage usage_for(const Node& rule, std::span<const Tensor> params, const OptimizerOptions& options) {
  Usage usage{.rounds_stochastically = options.stochastic_rounding,
              .has_master_weights = options.master_weights,
              .has_coded_state = is_code(options.state_dtype)};
  if (options.state_dtype && !usage.has_coded_state)
    require_float("argument 'state_dtype'", *options.state_dtype);
  for (const Tensor& param : params) usage.is_wide |= param.dtype() == DType::f64;
  for (const MemberLayout& member :
       lay_out_members(lay_out(rule, usage), params, options.state_dtype)) {
    for (const auto& [name, array] : member.state) {
      usage.is_wide |= array.dtype == DType::f64;
      usage.has_narrow_state |= size_of(array.dtype) <= 2 && name != "master";
    }
  }
  return usage;
}

Tensor allocated(const State& state, DType dtype, std::span<const std::int64_t> shape,
                 Device device, const Optimizer::Allocator& allocate) {
  const std::size_t bytes = size_of(dtype) * Tensor(nullptr, dtype, shape).size();
  void* const data = bytes > 0 ? allocate(bytes) : nullptr;
  if (bytes > 0 && data == nullptr)
    throw Error(fmt::format("Optimizer: cannot allocate {} bytes for '{}'", bytes, state.name));
  return {data, dtype, shape, device};
}

std::vector<Tensor> allocate_state(const State& state, std::span<const Tensor> params,
                                   std::span<const MemberLayout> members,
                                   const Optimizer::Allocator& allocate) {
  const Device device = params[0].device();
  if (state.shape == State::Shape::scalar)
    return {allocated(state, state.dtype.value_or(DType::f32), {}, device, allocate)};
  std::vector<Tensor> tensors;
  for (const MemberLayout& member : members) {
    const auto own = member.state.find(state.name);
    const auto [dtype, length] =
        own != member.state.end() ? own->second : MemberLayout::Array{DType::boolean, 0};
    const std::array vector{length.value_or(0)};
    tensors.push_back(allocated(state, dtype, length ? vector : params[tensors.size()].shape(),
                                device, allocate));
  }
  return tensors;
}

/// No tensor of state is of bools, but for those that stand for none.
bool is_none(const Tensor& tensor) { return tensor.dtype() == DType::boolean && tensor.rank() > 0; }

/// Those of `tensors` whose members have `state`.
std::vector<Tensor> beside(std::span<const Tensor> state, std::span<const Tensor> tensors) {
  std::vector<Tensor> kept;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (i >= state.size() || !is_none(state[i])) kept.push_back(tensors[i]);
  }
  return kept;
}

/// As a kernel takes them.
std::vector<Value> members_of(std::span<const Tensor> tensors) {
  std::vector<Value> members;
  members.reserve(tensors.size());
  for (const Tensor& tensor : tensors) members.push_back(is_none(tensor) ? Value() : Value(tensor));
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
  const std::vector<MemberLayout> members =
      lay_out_members(parts_->layout, params, options.state_dtype);
  for (const Input& input : parts_->layout.inputs) {
    if (input.kind == Input::Kind::labels) continue;
    arguments.emplace_back(input.name,
                           input.kind == Input::Kind::number
                               ? Value(std::get<double>(input.value))
                               : Value(parts_->lists.emplace_back(values_of(input, members))));
  }
  if (options.stochastic_rounding) {
    std::vector<Value>& ids = parts_->lists.emplace_back();
    for (std::size_t id = 0; id < params.size(); ++id) ids.emplace_back(id);
    arguments.insert(arguments.end(), {{"seed", options.seed}, {"tensor_id", ids}});
  }
  for (const State& state : parts_->layout.state) {
    const auto& tensors =
        parts_->state.emplace_back(allocate_state(state, params, members, allocate));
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
    const std::vector<Tensor>& all = parts_->state[i];
    const std::vector<Tensor> params = beside(all, parts_->params);
    const Value source = state.role == State::Role::weights ? Value(params) : Value();
    parts_->start({beside(all, all), state.initial, {"p", source}}, options);
  }
}

void Optimizer::step(std::span<const Tensor> gradients, const CallOptions& options) {
  parts_->arguments[0].value = gradients;
  parts_->kernel(parts_->arguments, options);
}

void Optimizer::to_eval_params(std::span<const Tensor> copy, const CallOptions& options) const {
  if (!parts_->rule->has(Node::Kind::schedule_free))
    throw ArgumentError("Optimizer: only a rule with schedule_free has parameters for evaluation");
  const std::span<const Tensor> z = state("schedule_free_z");
  parts_->swap({beside(z, copy), beside(z, z), state("schedule_free_b1")[0]}, options);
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
