#include "src/signature/request.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "ir/length_choice.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"
#include "src/signature/fallback.hpp"
#include "src/signature/key.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::signature {
namespace {

constexpr std::size_t most_choices = 10'000;

/// A word with one of its alternatives chosen. A mode has no name.
struct Choice {
  std::string_view name, value;
};

struct TensorWords {
  std::optional<DType> dtype;
  std::optional<std::vector<std::int64_t>> shape;
  std::vector<std::string_view> classes;
};

template <typename Item>
std::optional<std::size_t> index_named(const std::vector<Item>& items, std::string_view name) {
  const auto found = std::ranges::find(items, name, &Item::name);
  return found == items.end() ? std::nullopt : std::optional(found - items.begin());
}

/// Makes up a call that fits one choice of the words, and binds it.
class ImaginedCall {
 public:
  ImaginedCall(const ir::Kernel& kernel, std::span<const Choice> choices)
      : kernel_(kernel),
        parameters_(kernel.parameters.data(), kernel.declared_parameters()),
        types_(kernel.type_variables.size()),
        sizes_(kernel.dimensions.size()),
        tensors_(parameters_.size()) {
    for (const auto& [name, value] : choices) {
      if (name.empty()) {
        modes_.push_back(value);
      } else if (!given_.emplace(name, value).second) {
        refuse(name, "is given twice");
      }
    }
    // A wrong value is blamed on its own word, and not on one that refers to it.
    for (const bool refers : {false, true}) {
      for (const auto& [name, value] : given_) {
        if (given_.contains(value) == refers) read_variable(name);
      }
    }
    for (std::size_t i = 0; i < parameters_.size(); ++i) read_tensor(i);
  }

  ir::Specialization bind(const Signature& signature) {
    std::vector<Argument> arguments;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      arguments.emplace_back(parameters_[i].name,
                             parameters_[i].is_tensor() ? tensor(i) : scalar(i));
    }
    Call call;
    signature.bind(arguments, Purpose::describe, call);
    ir::Specialization result = call.groups.front();
    const std::vector<bool> is_classed = tensors_with_tile_columns(kernel_);
    std::vector<std::int64_t> sizes = lengths();
    const std::vector<bool> is_absent = absent_dimensions(kernel_, result);
    for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] *= is_absent[i] ? 0 : 1;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (tensors_[i] && is_classed[i]) apply_classes(i, result.types, result.arguments[i]);
      if (parameters_[i].default_choice && !value_of(parameters_[i].name))
        result.arguments[i].constant = parameters_[i].default_choice->choose(sizes);
    }
    for (const std::string_view mode : modes_) apply_mode(mode, result);
    check_modes_agree();
    return result;
  }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const {
    throw ArgumentError(fmt::format("{}: '{}' {}", kernel_.name, detail::printable(name), problem));
  }

  [[noreturn]] void refuse_value(std::string_view name, std::string_view wanted) const {
    const std::string_view value = given_.at(name);
    const bool looks_like_list = value.find(',', value.rfind(']') + 1) != std::string_view::npos ||
                                 value.find("],") != std::string_view::npos;
    refuse(name, fmt::format("cannot be '{}': {}", detail::printable(value),
                             looks_like_list ? "write alternatives with '|', and a call with lists "
                                               "as the word 'list'"
                                             : wanted));
  }

  /// Nothing if it is left out or "none".
  [[nodiscard]] std::optional<std::string_view> value_of(std::string_view name) const {
    const auto found = given_.find(name);
    if (found == given_.end()) return std::nullopt;
    std::string_view value = found->second;
    // A name may also be a dtype or a flag, which then keeps its meaning.
    const auto other = given_.find(value);
    if (other != given_.end() && !read_dtype(value) && !read_scalar(value) && value != "none") {
      value = other->second;
    }
    return value == "none" || value == "None" ? std::nullopt : std::optional(value);
  }

  [[nodiscard]] DType dtype_in(std::string_view name, std::string_view text) const {
    if (const auto dtype = read_dtype(text)) return *dtype;
    refuse_value(name, "a dtype is " + ir::all_dtypes.listing());
  }

  [[nodiscard]] std::int64_t size_in(std::string_view name, std::string_view text) const {
    const auto size = read_number<std::int64_t>(text);
    if (!size || *size < 0) refuse_value(name, "a size is a whole number from 0 up");
    return *size;
  }

  void read_variable(std::string_view name) {
    if (index_named(kernel_.parameters, name).value_or(SIZE_MAX) < parameters_.size()) return;
    const std::string_view value = value_of(name).value_or("none");
    if (const auto variable = index_named(kernel_.type_variables, name)) {
      types_[*variable] = dtype_in(name, value);
    } else if (const auto dimension = index_named(kernel_.dimensions, name)) {
      sizes_[*dimension] = size_in(name, value);
    } else {
      std::vector<std::string> names;
      for (const ir::Parameter& parameter : parameters_) names.push_back(parameter.name);
      for (const ir::TypeVariable& known : kernel_.type_variables) names.push_back(known.name);
      for (const ir::Dimension& known : kernel_.dimensions) names.push_back(known.name);
      refuse(name, "is no parameter, type variable or dimension" + detail::suggestion(name, names));
    }
  }

  [[nodiscard]] TensorWords tensor_words(std::string_view name, std::string_view text,
                                         std::size_t depth = 0) const {
    TensorWords words;
    std::string_view inside = take_until(text, ":");
    const bool has_shape = inside.find('[') != std::string_view::npos;
    if (has_shape && inside.find(']') + 1 != inside.size()) {
      refuse_value(name, "write a tensor as f32 or f32[4,8]");
    }
    const std::string_view dtype = take_until(inside, "[");
    inside = take_until(inside, "]");
    if (is_identifier(inside)) {
      const auto original = value_of(inside);
      if (!original || depth > given_.size()) refuse_value(name, "the name in it has no tensor");
      words = tensor_words(inside, *original, depth + 1);
      words.classes.clear();
    } else if (has_shape) {
      words.shape.emplace();
      while (!inside.empty()) words.shape->push_back(size_in(name, take_until(inside, ",")));
    }
    if (!dtype.empty() || !has_shape) words.dtype = dtype_in(name, dtype);
    while (!text.empty()) {
      const std::string_view word = take_until(text, ":");
      // The command line's fills say nothing of a key.
      if (read_scalar(word) || word.find("..") != std::string_view::npos) continue;
      if (word != "unit-stride" && word != "strided" && word != "transposed" && word != "one-row" &&
          word != "one-column" && word != "aligned") {
        refuse_value(
            name,
            "after ':' write aligned, unit-stride, strided, transposed, one-row or one-column");
      }
      words.classes.push_back(word);
    }
    return words;
  }

  /// What a tensor says of types and sizes holds for the tensors that say nothing.
  void read_tensor(std::size_t index) {
    const ir::Parameter& parameter = parameters_[index];
    const auto value = value_of(parameter.name);
    if (!parameter.is_tensor()) return;
    if (!value && !given_.contains(parameter.name) && !parameter.is_optional)
      tensors_[index].emplace();
    if (!value) return;
    TensorWords& words = tensors_[index].emplace(tensor_words(parameter.name, *value));
    if (words.shape && words.shape->size() + parameter.optional_axes() >= parameter.axes.size()) {
      while (words.shape->size() < parameter.axes.size())
        words.shape->insert(words.shape->begin(), 1);
    }
    if (parameter.is_erased && !words.classes.empty()) {
      refuse_value(parameter.name, "the layout of [*n] tensors is a word such as strided2");
    }
    if (parameter.type.is_variable() && words.dtype) {
      std::optional<DType>& type = types_[parameter.type.variable];
      if (!type) type = words.dtype;
      if (given_.contains(kernel_.name_of(parameter.type)) && type != words.dtype) {
        refuse_value(parameter.name, fmt::format("its type {} is given as {}",
                                                 kernel_.name_of(parameter.type), name_of(*type)));
      }
    }
    if (!words.shape || parameter.is_erased || words.shape->size() != parameter.axes.size()) return;
    for (std::size_t i = 0; const ir::Axis& axis : parameter.axes) {
      const std::int64_t size = (*words.shape)[i++];
      if (axis.dimension < 0 || (axis.broadcasts && size == 1)) continue;
      if (!sizes_[axis.dimension]) sizes_[axis.dimension] = size;
    }
  }

  /// One that is not given counts as long, or along an optional axis as 1.
  [[nodiscard]] std::vector<std::int64_t> lengths() const {
    std::vector<std::int64_t> all(sizes_.size(), std::int64_t{1} << 29);
    for (const ir::Parameter& parameter : parameters_) {
      for (const ir::Axis& axis : parameter.axes) {
        if (axis.dimension < 0) continue;
        std::int64_t& length = all[axis.dimension];
        length = sizes_[axis.dimension].value_or(axis.is_optional ? 1 : length);
      }
    }
    return all;
  }

  [[nodiscard]] std::int64_t size_along(const ir::Axis& axis) const {
    if (axis.dimension < 0) return axis.size;
    if (sizes_[axis.dimension]) return *sizes_[axis.dimension];
    if (const ir::Dimension& dimension = kernel_.dimensions[axis.dimension];
        dimension.is_constant) {
      refuse(dimension.name,
             fmt::format("is compiled in, so it needs a size, as in {}=64", dimension.name));
    }
    if (axis.is_optional) return 1;
    // Rows of 16 are aligned in every dtype, and an axis of 2 does not repeat.
    const bool ends_a_shape = std::ranges::any_of(parameters_, [&](const ir::Parameter& p) {
      return !p.axes.empty() && p.axes.back().dimension == axis.dimension;
    });
    return ends_a_shape ? 16 : 2;
  }

  Value tensor(std::size_t index) {
    if (!tensors_[index]) return std::nullopt;
    const ir::Parameter& parameter = parameters_[index];
    std::optional<DType> dtype = tensors_[index]->dtype;
    if (!dtype) {
      dtype = parameter.type.is_variable() ? types_[parameter.type.variable] : parameter.type.dtype;
    }
    if (!dtype) {
      refuse(parameter.name,
             fmt::format("needs a dtype, as in {0}={2} or {1}={2}", parameter.name,
                         kernel_.name_of(parameter.type),
                         name_of(kernel_.possible_dtypes(parameter.type).members().front())));
    }
    std::vector<std::int64_t> shape;
    if (tensors_[index]->shape && !parameter.is_erased) {
      shape = *tensors_[index]->shape;
    } else {
      for (const ir::Axis& axis : parameter.axes) shape.push_back(size_along(axis));
    }
    return storage_.emplace_back(nullptr, *dtype, shape, Device::cuda());
  }

  Value scalar(std::size_t index) {
    const ir::Parameter& parameter = parameters_[index];
    const auto value = value_of(parameter.name);
    if (!value) {
      const bool matters = parameter.kind == ir::Parameter::Kind::constant ||
                           parameter.may_be_omitted() || given_.contains(parameter.name);
      return matters ? Value() : Value(0);
    }
    const std::span<const std::int64_t> no_axes;
    if (value->starts_with("nan(0x") && ir::is_float(parameter.type.dtype)) {
      std::from_chars(value->begin() + 6, value->end(), nans_.emplace_back(), 16);
      return storage_.emplace_back(&nans_.back(), parameter.type.dtype, no_axes);
    }
    if (const auto number = read_scalar(*value)) return *number;
    if (value->find("[]") == std::string_view::npos) {
      refuse_value(parameter.name, "write a number, true or false, or f32[] for one on a GPU");
    }
    const auto dtype = tensor_words(parameter.name, *value).dtype.value_or(parameter.type.dtype);
    return storage_.emplace_back(nullptr, dtype, no_axes, Device::cuda());
  }

  void apply_classes(std::size_t index, std::span<const DType> types,
                     ir::Specialization::Argument& argument) const {
    const std::vector<ir::Axis>& axes = parameters_[index].axes;
    const std::vector<std::string_view>& words = tensors_[index]->classes;
    if (std::ranges::count(words, "transposed") > 0) {
      if (!may_be_transposed(parameters_[index]))
        refuse_value(parameters_[index].name, "it has no transposed layout");
      const ir::Axis& inner = axes[axes.size() - 2];
      const std::int64_t size = inner.dimension < 0 ? inner.size : lengths()[inner.dimension];
      argument.is_transposed = true;
      argument.is_aligned = size * size_of(parameters_[index].type.in(types)) % 16 == 0;
    }
    for (const std::string_view word : words) {
      if (word == "aligned" && words.size() > 1)
        refuse_value(parameters_[index].name, "'aligned' stands alone");
      if (word == "aligned") argument.is_aligned = argument.has_unit_stride;
      if (word == "transposed" || word == "aligned") continue;
      if (word == "strided") argument.has_unit_stride = argument.is_transposed = false;
      if (!word.starts_with("one-")) {
        argument.is_aligned = false;
        continue;
      }
      const std::size_t from_last = word == "one-row" ? 1 : 0;
      if (from_last >= axes.size() || !axes[axes.size() - 1 - from_last].broadcasts) {
        refuse_value(parameters_[index].name, "that axis cannot repeat");
      }
      argument.repeats |= 1U << from_last;
      argument.is_aligned &= !axes.back().broadcasts;
    }
  }

  void apply_mode(std::string_view mode, ir::Specialization& result) const {
    if (mode == "single" || mode == "list") {
      result.is_list = mode == "list";
      if (result.is_list && !kernel_.takes_lists()) refuse(mode, "needs a [*n] or each parameter");
    } else if (mode == "dense") {
      result.strided_rank = 0;
    } else if (mode == "strided2" || mode == "strided4" || mode == "strided16") {
      result.strided_rank = read_number<int>(mode.substr(7)).value_or(0);
      if (std::ranges::none_of(parameters_, &ir::Parameter::is_erased)) {
        refuse(mode, "needs a [*n] parameter");
      }
    } else {
      refuse(mode,
             "is neither NAME=VALUE nor single, list, dense, strided2, strided4 or strided16");
    }
  }

  void check_modes_agree() const {
    std::string_view call, layout;
    for (const std::string_view mode : modes_) {
      std::string_view& earlier = mode == "single" || mode == "list" ? call : layout;
      if (!earlier.empty() && earlier != mode) {
        refuse(mode, fmt::format("contradicts '{0}'; for both, write {0}|{1}", earlier, mode));
      }
      earlier = mode;
    }
  }

  const ir::Kernel& kernel_;
  std::span<const ir::Parameter> parameters_;
  std::map<std::string_view, std::string_view> given_;
  std::vector<std::string_view> modes_;
  std::vector<std::optional<DType>> types_;
  std::vector<std::optional<std::int64_t>> sizes_;
  /// Set for each tensor that the call has.
  std::vector<std::optional<TensorWords>> tensors_;
  std::deque<Tensor> storage_;
  std::deque<std::uint64_t> nans_;
};

std::string classes_of(const ir::Parameter& parameter,
                       const ir::Specialization::Argument& argument) {
  std::string text;
  if (argument.is_aligned && parameter.axes.back().broadcasts) text = ":aligned";
  if (!argument.is_aligned) text = argument.has_unit_stride ? ":unit-stride" : ":strided";
  if (argument.is_transposed) text += ":transposed";
  if ((argument.repeats & 2) != 0) text += ":one-row";
  if ((argument.repeats & 1) != 0) text += ":one-column";
  return text;
}

}  // namespace

std::string to_words(const ir::Kernel& kernel, const ir::Specialization& specialization) {
  const std::vector<bool> is_classed = tensors_with_tile_columns(kernel);
  std::string text;
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    const ir::Parameter& parameter = kernel.parameters[i];
    const ir::Specialization::Argument& argument = specialization.arguments[i];
    if (!argument.is_present) continue;
    std::string value;
    if (parameter.is_tensor()) {
      value = name_of(parameter.type.in(specialization.types));
      if (is_classed[i]) value += classes_of(parameter, argument);
    } else if (argument.on_device) {
      value = fmt::format("{}[]", name_of(argument.device_dtype));
    } else if (parameter.kind == ir::Parameter::Kind::constant) {
      value = describe_argument(kernel, i, specialization);
    } else if (parameter.is_optional) {
      value = "0";
    }
    if (!value.empty()) text += fmt::format(" {}={}", parameter.name, value);
  }
  for (std::size_t i = 0; i < kernel.dimensions.size(); ++i) {
    if (!kernel.dimensions[i].is_constant) continue;
    text += fmt::format(" {}={}", kernel.dimensions[i].name, specialization.dimensions[i]);
  }
  if (specialization.strided_rank > 0)
    text += fmt::format(" strided{}", specialization.strided_rank);
  return specialization.is_list ? text + " list" : text;
}

std::vector<ir::Specialization> from_words(const ir::Kernel& kernel,
                                           std::span<const std::string> words) {
  std::vector<std::vector<Choice>> all{{}};
  for (std::string_view rest : words) {
    const bool is_mode = rest.find('=') == std::string_view::npos;
    const std::string_view name = is_mode ? "" : take_until(rest, "=");
    const auto count = static_cast<std::size_t>(std::ranges::count(rest, '|')) + 1;
    const std::size_t before = all.size();
    if (count > most_choices / before) {
      throw ArgumentError(fmt::format("{}: the alternatives multiply to more than {} requests",
                                      kernel.name, most_choices));
    }
    for (std::size_t i = before; i < count * before; ++i) all.push_back(all[i % before]);
    for (std::size_t i = 0; i < count; ++i) {
      const Choice choice{name, take_until(rest, "|")};
      for (auto& choices : std::span(all).subspan(i * before, before)) choices.push_back(choice);
    }
  }
  const Signature signature(kernel);
  std::vector<ir::Specialization> result;
  for (const auto& choices : all) result.push_back(ImaginedCall(kernel, choices).bind(signature));
  return result;
}

}  // namespace kiln::signature
