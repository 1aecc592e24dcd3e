#include <fmt/format.h>

#include "ir/print.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"
#include "src/signature/binder.hpp"
#include "src/signature/describe.hpp"

namespace kiln::signature {

std::string Signature::Binder::label(std::size_t parameter, std::size_t member) const {
  const std::string_view name = rules_[parameter].name;
  return has(lists_, parameter) ? fmt::format("'{}[{}]'", name, member) : fmt::format("'{}'", name);
}

void Signature::Binder::refuse(std::string_view message) const {
  throw ArgumentError(fmt::format("{}: {}", kernel().name, message));
}

void Signature::Binder::refuse(std::size_t parameter, std::string_view problem) const {
  refuse(fmt::format("argument {} {}", label(parameter), problem));
}

void Signature::Binder::refuse_position(std::size_t position, std::size_t count,
                                        bool follows_name) const {
  refuse(follows_name
             ? fmt::format("argument {} has no name, but follows one that has", position + 1)
             : fmt::format("takes at most {} arguments, but got {}", rules_.size(), count));
}

void Signature::Binder::refuse_repeat(std::size_t parameter) const {
  refuse(fmt::format("argument '{}' is given twice", rules_[parameter].name));
}

void Signature::Binder::refuse_non_tensor(std::size_t parameter, const Value& value) const {
  refuse(parameter, "must be a tensor, but got " + describe(value));
}

void Signature::Binder::refuse_self_overlap(std::size_t parameter, const Tensor& tensor) const {
  refuse(parameter,
         fmt::format("is written, but its elements overlap: {} has strides [{}]; pass a dense copy",
                     describe(tensor), fmt::join(tensor.strides(), ",")));
}

void Signature::Binder::refuse_overlap(const Footprint& a, const Footprint& b) const {
  const Footprint& written = a.is_written ? a : b;
  const Footprint& other = a.is_written ? b : a;
  refuse(fmt::format("argument {} is written, but overlaps {}; give each its own memory",
                     label(written.parameter, written.member),
                     label(other.parameter, other.member)));
}

void Signature::Binder::refuse_address(std::size_t parameter, const Tensor& tensor) const {
  refuse(parameter,
         fmt::format("is {}, but its address is not a multiple of {}, as a GPU needs; pass a copy",
                     name_of(tensor.dtype()), size_of(tensor.dtype())));
}

void Signature::Binder::refuse_name(std::string_view name) const {
  std::vector<std::string> names;
  for (const Rule& rule : rules_) names.emplace_back(rule.name);
  std::string hint = detail::suggestion(name, names);
  if (hint.empty()) hint = fmt::format("; the parameters are {}", fmt::join(names, ", "));
  refuse(fmt::format("unknown argument '{}'{}", detail::printable(name), hint));
}

void Signature::Binder::refuse_missing(std::size_t parameter) const {
  refuse(parameter, fmt::format("is missing; it is declared as {}",
                                print_parameter(kernel(), declaration(parameter))));
}

void Signature::Binder::refuse_dtype(std::size_t parameter, const Tensor& tensor) const {
  const ir::Type type = declaration(parameter).type;
  for (std::size_t i = 0; type.is_variable() && i < parameter; ++i) {
    if (declaration(i).type != type || arguments_[i].tensor == nullptr) continue;
    refuse(parameter, fmt::format("must have the dtype of {}, {}, but got {}", label(i),
                                  name_of(arguments_[i].tensor->dtype()), describe(tensor)));
  }
  refuse(parameter, fmt::format("must have dtype {}, but got {}",
                                kernel().possible_dtypes(type).listing(), describe(tensor)));
}

void Signature::Binder::refuse_rank(std::size_t parameter, const Tensor& tensor) const {
  const ir::Parameter& declared = declaration(parameter);
  std::string ranks = std::to_string(declared.axes.size());
  if (declared.optional_axes() > 0)
    ranks = fmt::format("{} to {}", declared.axes.size() - declared.optional_axes(), ranks);
  refuse(parameter, fmt::format("must have rank {}, but got {}; it is declared as {}", ranks,
                                describe(tensor), print_parameter(kernel(), declared)));
}

void Signature::Binder::refuse_size(std::size_t parameter, std::size_t axis) const {
  const ir::Parameter& declared = declaration(parameter);
  const ir::Axis& wanted = declared.axes[axis];
  const Tensor& given = given_tensor(parameter);
  const std::string got = describe(given);
  const std::size_t missing = arguments_[parameter].tensor->rank() - given.rank();
  const auto problem = [&](std::int64_t size) {
    if (axis < missing) {
      return fmt::format("must have rank {}, with size {} on axis 0, but got {}",
                         declared.axes.size() - axis, size, got);
    }
    return fmt::format("must have size {}{} on axis {}, but got {}", size,
                       wanted.broadcasts ? " or 1" : "", axis - missing, got);
  };
  if (wanted.dimension < 0) refuse(parameter, problem(wanted.size));
  const auto sets_it = [&](std::size_t i) {
    const Tensor* tensor = arguments_[i].tensor;
    for (std::size_t k = 0; tensor != nullptr && k < declaration(i).axes.size(); ++k) {
      if (declaration(i).axes[k].dimension != wanted.dimension) continue;
      if (declared.is_erased || tensor->shape()[k] == dimensions_[wanted.dimension]) return true;
    }
    return false;
  };
  std::size_t source = 0;
  while (!sets_it(source)) ++source;
  const std::string origin = fmt::format("{}, {}", label(source), describe(given_tensor(source)));
  if (declared.is_erased)
    refuse(parameter, fmt::format("must have the shape of {}, but got {}", origin, got));
  refuse(parameter,
         fmt::format("{}; that axis is '{}', set by {}", problem(dimensions_[wanted.dimension]),
                     kernel().dimensions[wanted.dimension].name, origin));
}

void Signature::Binder::refuse_device(std::size_t parameter, const Tensor& tensor) const {
  refuse(parameter,
         fmt::format("is on {}, but {} is on {}; Kiln moves no data, so put them on one device",
                     describe(tensor.device()), label(device_parameter_, device_member_),
                     describe(call_.device)));
}

}  // namespace kiln::signature
