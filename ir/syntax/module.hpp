// Parsed files, and the names that each can see through its imports.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/syntax/tree.hpp"

namespace kiln::ir::syntax {

/// Gives the text of a library module, such as "math", if there is one.
using Library = std::function<std::optional<std::string_view>(std::string_view)>;

struct Module {
  /// A constant, or the overloads of a function.
  struct Symbol {
    const Module* owner = nullptr;
    const Constant* constant = nullptr;
    std::vector<const Definition*> functions;
  };

  File tree;
  std::map<std::string_view, Symbol> symbols;
  std::vector<const Module*> imports;
  /// The library's "math", which every other module sees unless it reuses a name.
  const Module* prelude = nullptr;

  /// Looks in this file, then its imports, then the prelude. A leading _ keeps a name to its file.
  [[nodiscard]] const Symbol* find(const Name& name) const;
  [[nodiscard]] std::vector<std::string> visible_names() const;
};

/// Loads a file and all that it imports, each once.
class ModuleLoader {
 public:
  explicit ModuleLoader(Library library) : library_(std::move(library)) {}

  const Module& load_path(const std::filesystem::path& path);
  /// The text cannot import files, since it has no folder.
  const Module& load_text(SourceFile source);

  /// The one that was loaded first.
  [[nodiscard]] const Module& root() const { return *root_; }
  [[nodiscard]] const std::vector<std::shared_ptr<const SourceFile>>& sources() const {
    return sources_;
  }

 private:
  const Module& load(const std::string& identity, SourceFile source,
                     const std::optional<std::filesystem::path>& folder);
  const Module* load_library(std::string_view name);
  const Module& resolve(const Import& import, const std::optional<std::filesystem::path>& folder);

  Library library_;
  const Module* root_ = nullptr;
  std::map<std::string, Module> modules_;
  std::vector<std::shared_ptr<const SourceFile>> sources_;
};

}  // namespace kiln::ir::syntax
