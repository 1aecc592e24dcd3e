// One compiled kernel, and its stored form. In the terms of encoding.hpp, version 1 is:
//
//   "kiln-ent"   8 bytes
//   number       the version
//   fields       the key
//   fields       the notes
//   string       the launch plan
//   string       the generated source
//   string       the binary
//   seal
//
// Every later version keeps the magic, the version and the seal where they are, so that any build
// can tell a newer entry from a damaged one.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.hpp"

namespace kiln::cache {

struct Entry {
  Key key;
  /// Recorded for people, such as the toolchain and the compile time. A lookup ignores them.
  std::vector<Field> notes;
  std::string plan;
  std::string source;
  std::string binary;

  bool operator==(const Entry&) const = default;
};

/// A larger file is neither stored nor read into memory.
inline constexpr std::uint64_t max_entry_bytes = std::uint64_t{1} << 30;

std::string encode(const Entry& entry);

/// Throws FormatError if `bytes` are damaged or of another version.
Entry decode(std::string_view bytes);

}  // namespace kiln::cache
