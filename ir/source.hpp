// Kernel text, places in it, and errors that point at them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln::ir {

struct SourceFile {
  std::string name;
  std::string text;
};

/// A run of bytes in a file. Whoever holds a location keeps its file alive.
struct Location {
  const SourceFile* file = nullptr;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
  std::uint32_t line = 0;

  /// Counts characters from 1. The location must have a file.
  [[nodiscard]] std::size_t column() const;
  /// "file:line:column"
  [[nodiscard]] std::string to_string() const;

  friend bool operator==(const Location&, const Location&) = default;
};

/// The heading, the source line and a caret, as a compiler prints them.
std::string diagnostic(Location where, std::string_view message, std::string_view note = {},
                       std::string_view severity = "error: ");

/// Throws a CompileError that holds the diagnostic.
[[noreturn]] void fail(Location where, std::string_view message, std::string_view note = {});

}  // namespace kiln::ir
