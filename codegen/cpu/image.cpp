#include "codegen/cpu/image.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "codegen/cpu/image_format.hpp"
#include "codegen/cpu/imports.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Image::Image(std::string_view bytes) {
  ImageContents contents = decode_image(bytes);
  for (const auto& [name, offset] : contents.imports) {
    void* address = find_import(name);
    if (address == nullptr) {
      throw Error(fmt::format("malformed CPU image: it imports the unknown function '{}'",
                              detail::printable(name)));
    }
    std::memcpy(&contents.memory[offset], static_cast<void*>(&address), sizeof address);
  }
  for (const auto& [name, offset] : contents.entries) entries_.emplace(name, offset);

  const std::size_t size = contents.memory.size();
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw Error(fmt::format("cannot map {} bytes for a CPU kernel: {}", size, last_error()));
  }
  memory_ = {static_cast<char*>(pages), Unmap{size}};
  std::memcpy(pages, contents.memory.data(), size);
  if (mprotect(pages, size, PROT_READ | PROT_EXEC) != 0) {
    throw Error(fmt::format(
        "cannot make a CPU kernel executable: {}; allow generated code for this process (SELinux's "
        "execmem, systemd's MemoryDenyWriteExecute), or set KILN_INTERPRET=1",
        last_error()));
  }
}

void* Image::function(std::string_view name) const {
  const auto entry = entries_.find(name);
  if (entry == entries_.end()) {
    throw Error(fmt::format("the CPU image has no function '{}'", detail::printable(name)));
  }
  return memory_.get() + entry->second;
}

void Image::Unmap::operator()(char* memory) const { munmap(memory, size); }

}  // namespace kiln::codegen
