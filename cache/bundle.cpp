#include "cache/bundle.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cache/encoding.hpp"
#include "cache/file.hpp"

namespace kiln::cache {
namespace {

constexpr std::string_view bundle_magic = "kiln-bdl";
constexpr std::uint64_t bundle_version = 2;
constexpr std::size_t head_length = bundle_magic.size() + 16 + digest_length;

}  // namespace

std::string encode_bundle(const std::vector<Field>& notes, std::string_view manifest,
                          const std::vector<Entry>& entries) {
  std::multimap<std::string, const Entry*> by_id;
  for (const Entry& entry : entries) by_id.emplace(entry.key.id(), &entry);

  Encoder index;
  index.fields(notes);
  index.string(manifest);
  index.number(entries.size());
  std::string body;
  for (const auto& [id, entry] : by_id) {
    const std::string bytes = encode(*entry);
    index.fields(entry->key.fields);
    index.number(bytes.size());
    body += bytes;
  }
  Encoder head(bundle_magic);
  head.number(bundle_version);
  head.number(index.bytes().size() + digest_length);
  return std::move(head).seal() + std::move(index).seal() + body;
}

Bundle::Bundle(std::string bytes) : bytes_(std::move(bytes)) {
  const std::string_view all = bytes_;
  Decoder head(bundle_magic, all.substr(0, head_length));
  if (const std::uint64_t found = head.number(); found < 1 || found > bundle_version) {
    throw VersionError(found, bundle_version);
  }
  const std::uint64_t index_length = head.number();
  if (index_length > all.size() - head_length) {
    throw FormatError(fmt::format("it is cut short at {} bytes", all.size()));
  }
  const std::string_view sealed_index = all.substr(head_length, index_length);
  Decoder index({}, sealed_index);
  notes_ = index.fields();
  manifest_ = index.string();
  std::size_t offset = head_length + sealed_index.size();
  for (std::uint64_t left = index.number(); left > 0; --left) {
    Item item{{index.fields()}, offset, index.number()};
    // The index is enough to rebuild a bundle, so one that has lost its end still opens.
    is_cut_short_ |= item.length > all.size() - offset;
    item.length = std::min(item.length, all.size() - offset);
    offset += item.length;
    items_.emplace(item.key.id(), std::move(item));
  }
  if (offset < all.size()) {
    throw FormatError(fmt::format("it has {} bytes too many", all.size() - offset));
  }
}

Bundle Bundle::read(const std::filesystem::path& path) {
  return Bundle(File(path, O_RDONLY | O_NONBLOCK).read(max_bundle_bytes));
}

bool Bundle::has_magic(std::string_view bytes) { return bytes.starts_with(bundle_magic); }

const Bundle::Item* Bundle::find(const Key& key) const {
  for (auto [item, end] = items_.equal_range(key.id()); item != end; ++item) {
    if (item->second.key == key) return &item->second;
  }
  return nullptr;
}

Entry Bundle::entry(const Item& item) const {
  Entry entry = decode(std::string_view(bytes_).substr(item.offset, item.length));
  if (entry.key != item.key) throw FormatError("it holds the entry " + entry.key.id());
  return entry;
}

Listed Bundle::inspect(const Item& item) const {
  Listed listed{.id = item.key.id(), .bytes = item.length, .key = item.key};
  listed.take([&] { return entry(item); });
  return listed;
}

}  // namespace kiln::cache
