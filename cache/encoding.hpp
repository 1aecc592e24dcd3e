// The parts that every stored format is made of:
//
//   number   8 bytes, unsigned, little-endian
//   string   a number, then that many bytes
//   fields   a number, then that many pairs of strings: name, value
//   seal     the last 32 bytes of a file: digest() of all the bytes before them
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.hpp"
#include "kiln/error.hpp"

namespace kiln::cache {

/// Stored bytes are damaged, or in a format that this build does not know.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// The bytes are whole, and another version of Kiln may be able to read them.
class VersionError : public FormatError {
 public:
  VersionError(std::uint64_t found, std::uint64_t known);
};

class Encoder {
 public:
  explicit Encoder(std::string_view magic = {}) : bytes_(magic) {}

  void number(std::uint64_t value);
  void string(std::string_view value);
  void fields(std::span<const Field> values);

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] std::string seal() &&;

 private:
  std::string bytes_;
};

/// Reads what an Encoder sealed. Every member throws FormatError rather than read out of bounds.
class Decoder {
 public:
  /// Checks the magic and the seal. `bytes` must outlive the decoder.
  Decoder(std::string_view magic, std::string_view bytes);

  std::uint64_t number();
  std::string string();
  std::vector<Field> fields();
  void expect_end() const;

 private:
  std::string_view take(std::uint64_t count);

  std::string_view rest_;
};

}  // namespace kiln::cache
