// How a manifest holds a kernel, so that it needs no file.
#pragma once

#include <string>
#include <vector>

#include "ir/parse.hpp"

namespace kiln::runtime::deploy {

struct KernelText {
  std::string name;
  /// None for a kernel of the library. Otherwise its file, then the files and private modules that
  /// it draws on, with `import _N` for file N. Public modules are left out, so a later Kiln reads
  /// the text with its own, as the program will.
  std::vector<std::string> files;

  static KernelText of(const ir::Kernel& kernel, const ir::Library& library);

  /// Adds each of `modules` that a file imports, and those that it imports in turn.
  void carry(const ir::Library& modules);
  /// Those whose names start with '_'.
  void carry_private_modules(const ir::Library& library);

  /// Every kernel of the first file.
  [[nodiscard]] std::vector<ir::Kernel> parse(const ir::Library& library) const;

  /// "lion" or "@LABEL:scale", where the label is a digest of the definition.
  [[nodiscard]] std::string reference() const;
  /// The line that gives the label its files, or nothing for a kernel of the library.
  [[nodiscard]] std::string definition() const;
};

/// Like a reference, but made of the author's files alone, so that it is the same in every release.
std::string lasting_name(const ir::Kernel& kernel, const ir::Library& library);

}  // namespace kiln::runtime::deploy
