#include "tools/cli/call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "kiln/detail/path.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/input_files.hpp"
#include "tools/cli/member_names.hpp"
#include "tools/cli/placed_call.hpp"
#include "tools/cli/syntax.hpp"

namespace kiln::cli {
namespace {

using runtime::ParameterInfo;
using Expressions = std::map<std::string, syntax::Expression>;

Expressions parse_arguments(const Kernel& kernel, const std::vector<std::string>& arguments) {
  const std::vector<std::string> names = parameter_names(kernel);
  Expressions expressions;
  for (const std::string& text : arguments) {
    const auto argument = syntax::split_assignment(text);
    if (!argument) {
      throw UsageError(
          fmt::format("an argument is written NAME=VALUE, but got {}; the kernel is {}",
                      quote(text), kernel.signature()));
    }
    const std::string name(argument->name);
    if (std::ranges::find(names, name) == names.end()) {
      throw UsageError(fmt::format("{} has no parameter '{}'{}", kernel.name(), name,
                                   detail::suggestion(name, names)));
    }
    if (!expressions.emplace(name, syntax::parse(*argument)).second) {
      throw UsageError(fmt::format("argument '{}' is given twice", name));
    }
  }
  return expressions;
}

/// Turns each parameter's expression into an operand, an original before its likenesses.
class Resolver {
 public:
  Resolver(const Kernel& kernel, const CallRequest& request, const SharedReader& inputs)
      : parameters_(runtime::parameters_of(kernel)),
        expressions_(parse_arguments(kernel, request.arguments)),
        models_(request.excluded),
        inputs_(inputs),
        seed_(request.seed) {}

  std::vector<Operand> operands() {
    std::vector<Operand> result;
    for (const ParameterInfo& parameter : parameters_) {
      if (const Operand* operand = resolve(parameter)) result.push_back(*operand);
    }
    models_.check_every_pattern_matched();
    return result;
  }

 private:
  const Operand* resolve(const ParameterInfo& parameter) {
    // A likeness that leads back to itself finds the empty place that is made here.
    const auto [place, is_new] = resolved_.try_emplace(parameter.name);
    if (is_new) {
      if (const auto given = expressions_.find(parameter.name); given != expressions_.end()) {
        place->second =
            std::visit([&](const auto& e) { return make(parameter, e); }, given->second);
      } else if (inputs_) {
        place->second = operand_from_inputs(inputs_, parameter);
      }
    }
    return place->second ? &*place->second : nullptr;
  }

  static Operand make(const ParameterInfo& parameter, syntax::Absent /*none*/) {
    return {.parameter = parameter};
  }

  static Operand make(const ParameterInfo& parameter, const syntax::Numbers& numbers) {
    return {
        .parameter = parameter, .numbers = numbers.values, .is_list = numbers.values.size() > 1};
  }

  Operand make(const ParameterInfo& parameter, const syntax::ModelFile& file) {
    return models_.open(detail::expand_path(file.path), parameter);
  }

  Operand make(const ParameterInfo& parameter, const syntax::Tensors& tensors) const {
    Operand operand{.parameter = parameter, .is_list = tensors.is_list};
    for (const runtime::TensorType& type : tensors.types) {
      add_generated(operand, std::to_string(operand.members.size()), type, tensors.contents);
    }
    return operand;
  }

  Operand make(const ParameterInfo& parameter, const syntax::Likeness& likeness) {
    const auto named = std::ranges::find(parameters_, likeness.original, &ParameterInfo::name);
    const Operand* original = named == parameters_.end() ? nullptr : resolve(*named);
    if (original == nullptr || original->members.empty()) {
      throw UsageError(fmt::format("argument '{}' takes the shapes of '{}', which has none",
                                   parameter.name, likeness.original));
    }
    Operand operand{.parameter = parameter, .is_list = original->is_list};
    for (const Member& member : original->members) {
      add_generated(operand, member.name,
                    {likeness.dtype.value_or(member.type.dtype), member.type.shape},
                    likeness.contents);
    }
    return operand;
  }

  void add_generated(Operand& operand, std::string name, runtime::TensorType type,
                     const syntax::Contents& chosen) const {
    if (chosen.is_transposed && (type.shape.size() < 2 || operand.parameter.is_written)) {
      throw UsageError(
          fmt::format("argument '{}' cannot be transposed: only an input with two or more axes can",
                      operand.parameter.name));
    }
    const Fill fill = chosen.fill.value_or(default_fill(type.dtype));
    if (!fits(fill, type.dtype)) {
      throw UsageError(fmt::format("argument '{}' has dtype {}, which cannot be filled with {}{}",
                                   operand.parameter.name, name_of(type.dtype), fill.low,
                                   fill.low < fill.high ? fmt::format("..{}", fill.high) : ""));
    }
    std::uint64_t seed = derive_seed(seed_, operand.members.size());
    for (const char letter : operand.parameter.name) {
      seed = derive_seed(seed, static_cast<unsigned char>(letter));
    }
    operand.members.push_back(
        {std::move(name), std::move(type), Generated{fill, seed}, chosen.is_transposed});
  }

  std::vector<ParameterInfo> parameters_;
  Expressions expressions_;
  ModelFiles models_;
  SharedReader inputs_;
  std::uint64_t seed_;
  std::map<std::string, std::optional<Operand>> resolved_;
};

/// The call that list member `index` makes on its own.
Call member_call(const Call& call, std::size_t index) {
  Call single{.kernel = call.kernel};
  for (const Operand& operand : call.operands) {
    Operand& part = single.operands.emplace_back(Operand{.parameter = operand.parameter});
    const std::size_t i = operand.is_list ? index : 0;
    if (i < operand.numbers.size()) part.numbers = {operand.numbers[i]};
    if (i < operand.members.size()) part.members = {operand.members[i]};
  }
  return single;
}

std::optional<Operand> infer_output(const Call& call, const ParameterInfo& parameter) {
  const auto list = std::ranges::find_if(call.operands, [](const Operand& operand) {
    return operand.is_list && operand.parameter.is_tensor && !operand.members.empty();
  });
  Operand output{.parameter = parameter, .is_list = list != call.operands.end()};
  for (std::size_t i = 0; i < (output.is_list ? list->members.size() : 1); ++i) {
    const Call single = member_call(call, i);
    const PlacedCall placed = PlacedCall::without_data(single, Device::cpu());
    std::optional<runtime::TensorType> type;
    try {
      type = runtime::infer_tensor(call.kernel, placed.arguments(), parameter.name);
    } catch (const ArgumentError& error) {
      if (!output.is_list) throw;
      throw ArgumentError(fmt::format("{} (member {})", error.what(), i));
    }
    if (!type) return std::nullopt;
    output.members.push_back({output.is_list ? list->members[i].name : "", *type, Generated{}});
  }
  return output;
}

void add_omitted_outputs(Call& call) {
  for (const ParameterInfo& parameter : runtime::parameters_of(call.kernel)) {
    if (parameter.is_read || parameter.is_optional || call.find(parameter.name) != nullptr)
      continue;
    if (auto output = infer_output(call, parameter)) call.operands.push_back(std::move(*output));
  }
}

}  // namespace

Tensor Member::tensor(void* data, Device device) const {
  if (!is_transposed) return {data, type.dtype, type.shape, device};
  const std::size_t last = type.shape.size() - 1;
  std::vector<std::int64_t> stored = type.shape;
  std::swap(stored[last - 1], stored[last]);
  const Tensor dense(data, type.dtype, stored, device);
  std::vector<std::int64_t> strides(dense.strides().begin(), dense.strides().end());
  std::swap(strides[last - 1], strides[last]);
  return Tensor(data, type.dtype, type.shape, device).with_strides(strides);
}

std::size_t Member::byte_size() const {
  return static_cast<std::size_t>(tensor().size()) * size_of(type.dtype);
}

std::string Operand::name_of(const Member& member) const {
  return is_list ? parameter.name + "." + member.name : parameter.name;
}

const Operand* Call::find(std::string_view parameter) const {
  const auto found = std::ranges::find_if(
      operands, [&](const Operand& operand) { return operand.parameter.name == parameter; });
  return found == operands.end() ? nullptr : &*found;
}

std::uint64_t Call::bytes_moved() const {
  std::uint64_t bytes = 0;
  for (const Operand& operand : operands) {
    if (!operand.parameter.is_tensor) continue;
    const unsigned passes = operand.parameter.is_read && operand.parameter.is_written ? 2 : 1;
    for (const Member& member : operand.members) bytes += passes * member.byte_size();
  }
  return bytes;
}

Kernel open_kernel(const Runtime& runtime, std::string_view reference) {
  constexpr std::string_view extension = ".kiln";
  if (const std::size_t at = reference.rfind(".kiln:"); at != std::string_view::npos) {
    const std::size_t end = at + extension.size();
    return runtime.load(reference.substr(0, end), reference.substr(end + 1));
  }
  if (reference.find_first_of("./") != std::string_view::npos) return runtime.load(reference);
  const std::vector<std::string> names = runtime::library_kernel_names();
  if (std::ranges::find(names, reference) == names.end()) {
    throw UsageError(fmt::format("{} is neither a .kiln file nor a library kernel ({}){}",
                                 quote(reference), fmt::join(names, ", "),
                                 detail::suggestion(reference, names)));
  }
  return runtime.kernel(reference);
}

Call describe_call(const Runtime& runtime, const CallRequest& request) {
  Call call{.kernel = open_kernel(runtime, request.kernel)};
  if (!request.inputs.empty()) call.inputs = open_inputs(request.inputs, call.kernel);
  call.operands = Resolver(call.kernel, request, call.inputs).operands();
  check_stored_lists_pair_up(call.operands);
  with_member_names(call, [&] { add_omitted_outputs(call); });
  return call;
}

}  // namespace kiln::cli
