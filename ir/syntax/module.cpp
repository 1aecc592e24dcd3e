#include "ir/syntax/module.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "ir/limits.hpp"
#include "ir/syntax/parser.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/error.hpp"

namespace kiln::ir::syntax {
namespace {

namespace fs = std::filesystem;

/// Reads one byte past the limit at most, so that an endless file is refused quickly too.
std::string read_text(const fs::path& path, std::error_code& error) {
  std::string text(limits::source_bytes + 1, '\0');
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file != nullptr) text.resize(std::fread(text.data(), 1, text.size(), file));
  if (file == nullptr || std::ferror(file) != 0) error.assign(errno, std::generic_category());
  if (file != nullptr) std::fclose(file);
  text.shrink_to_fit();
  return text;
}

std::string cannot_read(const fs::path& path, std::error_code error) {
  return fmt::format("cannot read '{}': {}", detail::printable(path.string()), error.message());
}

std::string identity_of(const fs::path& path) {
  std::error_code error;
  const fs::path canonical = fs::canonical(path, error);
  return "file " + (error ? path : canonical).string();
}

void index_symbols(Module& module) {
  for (const Definition& function : module.tree.functions) {
    if (const auto& [text, where] = function.name; dtype_named(text)) {
      fail(where, fmt::format("'{}' is the name of a type", text));
    }
    Module::Symbol& symbol = module.symbols[function.name.text];
    symbol.owner = &module;
    symbol.functions.push_back(&function);
  }
  for (const Constant& constant : module.tree.constants) {
    if (!module.symbols.emplace(constant.name.text, Module::Symbol{&module, &constant}).second) {
      fail(constant.name.location, fmt::format("'{}' is defined twice", constant.name.text));
    }
  }
}

const Module::Symbol* own_symbol(const Module* module, std::string_view name) {
  if (module == nullptr) return nullptr;
  const auto found = module->symbols.find(name);
  return found == module->symbols.end() ? nullptr : &found->second;
}

/// What to write in place of importing a module that the library lacks.
std::string instead_of_module(std::string_view name) {
  if (name == "attention_blocks" || name == "attention_options" || name == "attention_schedule") {
    return "in place of a copy of Kiln 0.1's attention, call `attend(q, k, v, o, score = fn(s, at) "
           "=> ..., mask = fn(at) => ...)` from `import attention`; see docs/attention.md";
  }
  return fmt::format("to import a file, quote its path: import \"{}.kiln\"", name);
}

struct Prelude {
  std::shared_ptr<const SourceFile> source;
  Module module;
};

/// Every file sees the prelude, and it is longer than most, so the first one is kept for good. Null
/// if that has another text. There is no lock, which a fork could leave held.
const Prelude* kept_prelude(std::string_view text) {
  static constinit std::atomic<const Prelude*> kept = nullptr;
  const Prelude* first = kept.load();
  if (first == nullptr) {
    auto own = std::make_unique<Prelude>();
    own->source = std::make_shared<const SourceFile>(SourceFile{"math.kiln", std::string(text)});
    own->module.tree = parse_file(*own->source);
    if (!own->module.tree.imports.empty()) return nullptr;
    index_symbols(own->module);
    if (kept.compare_exchange_strong(first, own.get())) return own.release();
  }
  return first->source->text == text ? first : nullptr;
}

}  // namespace

const Module::Symbol* Module::find(const Name& name) const {
  const Symbol* found = own_symbol(this, name.text);
  if (found != nullptr || name.text.starts_with('_')) return found;
  for (const Module* imported : imports) {
    const Symbol* symbol = own_symbol(imported, name.text);
    if (symbol == nullptr || symbol == found) continue;
    if (found != nullptr) fail(name.location, fmt::format("two imports define '{}'", name.text));
    found = symbol;
  }
  return found != nullptr ? found : own_symbol(prelude, name.text);
}

std::vector<std::string> Module::visible_names() const {
  std::vector<const Module*> modules = imports;
  modules.push_back(this);
  if (prelude != nullptr) modules.push_back(prelude);
  std::vector<std::string> names;
  for (const Module* module : modules) {
    for (const auto& [name, symbol] : module->symbols) {
      if (module == this || !name.starts_with('_')) names.emplace_back(name);
    }
  }
  return names;
}

const Module& ModuleLoader::load_path(const fs::path& path) {
  std::error_code error;
  std::string text = read_text(path, error);
  if (error) throw Error(cannot_read(path, error));
  return load(identity_of(path), {path.string(), std::move(text)}, path.parent_path());
}

const Module& ModuleLoader::load_text(SourceFile source) {
  return load("text", std::move(source), std::nullopt);
}

const Module* ModuleLoader::load_library(std::string_view name) {
  const std::optional<std::string_view> text = library_(name);
  if (!text) return nullptr;
  if (const Prelude* prelude = name == "math" ? kept_prelude(*text) : nullptr) {
    if (std::ranges::count(sources_, prelude->source) == 0) sources_.push_back(prelude->source);
    return &prelude->module;
  }
  return &load(fmt::format("library {}", name), {fmt::format("{}.kiln", name), std::string(*text)},
               std::nullopt);
}

// A module is registered before its imports are loaded, so files may import each other.
const Module& ModuleLoader::load(const std::string& identity, SourceFile source,
                                 const std::optional<fs::path>& folder) {
  const auto [position, is_new] = modules_.try_emplace(identity);
  Module& module = position->second;
  if (!is_new) return module;
  if (root_ == nullptr) root_ = &module;
  if (source.text.size() > limits::source_bytes) {
    throw CompileError(fmt::format("{}: error: kernel text may be at most {} bytes long",
                                   detail::printable(source.name), limits::source_bytes));
  }
  sources_.push_back(std::make_shared<const SourceFile>(std::move(source)));
  module.tree = parse_file(*sources_.back());
  index_symbols(module);
  module.prelude = load_library("math");
  for (const Import& import : module.tree.imports) {
    const Module* imported = &resolve(import, folder);
    if (std::ranges::count(module.imports, imported) == 0) module.imports.push_back(imported);
  }
  return module;
}

const Module& ModuleLoader::resolve(const Import& import, const std::optional<fs::path>& folder) {
  const auto& [text, where] = import.name;
  if (sources_.size() > limits::files) {
    fail(where, fmt::format("a kernel may draw on at most {} files", limits::files));
  }
  if (!import.is_path) {
    if (const Module* module = load_library(text)) return *module;
    fail(where, fmt::format("the library has no module '{}'", text), instead_of_module(text));
  }
  if (!folder) fail(where, "only a kernel that was loaded from a file can import a file");
  const fs::path path = *folder / text;
  const std::string identity = identity_of(path);
  if (const auto known = modules_.find(identity); known != modules_.end()) return known->second;
  std::error_code error;
  std::string content = read_text(path, error);
  if (error) fail(where, cannot_read(path, error));
  return load(identity, {path.string(), std::move(content)}, path.parent_path());
}

}  // namespace kiln::ir::syntax
