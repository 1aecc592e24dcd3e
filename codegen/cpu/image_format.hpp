// An image, with every number a little-endian u32:
//
//   "KIMG", version
//   number of entries, then for each: offset of its code, length of its name, name
//   number of imports, then for each: offset of its 8-byte address, length of its name, name
//   size of the memory, then the memory: code and constants, to be placed at the start of a page
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::codegen {

struct ImageContents {
  struct Symbol {
    std::string name;
    std::uint32_t offset = 0;
  };

  std::vector<Symbol> entries, imports;
  std::string memory;
};

std::string encode_image(const ImageContents& contents);

/// Throws Error unless `bytes` are exactly one image whose symbols lie within its memory.
ImageContents decode_image(std::string_view bytes);
[[nodiscard]] bool starts_as_image(std::string_view bytes);

}  // namespace kiln::codegen
