#include "cache/key.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include "cache/encoding.hpp"

namespace kiln::cache {

std::string Key::id() const {
  Encoder encoder;
  encoder.fields(fields);
  return digest(encoder.bytes());
}

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace kiln::cache
