#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace kiln::codegen {

/// CPU code that is ready to call. Loading it needs no LLVM, and no page of it is ever writable
/// and executable at once.
class Image {
 public:
  /// Copies `bytes`, which Llvm::compile made. Throws Error if they are malformed.
  explicit Image(std::string_view bytes);

  /// An entry's address, valid until the Image is destroyed. Throws Error if there is none.
  [[nodiscard]] void* function(std::string_view name) const;

 private:
  struct Unmap {
    std::size_t size;
    void operator()(char* memory) const;
  };

  std::unique_ptr<char, Unmap> memory_;
  std::map<std::string, std::uint32_t, std::less<>> entries_;
};

}  // namespace kiln::codegen
