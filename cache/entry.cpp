#include "cache/entry.hpp"

#include <utility>

#include "cache/encoding.hpp"

namespace kiln::cache {
namespace {

constexpr std::string_view magic = "kiln-ent";
constexpr std::uint64_t version = 1;

}  // namespace

std::string encode(const Entry& entry) {
  Encoder encoder(magic);
  encoder.number(version);
  encoder.fields(entry.key.fields);
  encoder.fields(entry.notes);
  encoder.string(entry.plan);
  encoder.string(entry.source);
  encoder.string(entry.binary);
  return std::move(encoder).seal();
}

Entry decode(std::string_view bytes) {
  Decoder decoder(magic, bytes);
  if (const std::uint64_t found = decoder.number(); found != version) {
    throw VersionError(found, version);
  }
  Entry entry{.key = {decoder.fields()},
              .notes = decoder.fields(),
              .plan = decoder.string(),
              .source = decoder.string(),
              .binary = decoder.string()};
  decoder.expect_end();
  return entry;
}

}  // namespace kiln::cache
