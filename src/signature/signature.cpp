#include "src/signature/signature.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "ir/length_choice.hpp"
#include "src/signature/binder.hpp"
#include "src/signature/describe.hpp"
#include "src/signature/empty_list.hpp"
#include "src/signature/layout.hpp"
#include "src/signature/presence.hpp"
#include "src/signature/scalars.hpp"

namespace kiln::signature {
namespace {

using Kind = ir::Parameter::Kind;

bool is_list(const Value& value) {
  return std::holds_alternative<std::span<const Tensor>>(detail::variant_of(value)) ||
         std::holds_alternative<std::span<const Value>>(detail::variant_of(value));
}

std::size_t length_of(const Value& list) {
  const auto* tensors = std::get_if<std::span<const Tensor>>(&detail::variant_of(list));
  return tensors != nullptr ? tensors->size()
                            : std::get<std::span<const Value>>(detail::variant_of(list)).size();
}

Value item_of(const Value& list, std::size_t index) {
  if (const auto* tensors = std::get_if<std::span<const Tensor>>(&detail::variant_of(list)))
    return (*tensors)[index];
  return std::get<std::span<const Value>>(detail::variant_of(list))[index];
}

bool is_nothing(const Value& value) {
  return std::holds_alternative<std::monostate>(detail::variant_of(value));
}

bool same_shape(const Tensor& a, const Tensor& b) {
  if (a.rank() != b.rank()) return false;
  for (std::size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape()[axis] != b.shape()[axis]) return false;
  }
  return true;
}

Rule rule_of(const ir::Kernel& kernel, const ir::Parameter& parameter, bool has_tile_columns) {
  return {.name = parameter.name,
          .dtypes = kernel.possible_dtypes(parameter.type),
          .erased_dimension = parameter.is_erased ? parameter.axes[0].dimension : -1,
          .variable = static_cast<std::int8_t>(parameter.type.variable),
          .dtype = parameter.type.dtype,
          .kind = parameter.kind,
          .is_written = parameter.is_written,
          .has_default_choice = parameter.default_choice != nullptr,
          .has_tile_columns = has_tile_columns && !parameter.is_erased};
}

}  // namespace

Signature::Signature(const ir::Kernel& kernel)
    : kernel_(kernel),
      given_alike_(presences_that_members_share(kernel)),
      dimension_count_(kernel.dimensions.size()),
      order_observers_(kernel) {
  const std::vector<bool> has_tile_columns = tensors_with_tile_columns(kernel);
  for (std::size_t i = 0; i < kernel.declared_parameters(); ++i) {
    const ir::Parameter& parameter = kernel.parameters[i];
    rules_.push_back(rule_of(kernel, parameter, has_tile_columns[i]));
    defaults_.push_back({.bits = parameter.default_value.value_or(ir::Scalar{}).bits});
    default_classes_.push_back({.is_present = parameter.default_value.has_value()});
    if (!parameter.may_be_omitted()) required_ |= std::uint64_t{1} << i;
    if (rules_[i].kind == Kind::constant) constants_.push_back(i);
    needs_classifying_ |= rules_[i].has_tile_columns || rules_[i].has_default_choice;
  }
  for (std::size_t i = 0; i < dimension_count_; ++i) {
    if (kernel.dimensions[i].is_constant) constant_dimensions_.push_back(i);
  }
  for (const auto& [name, allowed] : kernel.type_variables) {
    fallback_types_.push_back(allowed.contains(DType::f32) ? DType::f32 : allowed.members().back());
  }
}

void Signature::bind(std::span<const Argument> arguments, Purpose purpose, Call& call) const {
  Binder(*this, purpose, call).bind(arguments);
}

void Signature::Binder::bind(std::span<const Argument> arguments) {
  match_names(arguments);
  call_.is_list = lists_ != 0;
  const std::size_t members = call_.is_list ? count_members() : 1;
  if (members == 0) check_scalars_of_empty_list();
  call_.device = {};
  call_.group_count = 0;
  call_.parameter_count = rules_.size();
  call_.dimension_count = signature_.dimension_count_;
  call_.members.resize(members);
  grow_to(call_.all_arguments, members * call_.parameter_count);
  grow_to(call_.all_dimensions, members * call_.dimension_count);
  grow_to(call_.all_footprints, members * arguments.size());
  call_.merged.clear();
  call_.footprint_count = call_.widened_count = 0;
  for (member_ = 0; member_ < members; ++member_) bind_member();
  check_overlaps();
}

void Signature::Binder::match_names(std::span<const Argument> arguments) {
  Set given = 0;
  bool has_seen_name = false;
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    const Argument& argument = arguments[position];
    std::size_t index = position;
    if (argument.name.empty()) {
      if (has_seen_name || index >= rules_.size())
        refuse_position(position, arguments.size(), has_seen_name);
    } else {
      has_seen_name = true;
      if (index >= rules_.size() || rules_[index].name != argument.name)
        index = find_name(argument.name);
      if (has(given, index)) refuse_repeat(index);
    }
    given |= only(index);
    if (is_list(argument.value)) lists_ |= only(index);
    values_[index] = &argument.value;
  }
  given_ = given;
}

std::size_t Signature::Binder::find_name(std::string_view name) const {
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].name == name) return i;
  }
  refuse_name(name);
}

std::size_t Signature::Binder::count_members() const {
  const auto first = static_cast<std::size_t>(std::countr_zero(lists_));
  const std::size_t members = length_of(*values_[first]);
  for (std::size_t i = first; i < rules_.size(); ++i) {
    if (!has(lists_, i)) continue;
    const std::size_t length = length_of(*values_[i]);
    if (!declaration(i).per_member) {
      refuse(fmt::format("argument '{}' takes one value for the whole call, but got a list of {}",
                         rules_[i].name, length));
    }
    if (length != members) {
      refuse(fmt::format("argument '{}' is a list of {}, but '{}' is a list of {}", rules_[i].name,
                         length, rules_[first].name, members));
    }
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    const Rule& rule = rules_[i];
    if (has(signature_.required_ & ~given_, i)) refuse_missing(i);
    if (!has(given_ & ~lists_, i) || is_nothing(*values_[i])) continue;
    if (rule.erased_dimension < 0 && !(rule.is_written && declaration(i).per_member)) continue;
    refuse(fmt::format("argument '{}' must be a list of {}, as '{}' is, but got {}", rule.name,
                       members, rules_[first].name, describe(*values_[i])));
  }
  return members;
}

void Signature::Binder::bind_member() {
  if (call_.groups.size() == call_.group_count) call_.groups.emplace_back();
  specialization_ = &call_.groups[call_.group_count];
  specialization_->types.resize(signature_.fallback_types_.size());
  specialization_->arguments.resize(rules_.size());
  specialization_->dimensions.resize(call_.dimension_count);
  specialization_->is_list = call_.is_list;
  arguments_ = call_.all_arguments.data() + member_ * call_.parameter_count;
  dimensions_ = call_.all_dimensions.data() + member_ * call_.dimension_count;
  std::fill_n(dimensions_, call_.dimension_count, -1);
  bound_types_ = 0;
  first_erased_ = nullptr;
  is_contiguous_ = true;
  has_repeating_axis_ = false;

  ir::Specialization::Argument* const specialized = specialization_->arguments.data();
  std::copy_n(signature_.defaults_.data(), rules_.size(), arguments_);
  std::copy_n(signature_.default_classes_.data(), rules_.size(), specialized);
  Value item;
  for (Set rest = given_ | signature_.required_; rest != 0; rest &= rest - 1) {
    const auto i = static_cast<std::size_t>(std::countr_zero(rest));
    const Value* value = has(given_, i) ? values_[i] : nullptr;
    if (has(lists_, i)) value = &(item = item_of(*values_[i], member_));
    if (value == nullptr || is_nothing(*value)) {
      if (has(signature_.required_, i) && purpose_ != Purpose::infer) refuse_missing(i);
      continue;
    }
    specialized[i].is_present = true;
    const Rule& rule = rules_[i];
    if (rule.kind == Kind::tensor) {
      bind_tensor(i, rule, *value);
    } else if (!convert_host_scalar(*value, rule.dtype, arguments_[i].bits)) {
      bind_device_scalar(i, *value);
    }
  }
  for (const std::size_t i : signature_.constants_) specialized[i].constant = arguments_[i].bits;
  if (has_repeating_axis_) check_repeating_axes();
  if (signature_.needs_classifying_) classify();
  if (member_ > 0) check_presence();
  join_group();
}

const Tensor& Signature::Binder::require_device_scalar(std::size_t parameter,
                                                       const Value& value) const {
  const Rule& rule = rules_[parameter];
  const auto* tensor = std::get_if<const Tensor*>(&detail::variant_of(value));
  const bool is_on_gpu =
      tensor != nullptr && (*tensor)->rank() == 0 && !is_host((*tensor)->device());
  if (is_on_gpu && rule.kind == Kind::constant) {
    refuse(parameter,
           "is compiled into the kernel, so the host must know it, but it is on the GPU; "
           "pass its value");
  }
  if (!is_on_gpu || !accepts_device_scalar((*tensor)->dtype(), rule.dtype)) {
    refuse(parameter, scalar_refusal(value, rule.dtype, rule.name));
  }
  return **tensor;
}

void Signature::Binder::bind_device_scalar(std::size_t parameter, const Value& value) {
  const Tensor& tensor = require_device_scalar(parameter, value);
  specialization_->arguments[parameter].on_device = true;
  specialization_->arguments[parameter].device_dtype = tensor.dtype();
  bind_memory(parameter, rules_[parameter], tensor);
}

void Signature::Binder::check_scalars_of_empty_list() const {
  std::vector<Known> known(rules_.size());
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    const bool is_given = has(given_, i) && !is_nothing(*values_[i]);
    if (has(lists_, i) || (!is_given && rules_[i].has_default_choice)) continue;
    if (!is_given && has(signature_.required_, i)) refuse_missing(i);
    known[i].is_present = is_given || signature_.default_classes_[i].is_present;
    if (rules_[i].kind == Kind::tensor) continue;
    std::uint64_t bits = signature_.defaults_[i].bits;
    if (!is_given || convert_host_scalar(*values_[i], rules_[i].dtype, bits)) {
      known[i].bits = bits;
    } else {
      require_device_scalar(i, *values_[i]);
    }
  }
  check_known_requirements(kernel(), known);
}

void Signature::Binder::bind_tensor(std::size_t parameter, const Rule& rule, const Value& value) {
  const auto* given = std::get_if<const Tensor*>(&detail::variant_of(value));
  if (given == nullptr) refuse_non_tensor(parameter, value);
  const Tensor& tensor = **given;
  if (!rule.dtypes.contains(tensor.dtype())) refuse_dtype(parameter, tensor);
  if (rule.variable >= 0) {
    DType& bound = specialization_->types[rule.variable];
    if (has(bound_types_, rule.variable) && bound != tensor.dtype())
      refuse_dtype(parameter, tensor);
    bound = tensor.dtype();
    bound_types_ |= only(rule.variable);
  }
  bind_memory(parameter, rule, tensor);
  if (rule.erased_dimension < 0) return bind_axes(parameter, tensor);
  if (first_erased_ == nullptr) {
    first_erased_ = &tensor;
  } else if (!same_shape(tensor, *first_erased_)) {
    refuse_size(parameter, 0);
  }
  dimensions_[rule.erased_dimension] = tensor.size();
  if (!tensor.is_contiguous()) is_contiguous_ = false;
}

const Tensor& Signature::Binder::with_all_axes(std::size_t parameter, const Tensor& tensor) {
  const ir::Parameter& declared = declaration(parameter);
  const std::size_t rank = declared.axes.size();
  if (tensor.rank() > rank || tensor.rank() + declared.optional_axes() < rank)
    refuse_rank(parameter, tensor);
  std::array<std::int64_t, Tensor::max_rank> shape{};
  std::array<std::int64_t, Tensor::max_rank> strides{};
  shape.fill(1);
  std::ranges::copy_backward(tensor.shape(), shape.begin() + rank);
  std::ranges::copy_backward(tensor.strides(), strides.begin() + rank);
  Tensor whole(tensor.data(), tensor.dtype(), {shape.data(), rank}, tensor.device());
  if (!tensor.is_contiguous()) whole = whole.with_strides({strides.data(), rank});
  if (call_.widened_count == call_.widened.size()) call_.widened.push_back(whole);
  return *(arguments_[parameter].tensor = &(call_.widened[call_.widened_count++] = whole));
}

const Tensor& Signature::Binder::given_tensor(std::size_t parameter) const {
  const Value& all = *values_[parameter];
  const Value value = has(lists_, parameter) ? item_of(all, member_) : all;
  return *std::get<const Tensor*>(detail::variant_of(value));
}

void Signature::Binder::bind_axes(std::size_t parameter, const Tensor& given) {
  const std::vector<ir::Axis>& axes = declaration(parameter).axes;
  const Tensor& tensor = given.rank() == axes.size() ? given : with_all_axes(parameter, given);
  for (std::size_t i = 0; i < tensor.rank(); ++i) {
    const ir::Axis& axis = axes[i];
    has_repeating_axis_ |= axis.broadcasts;
    if (axis.broadcasts) continue;
    if (axis.dimension >= 0 && dimensions_[axis.dimension] < 0)
      dimensions_[axis.dimension] = tensor.shape()[i];
    if (tensor.shape()[i] != (axis.dimension < 0 ? axis.size : dimensions_[axis.dimension])) {
      refuse_size(parameter, i);
    }
  }
}

void Signature::Binder::check_presence() const {
  for (Set rest = signature_.given_alike_ & lists_; rest != 0; rest &= rest - 1) {
    const auto i = static_cast<std::size_t>(std::countr_zero(rest));
    const bool is_present = specialization_->arguments[i].is_present;
    if (is_present == call_.groups.front().arguments[i].is_present) continue;
    refuse(i, fmt::format("is {}, unlike {}; give it for every member or for none",
                          is_present ? "given" : "left out", label(i, 0)));
  }
}

// These wait for the other axes, since a later tensor may be the one that sets the size.
void Signature::Binder::check_repeating_axes() const {
  for (std::size_t parameter = 0; parameter < rules_.size(); ++parameter) {
    const Tensor* tensor = arguments_[parameter].tensor;
    const std::vector<ir::Axis>& axes = declaration(parameter).axes;
    for (std::size_t i = 0; tensor != nullptr && i < axes.size(); ++i) {
      if (!axes[i].broadcasts || tensor->shape()[i] == 1) continue;
      std::int64_t size = axes[i].size;
      if (axes[i].dimension >= 0) {
        std::int64_t& dimension = dimensions_[axes[i].dimension];
        if (dimension < 0) dimension = tensor->shape()[i];
        size = dimension;
      }
      if (tensor->shape()[i] != size) refuse_size(parameter, i);
    }
  }
}

void Signature::Binder::bind_memory(std::size_t parameter, const Rule& rule, const Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  arguments_[parameter] = {&tensor, address};
  if (!has_device_) {
    has_device_ = true;
    call_.device = tensor.device();
    device_parameter_ = parameter;
    device_member_ = member_;
  } else if (tensor.device() != call_.device) {
    refuse_device(parameter, tensor);
  }
  if (!tensor.is_writable() && rule.is_written)
    refuse(parameter, "is written by the kernel, but is read-only");
  if (tensor.size() == 0) return;
  if (!tensor.is_contiguous() && rule.is_written && overlaps_itself(tensor))
    refuse_self_overlap(parameter, tensor);
  if (address == 0) {
    if (purpose_ == Purpose::run) refuse(parameter, "has no data: its pointer is null");
    return;
  }
  if ((address & (size_of(tensor.dtype()) - 1)) != 0 && !is_host(tensor.device()))
    refuse_address(parameter, tensor);
  if (member_ > 0 && !has(lists_, parameter)) return;
  Footprint& footprint = call_.all_footprints[call_.footprint_count++];
  footprint = footprint_of(tensor);
  footprint.member = static_cast<std::uint32_t>(member_);
  footprint.parameter = static_cast<std::uint16_t>(parameter);
  footprint.is_written = rule.is_written;
}

void Signature::Binder::classify() {
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    ir::Specialization::Argument& specialized = specialization_->arguments[i];
    if (rules_[i].has_default_choice && !specialized.is_present) {
      specialized.is_present = true;
      specialized.constant = arguments_[i].bits =
          declaration(i).default_choice->choose({dimensions_, call_.dimension_count});
    }
    if (rules_[i].has_tile_columns && arguments_[i].tensor != nullptr) {
      classify_layout(declaration(i), *arguments_[i].tensor, specialized);
    }
  }
}

void Signature::Binder::join_group() {
  const std::vector<DType>& fallbacks = signature_.fallback_types_;
  for (std::size_t i = 0; i < fallbacks.size(); ++i) {
    if (!has(bound_types_, i)) specialization_->types[i] = fallbacks[i];
  }
  for (std::size_t i = 0; i < call_.dimension_count; ++i) {
    if (dimensions_[i] < 0 && purpose_ != Purpose::infer) dimensions_[i] = 0;
    specialization_->dimensions[i] = 0;
  }
  for (const std::size_t i : signature_.constant_dimensions_)
    specialization_->dimensions[i] = dimensions_[i];
  Member& member = call_.members[member_];
  member.merged = static_cast<std::uint32_t>(call_.merged.size());
  specialization_->strided_rank =
      is_contiguous_
          ? 0
          : merge_axes(kernel(), call_.arguments(member_),
                       signature_.order_observers_.are_in(*specialization_), call_.merged);
  member.group = 0;
  while (member.group < call_.group_count && call_.groups[member.group] != *specialization_)
    ++member.group;
  if (member.group == call_.group_count) ++call_.group_count;
}

void Signature::Binder::check_overlaps() {
  const std::span<Footprint> all(call_.all_footprints.data(), call_.footprint_count);
  // Trying every pair of a few is quicker than sorting them.
  if (all.size() > 8) {
    if (const auto found = call_.conflicts.find(all)) refuse_overlap(*found->first, *found->second);
    return;
  }
  for (auto a = all.begin(); a != all.end(); ++a) {
    for (auto b = a + 1; b != all.end(); ++b) {
      if (conflict(*a, *b)) refuse_overlap(*a, *b);
    }
  }
}

}  // namespace kiln::signature
