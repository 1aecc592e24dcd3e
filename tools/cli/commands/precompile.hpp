// What the two halves of `compile` share.
#pragma once

#include <string_view>
#include <vector>

#include "codegen/target.hpp"
#include "tools/cli/commands.hpp"

namespace kiln::cli {

/// With no names, the target of the device that `run` would take.
std::vector<codegen::Target> parse_targets(const std::vector<std::string>& names,
                                           const Options& options);

/// Builds the request's manifests and lines, and `call_lines`, into a bundle or the cache.
void precompile(const Options& options, const CompileRequest& request, std::string_view call_lines,
                bool json);

}  // namespace kiln::cli
