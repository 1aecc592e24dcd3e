// The .kiln files of this folder, which are built into Kiln.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::kernels {

/// The text of a module such as "optim".
std::optional<std::string_view> module_text(std::string_view name);

/// The modules that hold a kernel of their own name.
std::vector<std::string> kernel_names();

}  // namespace kiln::kernels
