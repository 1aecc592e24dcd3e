#pragma once

#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "cache/listing.hpp"
#include "cache/store.hpp"
#include "kiln/error.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/fork.hpp"
#include "tests/support/temporary_folder.hpp"

namespace kiln::test {

inline cache::Key key_of(int number) {
  return {{{"kernel", "lion"}, {"arg.n", std::to_string(number)}}};
}

/// A different entry for each key, as a compiler would give.
inline cache::Entry entry_of(const cache::Key& key, std::size_t padding = 0) {
  std::string binary(padding, '\0');
  for (const cache::Field& field : key.fields) binary += field.name + "=" + field.value + ";";
  return {key, {{"toolchain", "test"}}, "plan", "source", binary};
}

inline bool accept_all(const cache::Entry& /*entry*/) { return true; }

inline cache::Lookup get(cache::Store& store, const cache::Key& key, std::size_t padding = 0) {
  return store.get(key, accept_all, [&] { return entry_of(key, padding); });
}

inline std::string content_of(const std::filesystem::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

inline void overwrite(const std::filesystem::path& path, std::string_view content) {
  std::ofstream(path, std::ios::binary) << content;
}

/// Waits until the child stops or ends.
inline bool has_stopped(pid_t child) {
  int status = 0;
  return waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status);
}

/// A cache folder that does not exist yet.
struct CacheFixture {
  using Paths = std::set<std::filesystem::path>;

  cache::Store open(cache::StoreOptions options = {}) {
    options.folder = folder;
    options.warn = [this](std::string_view warning) { warnings.emplace_back(warning); };
    return cache::Store(std::move(options));
  }

  /// A lookup as a new process would make it.
  cache::Lookup get_afresh(const cache::Key& key) {
    cache::Store store = open();
    return get(store, key);
  }

  [[nodiscard]] std::filesystem::path path_of(const cache::Key& key) const {
    return cache::entry_path(folder, key.id());
  }

  /// Everything in the folder but the ledger.
  [[nodiscard]] Paths files() const {
    std::error_code missing;
    Paths paths(std::filesystem::directory_iterator(folder, missing), {});
    paths.erase(cache::ledger_path(folder));
    return paths;
  }

  [[nodiscard]] std::vector<cache::Listed> list() const {
    std::vector<cache::Listed> all;
    cache::for_each_entry(folder, [&](cache::Listed listed) { all.push_back(std::move(listed)); });
    return all;
  }

  TemporaryFolder root;
  std::filesystem::path folder = root.path() / "home" / "kiln";
  std::vector<std::string> warnings;
};

}  // namespace kiln::test
