// Entries are executable code, so whoever can write them can run anything as this user.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

namespace kiln::cache {

/// Who can write a file besides this user and root, as in "every user", or else nothing.
std::string other_writers(const struct stat& status);

/// The same as a sentence with the path and what to do, or else nothing.
std::string who_else_writes(const std::filesystem::path& path);

/// A message that says who else can write the folder and what to do, or else nothing.
std::string why_untrusted(const std::filesystem::path& folder);

}  // namespace kiln::cache
