// The safetensors format: a little-endian u64, that many bytes of JSON, then the tensors' bytes
// with no gaps. The JSON maps each name to {"dtype", "shape", "data_offsets": [begin, end]}, and
// "__metadata__" to an object of strings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/dtype.hpp"
#include "tools/cli/file.hpp"

namespace kiln::cli::safetensors {

using Metadata = std::map<std::string, std::string>;

struct Entry {
  std::string name;
  /// As the format spells it, so that a tensor of a dtype that Kiln lacks can still be copied.
  std::string dtype;
  std::vector<std::int64_t> shape;
  /// From the end of the header.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

std::optional<DType> dtype_named(std::string_view spelling);
std::string_view spelling_of(DType dtype);

/// A file whose header has been checked against its size. No tensor is read until it is asked for.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  /// In the order of their names, with "h.2" before "h.10".
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  void read(const Entry& entry, std::span<std::byte> into) const;
  void copy(const Entry& entry, Replacement& to) const;

 private:
  InputFile file_;
  std::uint64_t data_start_ = 0;
  std::vector<Entry> entries_;
  Metadata metadata_;
};

/// A tensor to write: `bytes`, or else the entry as it stands in `source`.
struct Item {
  Entry entry;
  std::span<const std::byte> bytes;
  const Reader* source = nullptr;
};

void write(Replacement& file, std::vector<Item> items, const Metadata& metadata);

}  // namespace kiln::cli::safetensors
