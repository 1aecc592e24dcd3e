// How a manifest holds a kernel, so that it needs no file.
#pragma once

#include <string>
#include <vector>

#include "ir/parse.hpp"

namespace kiln::runtime::deploy {

struct KernelText {
  std::string name;
  /// None for a kernel of the library. Otherwise its file, then those that it imports, with
  /// `import _N` for file N in place of a path. The library's modules are left out, so a later
  /// Kiln reads the text with its own, as the program will.
  std::vector<std::string> files;

  static KernelText of(const ir::Kernel& kernel, const ir::Library& library);

  /// Every kernel of the first file.
  [[nodiscard]] std::vector<ir::Kernel> parse(const ir::Library& library) const;

  /// "lion" or "@LABEL:scale", where the label is a digest of the files.
  [[nodiscard]] std::string reference() const;
  /// The line that gives the label its files, or nothing for a kernel of the library.
  [[nodiscard]] std::string definition() const;
};

}  // namespace kiln::runtime::deploy
