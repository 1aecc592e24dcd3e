#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace kiln::cli {

using Json = nlohmann::ordered_json;

/// The output is ASCII, and so safe for a terminal, whatever bytes a name or a path holds.
inline void print_json(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

}  // namespace kiln::cli
