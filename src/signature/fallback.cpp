#include "src/signature/fallback.hpp"

#include <algorithm>

#include "ir/length_choice.hpp"
#include "kiln/tensor.hpp"
#include "src/signature/key.hpp"

namespace kiln::signature {
namespace {

/// Gives up one fact about a tensor's layout, unless none is left. With no unit stride, a binary
/// also finds out at run time which axes repeat.
bool weaken(ir::Specialization::Argument& argument) {
  if (argument.is_aligned) {
    argument.is_aligned = false;
  } else if (argument.has_unit_stride) {
    argument.has_unit_stride = argument.is_transposed = false;
  } else if (argument.repeats != 0) {
    argument.repeats = 0;
  } else {
    return false;
  }
  return true;
}

/// A dense call has no merged axes to give, so nothing stands in for a dense binary.
bool widen(int& strided_rank) {
  if (strided_rank == 0 || strided_rank == Tensor::max_rank) return false;
  strided_rank = strided_rank == 2 ? 4 : Tensor::max_rank;
  return true;
}

}  // namespace

std::vector<bool> absent_dimensions(const ir::Kernel& kernel,
                                    const ir::Specialization& specialization) {
  std::vector<bool> is_absent(kernel.dimensions.size(), true);
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    for (const ir::Axis& axis : kernel.parameters[i].axes) {
      if (axis.dimension >= 0 && specialization.arguments[i].is_present)
        is_absent[axis.dimension] = false;
    }
  }
  return is_absent;
}

std::vector<ir::Specialization> with_fallbacks(const ir::Kernel& kernel,
                                               const ir::Specialization& specialization) {
  constexpr std::size_t most_variants = 64;
  std::vector<ir::Specialization> all{specialization};
  const auto add_to_each = [&](const auto& change) {
    for (ir::Specialization copy : std::vector(all)) {
      change(copy);
      all.push_back(std::move(copy));
    }
  };
  const std::vector<bool> is_absent = absent_dimensions(kernel, specialization);
  bool has_erased = false;
  for (std::size_t i = 0; i < specialization.arguments.size(); ++i) {
    has_erased |= kernel.parameters[i].is_erased && specialization.arguments[i].is_present;
    if (!kernel.parameters[i].default_choice || all.size() >= most_variants) continue;
    for (ir::Specialization other : std::vector(all)) {
      for (const std::uint64_t value : kernel.parameters[i].default_choice->candidates(is_absent)) {
        other.arguments[i].constant = value;
        if (value != specialization.arguments[i].constant) all.push_back(other);
      }
    }
  }
  if (has_erased) add_to_each([](ir::Specialization& dense) { dense.strided_rank = 0; });
  add_to_each([&](ir::Specialization& general) {
    if (has_erased) general.strided_rank = Tensor::max_rank;
    for (ir::Specialization::Argument& argument : general.arguments) {
      while (weaken(argument)) {
      }
    }
  });
  return all;
}

std::optional<StandIn> stand_in(const ir::Kernel& kernel, const ir::Specialization& wanted,
                                const cache::Key& wanted_key, const cache::Key& offered) {
  if (!std::ranges::equal(wanted_key.fields, offered.fields, {}, &cache::Field::name,
                          &cache::Field::name)) {
    return std::nullopt;
  }
  StandIn result{wanted};
  std::size_t arguments = 0;
  for (std::size_t i = 0; i < offered.fields.size(); ++i) {
    const auto& [name, value] = offered.fields[i];
    const std::size_t index = name.starts_with(argument_prefix) ? arguments++ : SIZE_MAX;
    if (name == "target" || value == wanted_key.fields[i].value) continue;
    if (name == "layout") {
      for (int& rank = result.specialization.strided_rank; describe_rank(rank) != value;
           ++result.loss) {
        if (!widen(rank)) return std::nullopt;
      }
    } else if (index != SIZE_MAX) {
      for (; describe_argument(kernel, index, result.specialization) != value; ++result.loss) {
        if (!weaken(result.specialization.arguments[index])) return std::nullopt;
      }
    } else {
      return std::nullopt;
    }
  }
  return result;
}

}  // namespace kiln::signature
