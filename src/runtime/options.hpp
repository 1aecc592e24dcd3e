// Settings as text, as the environment, C and Python give them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "kiln/kiln.hpp"

namespace kiln::runtime {

/// Sets the member `name` as its variable would. Throws ArgumentError.
void set_option(Options& options, std::string_view name, std::string_view value);

/// For options that a host has filled in itself. `set_option` expands the paths that it is given.
Options expand_paths(Options options);

/// Whether the member is a path or a name, and so would take any text, such as "false".
bool is_text_option(std::string_view name);

/// Bytes, or a size such as "500M" or "1.5 GiB", in powers of 1024.
std::optional<std::uint64_t> read_size(std::string_view text);

}  // namespace kiln::runtime
