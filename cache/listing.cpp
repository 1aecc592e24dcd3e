#include "cache/listing.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "cache/encoding.hpp"
#include "cache/file.hpp"

namespace kiln::cache {

void Listed::take(const std::function<std::optional<Entry>()>& read) {
  const auto note = [&](Cause found, const Error& error) {
    cause = found;
    problem = error.what();
  };
  try {
    entry = read();
    if (entry) key = entry->key;
  } catch (const VersionError& error) {
    note(Cause::other_version, error);
  } catch (const FormatError& error) {
    note(Cause::damaged, error);
  } catch (const IoError& error) {
    note(Cause::unreadable, error);
  }
}

std::optional<Listed> inspect(const std::filesystem::path& folder, const EntryFile& found) {
  Listed listed{found.id, entry_path(folder, found.id), found.bytes, found.last_used};
  listed.take([&]() -> std::optional<Entry> {
    const std::optional<File> file = File::find(listed.path);
    if (!file) return std::nullopt;
    Entry entry = decode(file->read(max_entry_bytes));
    if (const std::string id = entry.key.id(); id != listed.id) {
      throw FormatError("it holds the entry " + id);
    }
    return entry;
  });
  if (!listed.entry && listed.cause == Listed::Cause::none) return std::nullopt;
  return listed;
}

void for_each_entry(const std::filesystem::path& folder, const std::function<void(Listed)>& visit) {
  std::vector<EntryFile> files = scan(folder).entries;
  std::sort(files.begin(), files.end(),
            [](const EntryFile& a, const EntryFile& b) { return a.id < b.id; });
  for (const EntryFile& file : files) {
    if (std::optional<Listed> listed = inspect(folder, file)) visit(std::move(*listed));
  }
}

}  // namespace kiln::cache
