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

/// Throws Error if the cache has evicted any of the entries that were just put there.
void expect_in_cache(const Options& options, const std::vector<std::string>& ids);

/// Builds the request's manifests and lines, and `call_lines`, into a bundle or the cache.
void precompile(Options options, const CompileRequest& request, std::string_view call_lines,
                bool json);

}  // namespace kiln::cli
