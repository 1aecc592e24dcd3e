#include "src/runtime/failure.hpp"

#include <fmt/format.h>

#include "codegen/plan.hpp"

namespace kiln::runtime {

std::string describe(const codegen::Failure& failure) {
  const codegen::Requirement& failed = failure.launch->checks[failure.check];
  std::vector<ir::Scalar> values(failed.dtypes.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] =
        ir::Scalar::load(failed.dtypes[i], reinterpret_cast<const std::byte*>(&failure.values[i]));
  }
  return ir::format_message(failed.format, values) +
         (failure.member >= 0 ? fmt::format(" (member {})", failure.member) : "");
}

}  // namespace kiln::runtime
