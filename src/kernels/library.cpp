#include "src/kernels/library.hpp"

#include <array>
#include <utility>

namespace kiln::kernels {
namespace {

constexpr auto files = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "library_files.inc"
});

std::string_view stem_of(std::string_view file) { return file.substr(0, file.find('.')); }

}  // namespace

std::optional<std::string_view> module_text(std::string_view name) {
  for (const auto& [file, text] : files) {
    if (stem_of(file) == name) return text;
  }
  return std::nullopt;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const auto& [file, text] : files) {
    const std::string name(stem_of(file));
    if (text.find("\nkernel " + name) != std::string_view::npos) names.push_back(name);
  }
  return names;
}

}  // namespace kiln::kernels
