#include "src/runtime/deploy/manifest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "kiln/detail/internal_error.hpp"
#include "kiln/detail/path.hpp"
#include "kiln/detail/text.hpp"
#include "src/runtime/choose_kernel.hpp"
#include "src/runtime/deploy/format_1.hpp"
#include "src/runtime/deploy/manifest_line.hpp"
#include "src/signature/request.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::runtime::deploy {
namespace {

constexpr std::size_t most_requests = 100'000;

std::string_view take_line(std::string_view& text) {
  // Files that were joined bring their byte order marks along.
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
  return signature::trim(line);
}

template <typename Action>
void at_place(const std::string& place, const Action& action) {
  try {
    action();
  } catch (const detail::InternalError&) {
    throw;
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", place, error.what()));
  }
}

[[noreturn]] void refuse_format(std::string_view found, std::string_view newest) {
  throw Error(fmt::format("it says '{}', and this Kiln reads up to '{}'; is it from a later Kiln?",
                          detail::printable(found), newest));
}

/// Nothing for a line of Kiln's that was cut short.
std::optional<std::vector<std::string>> words_of(std::string_view line) {
  if (line.find('\0') != std::string_view::npos) {
    throw Error("it holds a zero byte, so it is not text; save a manifest as UTF-8");
  }
  if (!line.starts_with('+')) return split_words(line);
  const std::size_t end = line.find(';');
  if (end == std::string_view::npos) return std::nullopt;
  if (!split_words(line.substr(end + 1)).empty()) throw Error("only a comment may follow ';'");
  return split_words(line.substr(1, end - 1));
}

}  // namespace

void Manifest::add(std::string_view text, std::string_view name, const Folder& folder) {
  // Requests wait for the labels, since lines may have been sorted.
  std::vector<std::pair<std::string, std::vector<std::string>>> lines;
  for (int number = 1; !text.empty(); ++number) {
    const std::string place = fmt::format("{}:{}", detail::printable(name), number);
    at_place(place, [&] {
      auto words = words_of(take_line(text));
      if (!words) {
        warnings_.push_back(place + ": this line is cut short before its ';', and is left out");
      } else if (!words->empty() && !declare(*words)) {
        lines.emplace_back(place, std::move(*words));
      }
    });
  }
  std::map<std::string, std::shared_ptr<const NamedKernel>> opened;
  for (const auto& line : lines) {
    at_place(line.first, [&] {
      const auto& [place, words] = line;
      std::shared_ptr<const NamedKernel>& kernel = opened[words[0]];
      if (!kernel) kernel = open(words[0], folder);
      const std::size_t end = std::find(words.begin() + 1, words.end(), tuned_word) - words.begin();
      if (end != words.size() && end + 4 != words.size())
        throw Error("'tuned' takes a device, shapes and settings, each in quotes");
      for (const auto& each :
           signature::from_words(kernel->ir, std::span(words).subspan(1, end - 1))) {
        const std::string name_and_words =
            kernel->reference + signature::to_words(kernel->ir, each);
        Request& request =
            requests_.try_emplace(name_and_words, Request{kernel, each, place}).first->second;
        if (end != words.size()) request.winners[words[end + 1]][words[end + 2]] = words[end + 3];
      }
      if (requests_.size() > most_requests) {
        throw Error(fmt::format("there are more than {} requests", most_requests));
      }
    });
  }
}

std::string Manifest::text() const {
  std::set<std::string_view> definitions;
  std::string text(manifest_heading);
  for (const auto& [line, request] : requests_) {
    const std::string& definition = request.kernel->definition;
    if (!definition.empty() && definitions.insert(definition).second)
      text += '\n' + recorded(definition);
    text += '\n' + recorded(line);
    for (const auto& [device, winners] : request.winners) {
      for (const auto& winner : winners)
        text += '\n' + recorded(line + tuned_words(device, winner));
    }
  }
  return text + '\n';
}

bool Manifest::declare(const std::vector<std::string>& words) {
  if (words[0] == "kiln-manifest") {
    const std::string line = fmt::format("{}", fmt::join(words, " "));
    if (line == manifest_heading || line == format_1_heading) return true;
    refuse_format(line, manifest_heading);
  }
  if (!words[0].starts_with('@') || words.size() < 2) return false;
  // A request's words have no braces, and a kernel has some.
  const auto is_kernel = [&](std::size_t i) {
    return i < words.size() && words[i].find('{') != std::string::npos;
  };
  const bool is_format_1 = is_kernel(1);
  if (!is_format_1) {
    if (!words[1].starts_with("format=") || !is_kernel(2)) return false;
    if (words[1] != text_format_word) refuse_format(words[1], text_format_word);
  }
  const StoredText text{{words.begin() + (is_format_1 ? 1 : 2), words.end()}, is_format_1};
  if (texts_.emplace(words[0], text).first->second != text) {
    throw Error(fmt::format("{} already stands for another text", detail::printable(words[0])));
  }
  return true;
}

KernelText Manifest::find(const std::string& source, std::string_view name, const Folder& folder) {
  const std::string shown = fmt::format("'{}'", detail::printable(source));
  if (source.starts_with('@')) {
    const auto found = texts_.find(source);
    if (found == texts_.end()) throw Error("no line gives the text of " + shown);
    KernelText text{source, found->second.files};
    if (found->second.is_format_1) text = from_format_1(std::move(text));
    text.carry_private_modules(library_);
    text.name = choose_kernel(text.parse(library_), name, shown).name;
    return text;
  }
  if (source.find_first_of("./") == std::string::npos) {
    if (library_(source) && (name.empty() || name == source)) return {source};
    const std::vector<std::string> names = kernels::kernel_names();
    throw Error(fmt::format("{} is neither a .kiln file nor a library kernel ({}){}", shown,
                            fmt::join(names, ", "), detail::suggestion(source, names)));
  }
  if (!folder) throw Error(fmt::format("it names the file {}, which it must not", shown));
  const std::filesystem::path path =
      (folder->empty() ? "." : *folder) / detail::expand_path(source);
  const ir::Kernel kernel = choose_kernel(ir::parse_path(path, library_), name, shown);
  for (const auto& file : kernel.sources) {
    // The library's modules are named with no folder.
    if (std::filesystem::path(file->name).has_parent_path()) files_.insert(file->name);
  }
  return KernelText::of(kernel, library_);
}

std::shared_ptr<const NamedKernel> Manifest::open(const std::string& reference,
                                                  const Folder& folder) {
  const std::size_t colon = reference.rfind(':');
  const std::string name = colon == std::string::npos ? "" : reference.substr(colon + 1);
  const KernelText text = signature::is_identifier(name)
                              ? find(reference.substr(0, colon), name, folder)
                              : find(reference, "", folder);
  return std::make_shared<NamedKernel>(
      NamedKernel{text.reference(), text.definition(),
                  choose_kernel(text.parse(library_), text.name, "the module " + text.name)});
}

}  // namespace kiln::runtime::deploy
