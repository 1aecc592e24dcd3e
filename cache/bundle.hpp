// Many entries in one read-only file. In the terms of encoding.hpp, version 2 is:
//
//   "kiln-bdl"   8 bytes
//   number       the version
//   number       the length of the index
//   seal         of the 24 bytes above
//
//   fields       the notes                                    +
//   string       the manifest that it was built from          |  the index
//   number       the count of entries, and for each:          |
//     fields       its key                                    |
//     number       its length                                 |
//   seal         of the index                                 +
//
//   the entries (entry.hpp), each with its own seal, in order of id
//
// Version 1 differs only in the format of its manifest, which the manifest's reader migrates.
//
// Entries have a version of their own, so a build can list and rebuild a bundle whose entries it
// cannot read.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/entry.hpp"
#include "cache/listing.hpp"

namespace kiln::cache {

/// A larger file is not read into memory.
inline constexpr std::uint64_t max_bundle_bytes = std::uint64_t{4} << 30;

std::string encode_bundle(const std::vector<Field>& notes, std::string_view manifest,
                          const std::vector<Entry>& entries);

class Bundle {
 public:
  struct Item {
    Key key;
    std::size_t offset = 0, length = 0;
  };

  /// Checks the head and the index, and throws FormatError. An entry is checked when it is read.
  explicit Bundle(std::string bytes);
  /// Throws IoError too.
  static Bundle read(const std::filesystem::path& path);
  /// Whether a file that starts so is meant to be a bundle.
  static bool has_magic(std::string_view bytes);

  [[nodiscard]] const std::vector<Field>& notes() const { return notes_; }
  [[nodiscard]] const std::string& manifest() const { return manifest_; }
  [[nodiscard]] bool is_cut_short() const { return is_cut_short_; }
  /// By id.
  [[nodiscard]] const std::multimap<std::string, Item>& items() const { return items_; }

  /// Null if no item has the whole key.
  [[nodiscard]] const Item* find(const Key& key) const;
  /// Throws FormatError.
  [[nodiscard]] Entry entry(const Item& item) const;
  /// With no path and no time of last use.
  [[nodiscard]] Listed inspect(const Item& item) const;

 private:
  std::string bytes_;
  std::vector<Field> notes_;
  std::string manifest_;
  std::multimap<std::string, Item> items_;
  bool is_cut_short_ = false;
};

}  // namespace kiln::cache
