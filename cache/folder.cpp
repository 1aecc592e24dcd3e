#include "cache/folder.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>

#include "cache/file.hpp"
#include "cache/key.hpp"
#include "kiln/detail/path.hpp"

namespace kiln::cache {
namespace {

constexpr std::string_view entry_suffix = ".kiln-entry";

bool is_digits_and(std::string_view text, std::size_t digits, std::string_view suffix) {
  return text.find_first_not_of("0123456789abcdef") == digits && text.substr(digits) == suffix;
}

bool is_entry_name(std::string_view name) {
  return is_digits_and(name, digest_length, entry_suffix);
}

bool is_temporary_name(std::string_view name) {
  constexpr std::size_t dot = digest_length + entry_suffix.size();
  return name.size() > dot && is_entry_name(name.substr(0, dot)) && name[dot] == '.' &&
         (is_digits_and(name.substr(dot + 1), 16, ".tmp") || name.substr(dot) == ".lock");
}

// The XDG specification says to ignore a relative path.
std::filesystem::path absolute_path_in(const char* variable) {
  const char* value = std::getenv(variable);
  const std::filesystem::path path = detail::expand_path(value != nullptr ? value : "");
  return path.is_absolute() ? path : "";
}

struct CloseFolder {
  void operator()(DIR* stream) const { ::closedir(stream); }
};

}  // namespace

std::filesystem::path default_folder() {
  if (const auto base = absolute_path_in("XDG_CACHE_HOME"); !base.empty()) return base / "kiln";
  if (const auto home = absolute_path_in("HOME"); !home.empty()) return home / ".cache" / "kiln";
  return {};
}

void create_folder(const std::filesystem::path& folder) {
  const auto create = [&] { return ::mkdir(folder.c_str(), 0700) == 0 || errno == EEXIST; };
  if (create()) return;
  if (errno == ENOENT && folder.has_relative_path()) {
    create_folder(folder.parent_path());
    if (create()) return;
  }
  throw IoError("create the folder", folder, errno);
}

std::filesystem::path entry_path(const std::filesystem::path& folder, std::string_view id) {
  return folder / std::string(id).append(entry_suffix);
}

std::filesystem::path ledger_path(const std::filesystem::path& folder) {
  return folder / "kiln-ledger";
}

Contents scan(const std::filesystem::path& folder) {
  const std::unique_ptr<DIR, CloseFolder> stream(::opendir(folder.c_str()));
  if (!stream && errno == ENOENT) return {};
  if (!stream) throw IoError("list", folder, errno);

  const auto next = [&] {
    errno = 0;
    const dirent* item = ::readdir(stream.get());
    if (item == nullptr && errno != 0) throw IoError("list", folder, errno);
    return item;
  };
  Contents contents;
  while (const dirent* item = next()) {
    const bool is_entry = is_entry_name(item->d_name);
    if (!is_entry && !is_temporary_name(item->d_name)) continue;
    struct stat status{};
    if (::fstatat(::dirfd(stream.get()), item->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
      const int reason = errno;
      if (means_absent(reason)) continue;
      throw IoError("examine", folder / item->d_name, reason);
    }
    const bool is_lock = std::string_view(item->d_name).ends_with(".lock");
    if (!(is_lock ? S_ISDIR(status.st_mode) : S_ISREG(status.st_mode))) continue;
    if (!is_entry) {
      contents.temporaries.push_back({folder / item->d_name, modification_time(status)});
      continue;
    }
    contents.entries.push_back({.id = std::string(item->d_name, digest_length),
                                .bytes = static_cast<std::uint64_t>(status.st_size),
                                .last_used = modification_time(status)});
  }
  return contents;
}

}  // namespace kiln::cache
