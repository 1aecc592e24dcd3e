// What the compiler reports of each grid, for `compile --explain` and `cache show`.
#pragma once

#include <string_view>
#include <vector>

#include "codegen/report.hpp"
#include "tools/cli/json.hpp"

namespace kiln::cli {

/// A table for each grid, and then its remarks.
void print_grids(const std::vector<codegen::GridReport>& grids, std::string_view target);

/// Adds to the lists `grids` and `remarks` of `report`, and makes them if it has none.
void add_grids_to_json(const std::vector<codegen::GridReport>& grids, std::string_view entry,
                       std::string_view target, Json& report);

}  // namespace kiln::cli
