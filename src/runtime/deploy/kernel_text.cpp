#include "src/runtime/deploy/kernel_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "cache/key.hpp"
#include "ir/print.hpp"
#include "ir/syntax/parser.hpp"
#include "src/runtime/deploy/manifest_line.hpp"

namespace kiln::runtime::deploy {
namespace {

/// The source that was read for `path`, which may have been named otherwise first. Null if that
/// can no longer be told.
const ir::SourceFile* source_at(const std::filesystem::path& path, const ir::Kernel& kernel,
                                const ir::Library& library) {
  const auto likeness = [&](const auto& source) {
    const std::filesystem::path name = source->name;
    // A module of the library may have the name of a file.
    const int is_own = library(name.stem().native()) == source->text ? 0 : 1;
    std::error_code gone;
    return name == path || equivalent(name, path, gone) ? 1 + is_own : 0;
  };
  const auto& best = *std::ranges::max_element(kernel.sources, {}, likeness);
  return likeness(best) > 0 ? best.get() : nullptr;
}

/// Nothing if a file cannot be told.
std::vector<std::string> files_of(const ir::Kernel& kernel, const ir::Library& library) {
  std::vector<const ir::SourceFile*> sources{kernel.sources.front().get()};
  std::vector<std::string> files;
  while (files.size() < sources.size()) {
    const ir::SourceFile& source = *sources[files.size()];
    std::string& text = files.emplace_back();
    const char* copied = source.text.data();
    for (const auto& [name, is_path] : ir::syntax::parse_file(source).imports) {
      if (!is_path) continue;
      const auto* imported =
          source_at(std::filesystem::path(source.name).parent_path() / name.text, kernel, library);
      if (imported == nullptr) return {};
      const auto number = std::ranges::find(sources, imported) - sources.begin();
      if (number == std::ssize(sources)) sources.push_back(imported);
      // The name lies in the source's text, between its quotes.
      text.append(copied, name.text.begin() - 1).append(fmt::format(" _{} ", number));
      copied = name.text.end() + 1;
    }
    text.append(copied, source.text.data() + source.text.size());
  }
  return files;
}

std::string quoted_files(const std::vector<std::string>& files) {
  std::string words;
  for (const std::string& file : files) words += ' ' + quoted_word(file);
  return words;
}

std::string label_of(std::string_view quoted) { return '@' + cache::digest(quoted).substr(0, 16); }

}  // namespace

KernelText KernelText::of(const ir::Kernel& kernel, const ir::Library& library) {
  KernelText text{kernel.name};
  if (!kernel.sources.empty()) {
    if (library(kernel.name) == kernel.sources.front()->text) return text;
    text.files = files_of(kernel, library);
  }
  if (text.files.empty()) text.files = {ir::print(kernel)};
  return text;
}

std::vector<ir::Kernel> KernelText::parse(const ir::Library& library) const {
  const auto modules = [&](std::string_view module) -> std::optional<std::string_view> {
    for (std::size_t i = 0; i < files.size(); ++i) {
      if (module == fmt::format("_{}", i)) return files[i];
    }
    return library(module);
  };
  const std::string_view first = files.empty() ? library(name).value() : files.front();
  return ir::parse_text({name + ".kiln", std::string(first)}, modules);
}

std::string KernelText::reference() const {
  return files.empty() ? name : label_of(quoted_files(files)) + ':' + name;
}

std::string KernelText::definition() const {
  const std::string quoted = quoted_files(files);
  return files.empty() ? "" : label_of(quoted) + quoted;
}

}  // namespace kiln::runtime::deploy
