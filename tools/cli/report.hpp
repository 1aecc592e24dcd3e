// How commands show their results to people. json.hpp is the same for programs.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cli {

using Row = std::vector<std::string>;

/// Aligns the columns, and makes every cell printable.
void print_table(const std::vector<Row>& rows);

/// Keeps line breaks and tabs, makes the rest printable, and ends the last line.
std::string printable_lines(std::string_view text, std::string_view indent = "");

/// Such as "1.25 ms".
std::string format_time(std::chrono::duration<double> time);
/// Such as "2.49 GB", in powers of 1000.
std::string format_bytes(std::uint64_t bytes);
/// Such as "1 tensor" and "1,024 tensors".
std::string format_count(std::uint64_t count, std::string_view one, std::string_view many);

}  // namespace kiln::cli
