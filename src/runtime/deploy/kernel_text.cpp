#include "src/runtime/deploy/kernel_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>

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

/// The text, with `import _N` for each import that `number_of` gives a number.
template <typename NumberOf>
std::string with_numbered_imports(const ir::SourceFile& source, const NumberOf& number_of) {
  std::string text;
  const char* copied = source.text.data();
  for (const ir::syntax::Import& import : ir::syntax::parse_file(source).imports) {
    const std::optional<std::size_t> number = number_of(import);
    if (!number) continue;
    // The name lies in the source's text, and a path between quotes.
    const int quote = import.is_path ? 1 : 0;
    text.append(copied, import.name.text.begin() - quote).append(fmt::format(" _{} ", *number));
    copied = import.name.text.end() + quote;
  }
  return text.append(copied, source.text.data() + source.text.size());
}

/// Nothing if a file cannot be told.
std::vector<std::string> files_of(const ir::Kernel& kernel, const ir::Library& library) {
  std::vector<const ir::SourceFile*> sources{kernel.sources.front().get()};
  std::vector<std::string> files;
  while (files.size() < sources.size()) {
    const ir::SourceFile* source = sources[files.size()];
    if (source == nullptr) return {};
    const auto number_of = [&](const ir::syntax::Import& import) -> std::optional<std::size_t> {
      if (!import.is_path) return std::nullopt;
      const auto* imported = source_at(
          std::filesystem::path(source->name).parent_path() / import.name.text, kernel, library);
      const std::size_t number = std::ranges::find(sources, imported) - sources.begin();
      if (number == sources.size()) sources.push_back(imported);
      return number;
    };
    files.push_back(with_numbered_imports(*source, number_of));
  }
  return files;
}

/// With none of the library's modules.
KernelText authors_text(const ir::Kernel& kernel, const ir::Library& library) {
  KernelText text{kernel.name};
  if (!kernel.sources.empty()) {
    if (library(kernel.name) == kernel.sources.front()->text) return text;
    text.files = files_of(kernel, library);
  }
  if (text.files.empty()) text.files = {ir::print(kernel)};
  return text;
}

std::string quoted_files(const std::vector<std::string>& files) {
  std::string words;
  for (const std::string& file : files) words += ' ' + quoted_word(file);
  return words;
}

std::string defining_words(const std::vector<std::string>& files) {
  return fmt::format(" {}{}", text_format_word, quoted_files(files));
}

std::string label_of(std::string_view words) { return '@' + cache::digest(words).substr(0, 16); }

}  // namespace

KernelText KernelText::of(const ir::Kernel& kernel, const ir::Library& library) {
  KernelText text = authors_text(kernel, library);
  text.carry_private_modules(library);
  return text;
}

void KernelText::carry(const ir::Library& modules) {
  std::map<std::string, std::size_t> numbers;
  const auto number_of = [&](const ir::syntax::Import& import) -> std::optional<std::size_t> {
    const auto text = import.is_path ? std::nullopt : modules(import.name.text);
    if (!text) return std::nullopt;
    const auto [found, is_new] = numbers.try_emplace(std::string(import.name.text), files.size());
    if (is_new) files.emplace_back(*text);
    return found->second;
  };
  for (std::size_t i = 0; i < files.size(); ++i) {
    const ir::SourceFile source{(i == 0 ? name : fmt::format("_{}", i)) + ".kiln", files[i]};
    std::string numbered = with_numbered_imports(source, number_of);
    files[i] = std::move(numbered);
  }
}

void KernelText::carry_private_modules(const ir::Library& library) {
  carry([&](std::string_view module) {
    return module.starts_with('_') ? library(module) : std::nullopt;
  });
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
  return files.empty() ? name : label_of(defining_words(files)) + ':' + name;
}

std::string KernelText::definition() const {
  const std::string words = defining_words(files);
  return files.empty() ? "" : label_of(words) + words;
}

std::string lasting_name(const ir::Kernel& kernel, const ir::Library& library) {
  const auto [name, files] = authors_text(kernel, library);
  return files.empty() ? name : label_of(quoted_files(files)) + ':' + name;
}

}  // namespace kiln::runtime::deploy
