#include "cache/append.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <optional>

#include "cache/encoding.hpp"
#include "cache/file.hpp"

namespace kiln::cache {
namespace {

constexpr std::uint64_t max_text_bytes = std::uint64_t{1} << 28;

bool has_line(std::string_view text, std::string_view line) {
  for (auto at = text.find(line); at != std::string_view::npos; at = text.find(line, at + 1)) {
    const std::string_view rest = text.substr(at + line.size());
    const bool ends_line = rest.starts_with('\n') || rest.starts_with("\r\n");
    if (ends_line && (at == 0 || text[at - 1] == '\n')) return true;
  }
  return false;
}

/// Anywhere in a line, since an editor may have put a byte order mark or a comment beside it.
bool holds(std::string_view text, std::string_view heading) {
  return !heading.empty() && text.find(heading) != std::string_view::npos;
}

/// What to append to `text`.
std::string addition(std::string_view text, const Heading& heading,
                     std::span<const std::string> lines) {
  std::string added;
  for (const std::string& line : lines) {
    if (!has_line(text, line)) added += line + '\n';
  }
  if (added.empty()) return added;
  // A writer may have died within the heading, or within any other line.
  if (heading.line.starts_with(text))
    return std::string(heading.line.substr(text.size())) + '\n' + added;
  if (!holds(text, heading.line)) added.insert(0, std::string(heading.upgrade) + '\n');
  return text.ends_with('\n') ? added : '\n' + added;
}

std::string text_of(const File& file, const std::filesystem::path& path, const Heading& heading) {
  try {
    std::string text = file.read(max_text_bytes);
    if (text.find('\0') != std::string::npos) throw FormatError("it is not a text file");
    if (!holds(text, heading.line) && !holds(text, heading.earlier) &&
        !heading.line.starts_with(text)) {
      throw FormatError(fmt::format("it holds other text, and no line says '{}'", heading.line));
    }
    return text;
  } catch (const FormatError& error) {
    throw IoError("append to", path, error.what());
  }
}

}  // namespace

void append_new_lines(const std::filesystem::path& path, const Heading& heading,
                      std::span<const std::string> lines, std::chrono::milliseconds patience) {
  // A second round finds the lines, unless a writer that had lost its lock wrote over them.
  for (int round = 0; round < 10; ++round) {
    if (const std::optional<File> file = File::find(path);
        file && addition(text_of(*file, path, heading), heading, lines).empty()) {
      return;
    }
    const FolderLock lock(path.native() + ".kiln-lock", patience, 30 * patience);
    // NFS shows a file's present length only to one who opens it anew.
    File file(path, O_RDWR | O_CREAT | O_APPEND | O_NONBLOCK);
    const std::string text = text_of(file, path, heading);
    const std::string added = addition(text, heading, lines);
    // Others have written while this process was stopped, perhaps where it would.
    if (lock.was_broken()) continue;
    file.write(added, text.size());
    file.sync_and_close();
  }
  throw IoError("append to", path, "what is written there does not stay");
}

}  // namespace kiln::cache
