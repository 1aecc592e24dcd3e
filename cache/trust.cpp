#include "cache/trust.hpp"

#include <fmt/format.h>
#include <grp.h>
#include <pwd.h>
#include <unistd.h>

#include <array>
#include <string_view>

#include "kiln/detail/text.hpp"

namespace kiln::cache {
namespace {

/// Many systems give each user a group of the same name, and a umask that lets that group write.
bool is_private_group(gid_t id) {
  std::array<char, 4096> user_text{}, group_text{};
  passwd user{};
  group own{};
  passwd* found_user = nullptr;
  group* found_group = nullptr;
  ::getpwuid_r(::geteuid(), &user, user_text.data(), user_text.size(), &found_user);
  ::getgrgid_r(id, &own, group_text.data(), group_text.size(), &found_group);
  return found_user != nullptr && found_group != nullptr && user.pw_gid == id &&
         std::string_view(user.pw_name) == own.gr_name && own.gr_mem[0] == nullptr;
}

}  // namespace

std::string other_writers(const struct stat& status) {
  if ((status.st_mode & S_IWOTH) != 0) return "every user";
  if (status.st_uid != 0 && status.st_uid != ::geteuid()) {
    return fmt::format("its owner, user {},", status.st_uid);
  }
  if ((status.st_mode & S_IWGRP) != 0 && !is_private_group(status.st_gid)) {
    return fmt::format("group {}", status.st_gid);
  }
  return {};
}

std::string who_else_writes(const std::filesystem::path& path) {
  struct stat status{};
  const std::string writers = ::stat(path.c_str(), &status) == 0 ? other_writers(status) : "";
  if (writers.empty()) return {};
  return fmt::format("{} can write '{}'; make it yours alone, or set KILN_CACHE_SHARED=1", writers,
                     detail::printable(path.native()));
}

std::string why_untrusted(const std::filesystem::path& folder) {
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return {};
  const std::string writers = other_writers(status);
  if (writers.empty()) return {};
  return fmt::format(
      "the cache folder '{}' is not used, since {} can write there and entries are code; make it "
      "yours alone, or set KILN_CACHE_SHARED=1 to trust them",
      detail::printable(folder.native()), writers);
}

}  // namespace kiln::cache
