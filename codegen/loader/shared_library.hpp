#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kiln/error.hpp"

/// Sets the member `name` from `library`, after the C header's macros have renamed it.
#define KILN_BIND(name) library.bind(name, KILN_QUOTE(name));
#define KILN_QUOTE(name) #name

namespace kiln::codegen {

/// A library was found but cannot serve. The message follows its path, as in "is a stub".
class Unusable : public Error {
 public:
  explicit Unusable(const std::string& reason, std::string fix = {})
      : Error(reason), fix_(std::move(fix)) {}

  /// Empty when the fix is the one for a missing library.
  [[nodiscard]] const std::string& fix() const { return fix_; }

 private:
  std::string fix_;
};

/// A library whose symbols stay out of the global scope. It is never closed: drivers and
/// compilers leave threads and exit handlers behind.
class SharedLibrary {
 public:
  /// Takes a path, or a bare name for ld.so to search for, and dlopen's flags beyond RTLD_NOW and
  /// RTLD_LOCAL.
  explicit SharedLibrary(const std::filesystem::path& name, int flags = 0);

  explicit operator bool() const { return handle_ != nullptr; }
  /// Why it did not open, in ld.so's words.
  [[nodiscard]] const std::string& error() const { return error_; }
  /// Where it was found.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Null if there is no such symbol.
  [[nodiscard]] void* find(const char* symbol) const;

  /// Throws Unusable if there is no such symbol.
  template <typename Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(require(symbol));
  }

 private:
  [[nodiscard]] void* require(const char* symbol) const;

  void* handle_;
  std::filesystem::path path_;
  std::string error_;
};

/// The libraries in this process whose file names start with `prefix`, in the order of loading.
std::vector<std::filesystem::path> loaded_libraries(std::string_view prefix);

/// The same among the files that ld.so would find by a bare name: in the folders that it searches,
/// and then in its cache.
std::vector<std::filesystem::path> installed_libraries(std::string_view prefix);

/// What `folder` holds under names that start with `prefix`, the highest version first.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                            std::string_view prefix);

}  // namespace kiln::codegen
