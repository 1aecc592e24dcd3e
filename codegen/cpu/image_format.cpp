#include "codegen/cpu/image_format.hpp"

#include <fmt/format.h>

#include <cstring>

#include "kiln/error.hpp"

namespace kiln::codegen {
namespace {

using Symbols = std::vector<ImageContents::Symbol>;

constexpr std::string_view magic = "KIMG";
constexpr std::uint32_t version = 1;

void put_number(std::string& out, std::size_t number) {
  for (int shift = 0; shift < 32; shift += 8) out += static_cast<char>(number >> shift);
}

void put_text(std::string& out, std::string_view text) {
  put_number(out, text.size());
  out += text;
}

void put_symbols(std::string& out, const Symbols& symbols) {
  put_number(out, symbols.size());
  for (const auto& symbol : symbols) {
    put_number(out, symbol.offset);
    put_text(out, symbol.name);
  }
}

void require(bool holds, std::string_view otherwise) {
  if (!holds) throw Error(fmt::format("malformed CPU image: {}", otherwise));
}

std::string_view take(std::string_view& in, std::size_t size) {
  require(size <= in.size(), "it is cut short");
  const std::string_view taken = in.substr(0, size);
  in.remove_prefix(size);
  return taken;
}

std::uint32_t take_number(std::string_view& in) {
  std::uint32_t number = 0;
  std::memcpy(&number, take(in, sizeof number).data(), sizeof number);
  return number;
}

std::string take_text(std::string_view& in) { return std::string(take(in, take_number(in))); }

Symbols take_symbols(std::string_view& in) {
  Symbols symbols;
  for (std::uint32_t left = take_number(in); left > 0; --left) {
    const std::uint32_t offset = take_number(in);
    symbols.push_back({take_text(in), offset});
  }
  return symbols;
}

void require_within(const Symbols& symbols, std::size_t width, std::string_view memory) {
  for (const auto& symbol : symbols) {
    require(symbol.offset + width <= memory.size(), "a symbol lies outside it");
  }
}

}  // namespace

std::string encode_image(const ImageContents& contents) {
  std::string out(magic);
  put_number(out, version);
  put_symbols(out, contents.entries);
  put_symbols(out, contents.imports);
  put_text(out, contents.memory);
  return out;
}

bool starts_as_image(std::string_view bytes) { return bytes.starts_with(magic); }

ImageContents decode_image(std::string_view bytes) {
  require(take(bytes, magic.size()) == magic, "it does not start as one");
  require(take_number(bytes) == version, "another version of Kiln made it");
  ImageContents contents{take_symbols(bytes), take_symbols(bytes), take_text(bytes)};
  require(bytes.empty(), "it has bytes past its end");
  require(!contents.entries.empty(), "it has no entry");
  require_within(contents.entries, 1, contents.memory);
  require_within(contents.imports, sizeof(void*), contents.memory);
  return contents;
}

}  // namespace kiln::codegen
