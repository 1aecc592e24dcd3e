#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <vector>

#include "ir/kernel.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::runtime {

/// The kernel of that name, or with no name the only one. `origin` is the subject of an error.
inline ir::Kernel choose_kernel(std::vector<ir::Kernel> kernels, std::string_view name,
                                std::string_view origin) {
  std::vector<std::string> names;
  for (ir::Kernel& kernel : kernels) {
    if (kernel.name == name || (name.empty() && kernels.size() == 1)) return std::move(kernel);
    names.push_back(kernel.name);
  }
  if (names.empty()) throw CompileError(fmt::format("{} holds no kernel", origin));
  throw ArgumentError(fmt::format("{} {}; it has {}", origin,
                                  name.empty()
                                      ? "holds several kernels, so name one"
                                      : fmt::format("has no kernel '{}'", detail::printable(name)),
                                  fmt::join(names, ", ")));
}

}  // namespace kiln::runtime
