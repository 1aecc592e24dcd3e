#include "codegen/cpu/link.hpp"

#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "codegen/cpu/image_format.hpp"
#include "codegen/cpu/imports.hpp"
#include "kiln/detail/internal_error.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::codegen {
namespace {

constexpr std::size_t page_size = 4096;
constexpr char trap = '\xcc';
/// `jmp *2(%rip)`, padded so that the address which follows it is aligned.
constexpr std::string_view import_jump{"\xff\x25\x02\x00\x00\x00\xcc\xcc", 8};

[[noreturn]] void refuse(std::string_view reason) {
  throw CompileError(fmt::format("cannot link the generated code: {}", reason));
}

std::string_view slice(std::string_view bytes, std::size_t offset, std::size_t size) {
  detail::expect(offset <= bytes.size() && size <= bytes.size() - offset,
                 "LLVM's object file is cut short");
  return bytes.substr(offset, size);
}

template <typename Record>
std::vector<Record> records(std::string_view bytes) {
  std::vector<Record> result(bytes.size() / sizeof(Record));
  if (!result.empty()) std::memcpy(result.data(), bytes.data(), result.size() * sizeof(Record));
  return result;
}

class Linker {
 public:
  explicit Linker(std::string_view object) : object_(object) {
    const Elf64_Ehdr header = records<Elf64_Ehdr>(slice(object, 0, sizeof(Elf64_Ehdr)))[0];
    detail::expect(object.starts_with(ELFMAG) && header.e_machine == EM_X86_64,
                   "LLVM's object file is not x86-64 ELF");
    sections_ =
        records<Elf64_Shdr>(slice(object, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)));
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type != SHT_SYMTAB) continue;
      symbols_ = records<Elf64_Sym>(bytes_of(section));
      names_ = bytes_of(sections_.at(section.sh_link));
    }
  }

  ImageContents run() && {
    for (const Elf64_Shdr& section : sections_) places_.push_back(place(section));
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type != SHT_RELA) continue;
      const std::optional<std::size_t> base = places_.at(section.sh_info);
      if (!base) continue;
      for (const Elf64_Rela& entry : records<Elf64_Rela>(bytes_of(section))) relocate(*base, entry);
    }
    for (const Elf64_Sym& symbol : symbols_) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || ELF64_ST_BIND(symbol.st_info) == STB_LOCAL) {
        continue;
      }
      image_.entries.push_back({name_of(symbol), static_cast<std::uint32_t>(address_of(symbol))});
    }
    if (image_.entries.empty()) refuse("it has no function with external linkage");
    return std::move(image_);
  }

 private:
  [[nodiscard]] std::string_view bytes_of(const Elf64_Shdr& section) const {
    return slice(object_, section.sh_offset, section.sh_size);
  }

  [[nodiscard]] std::string name_of(const Elf64_Sym& symbol) const {
    const std::string_view rest = names_.substr(symbol.st_name);
    return std::string(rest.substr(0, rest.find('\0')));
  }

  std::size_t append(std::string_view bytes, std::size_t alignment) {
    if (alignment > page_size) refuse("it aligns data to more than a page");
    const std::size_t start = (image_.memory.size() + alignment - 1) / alignment * alignment;
    image_.memory.resize(start, trap);
    image_.memory += bytes;
    return start;
  }

  /// Where the section went. Nothing unwinds through a kernel, so those tables are left out.
  std::optional<std::size_t> place(const Elf64_Shdr& section) {
    if ((section.sh_flags & SHF_ALLOC) == 0 || section.sh_type == SHT_X86_64_UNWIND) return {};
    if ((section.sh_flags & SHF_WRITE) != 0) {
      refuse("it has a global that is writable or holds a pointer");
    }
    return append(bytes_of(section), std::max<std::size_t>(section.sh_addralign, 1));
  }

  /// Where the loader puts the import's address. The jump to it stands right before.
  std::size_t slot_of(const std::string& name) {
    for (const auto& import : image_.imports) {
      if (import.name == name) return import.offset;
    }
    if (find_import(name) == nullptr) {
      refuse(fmt::format("it calls '{}', which an image cannot import", detail::printable(name)));
    }
    append(import_jump, 16);
    const std::size_t slot = append(std::string(sizeof(void*), '\0'), sizeof(void*));
    image_.imports.push_back({name, static_cast<std::uint32_t>(slot)});
    return slot;
  }

  std::size_t address_of(const Elf64_Sym& symbol) {
    if (symbol.st_shndx == SHN_UNDEF) return slot_of(name_of(symbol)) - import_jump.size();
    if (symbol.st_shndx < places_.size()) {
      if (const auto base = places_[symbol.st_shndx]) return *base + symbol.st_value;
    }
    refuse(fmt::format("'{}' is neither code nor a constant", detail::printable(name_of(symbol))));
  }

  std::size_t destination_of(const Elf64_Rela& entry) {
    const Elf64_Sym& symbol = symbols_.at(ELF64_R_SYM(entry.r_info));
    switch (ELF64_R_TYPE(entry.r_info)) {
      case R_X86_64_PC32:
      case R_X86_64_PLT32: return address_of(symbol);
      case R_X86_64_GOTPCREL:
      case R_X86_64_GOTPCRELX:
      case R_X86_64_REX_GOTPCRELX: return slot_of(name_of(symbol));
      default: refuse(fmt::format("it has a relocation of type {}", ELF64_R_TYPE(entry.r_info)));
    }
  }

  void relocate(std::size_t base, const Elf64_Rela& entry) {
    const std::size_t site = base + entry.r_offset;
    const auto distance = static_cast<std::int32_t>(
        static_cast<std::int64_t>(destination_of(entry) - site) + entry.r_addend);
    detail::expect(site + sizeof distance <= image_.memory.size(), "a relocation is out of range");
    std::memcpy(&image_.memory[site], &distance, sizeof distance);
  }

  std::string_view object_, names_;
  std::vector<Elf64_Shdr> sections_;
  std::vector<Elf64_Sym> symbols_;
  std::vector<std::optional<std::size_t>> places_;
  ImageContents image_;
};

}  // namespace

std::string link(std::string_view object) { return encode_image(Linker(object).run()); }

}  // namespace kiln::codegen
