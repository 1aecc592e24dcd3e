#include "cache/encoding.hpp"

#include <fmt/format.h>

#include <utility>

namespace kiln::cache {

VersionError::VersionError(std::uint64_t found, std::uint64_t known)
    : FormatError(
          fmt::format("it has format version {}, and this Kiln reads version {}", found, known)) {}

void Encoder::number(std::uint64_t value) {
  for (int shift = 0; shift < 64; shift += 8) bytes_ += static_cast<char>(value >> shift);
}

void Encoder::string(std::string_view value) {
  number(value.size());
  bytes_ += value;
}

void Encoder::fields(std::span<const Field> values) {
  number(values.size());
  for (const Field& field : values) {
    string(field.name);
    string(field.value);
  }
}

std::string Encoder::seal() && {
  bytes_ += digest(bytes_);
  return std::move(bytes_);
}

Decoder::Decoder(std::string_view magic, std::string_view bytes) {
  if (!bytes.starts_with(magic.substr(0, bytes.size()))) {
    throw FormatError(fmt::format("it does not start with '{}'", magic));
  }
  if (bytes.size() < magic.size() + digest_length) {
    throw FormatError(fmt::format("it is cut short at {} bytes", bytes.size()));
  }
  rest_ = bytes.substr(0, bytes.size() - digest_length);
  if (!bytes.ends_with(digest(rest_))) throw FormatError("its checksum does not match");
  rest_.remove_prefix(magic.size());
}

std::uint64_t Decoder::number() {
  std::uint64_t value = 0;
  int shift = 0;
  for (const char byte : take(sizeof value)) {
    value |= std::uint64_t{static_cast<unsigned char>(byte)} << shift;
    shift += 8;
  }
  return value;
}

std::string Decoder::string() { return std::string(take(number())); }

std::vector<Field> Decoder::fields() {
  // Nothing is reserved, so a false count runs out of bytes before it runs out of memory.
  std::vector<Field> values;
  for (std::uint64_t left = number(); left > 0; --left) values.push_back({string(), string()});
  return values;
}

void Decoder::expect_end() const {
  if (!rest_.empty()) throw FormatError(fmt::format("it has {} bytes too many", rest_.size()));
}

std::string_view Decoder::take(std::uint64_t count) {
  if (count > rest_.size()) {
    throw FormatError(fmt::format("a part needs {} bytes, but {} are left", count, rest_.size()));
  }
  const std::string_view part = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return part;
}

}  // namespace kiln::cache
