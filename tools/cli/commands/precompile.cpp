// `compile` for manifests and bundles.
#include "src/runtime/deploy/precompile.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>

#include "cache/bundle.hpp"
#include "cache/encoding.hpp"
#include "cache/file.hpp"
#include "cache/folder.hpp"
#include "src/signature/spelling.hpp"
#include "tools/cli/commands/precompile.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/file.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

namespace deploy = runtime::deploy;

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    fmt::print(stderr, "kiln: warning: {}", printable_lines(warning));
  }
}

/// How the bundles among the manifests were built.
struct Inherited {
  std::vector<std::string> targets;
  /// One bundle with fallbacks is enough to keep them.
  std::optional<bool> is_exact;
  std::string lower_as;
};

std::string read_pipe(const std::filesystem::path& path) {
  std::ifstream pipe(path, std::ios::binary);
  if (!pipe) throw cache::IoError("open", path, errno);
  std::string bytes, piece(1 << 16, '\0');
  while (pipe.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    if (bytes.size() >= cache::max_bundle_bytes)
      throw cache::FormatError("it goes on past " + format_bytes(cache::max_bundle_bytes));
    bytes.append(piece, 0, pipe.gcount());
  }
  return bytes;
}

void read_manifest(const std::filesystem::path& path, deploy::Manifest& manifest,
                   Inherited& inherited) {
  try {
    std::error_code ignored;
    const bool is_pipe = std::filesystem::is_fifo(path, ignored);
    std::string bytes =
        is_pipe ? read_pipe(path)
                : cache::File(path, O_RDONLY | O_NONBLOCK).read(cache::max_bundle_bytes);
    if (!cache::Bundle::has_magic(bytes))
      return manifest.add(bytes, path.native(),
                          is_pipe || path == "/dev/stdin" ? "." : path.parent_path());
    const cache::Bundle bundle(std::move(bytes));
    manifest.add(bundle.manifest(), path.native(), std::nullopt);
    for (std::string_view rest = value_of(bundle.notes(), "targets"); !rest.empty();) {
      inherited.targets.emplace_back(signature::take_until(rest, " "));
    }
    inherited.is_exact =
        inherited.is_exact.value_or(true) && value_of(bundle.notes(), "exact") == "true";
    if (inherited.lower_as.empty()) inherited.lower_as = value_of(bundle.notes(), "lowered as");
  } catch (const cache::FormatError& error) {
    throw Error(fmt::format("{} is unusable: {}", quote(path.native()), error.what()));
  }
}

bool is_make_rule(std::string_view text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  return line.starts_with('/') &&
         (line.ends_with(':') || line.find(": ") != std::string_view::npos);
}

std::filesystem::path depfile_destination(const CompileRequest& request,
                                          const deploy::Manifest& manifest) {
  std::filesystem::path destination =
      destination_of("--depfile", request.depfile, "a bundle's rule for make", is_make_rule);
  std::vector<std::filesystem::path> taken(manifest.files().begin(), manifest.files().end());
  taken.insert(taken.end(), request.manifests.begin(), request.manifests.end());
  taken.emplace_back(request.output);
  for (const std::filesystem::path& path : taken) {
    if (std::filesystem::weakly_canonical(std::filesystem::absolute(path)) == destination)
      throw UsageError("--depfile would replace " + quote(path.native()));
  }
  return destination;
}

std::string make_rule(const std::filesystem::path& bundle, const CompileRequest& request,
                      const deploy::Manifest& manifest) {
  const auto word = [](const std::filesystem::path& path) {
    std::string text;
    for (const char letter : std::filesystem::absolute(path).lexically_normal().string()) {
      if (letter == ' ' || letter == '#' || letter == '$') text += letter == '$' ? '$' : '\\';
      text += letter;
    }
    return text;
  };
  std::string rule = word(bundle) + ":";
  for (const std::string& path : request.manifests) rule += " " + word(path);
  for (const std::filesystem::path& path : manifest.files()) rule += " " + word(path);
  return rule + "\n";
}

/// On standard error, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (is_shown_) std::fputs("\r\x1b[K", stderr);
  }

  void show(std::size_t done, std::size_t total) const {
    constexpr std::size_t width = 40;
    if (!is_shown_) return;
    fmt::print(stderr, "\rcompiling [{:<{}}] {}/{}", std::string(width * done / total, '#'), width,
               done, total);
  }

 private:
  bool is_shown_ = isatty(STDERR_FILENO) != 0;
};

void print_build(const deploy::Build& build, const std::string& output, bool json) {
  Json entries = Json::array();
  std::vector<Row> rows;
  for (const deploy::Build::Made& made : build.entries) {
    entries.push_back({{"id", made.id},
                       {"target", made.target},
                       {"cached", made.was_cached},
                       {"fallback", made.is_fallback},
                       {"request", made.request}});
    rows.push_back(
        {made.id, made.target, made.was_cached ? "already cached" : "compiled", made.request});
  }
  if (output.empty()) return json ? print_json({{"entries", entries}}) : print_table(rows);
  if (json)
    return print_json({{"bundle", output}, {"bytes", build.bundle.size()}, {"entries", entries}});
  fmt::print("wrote {}: {}, {} of them fallbacks, {}\n", detail::printable(output),
             format_count(rows.size(), "entry", "entries"),
             std::ranges::count_if(build.entries, &deploy::Build::Made::is_fallback),
             format_bytes(build.bundle.size()));
}

}  // namespace

void expect_in_cache(const Options& options, const std::vector<std::string>& ids) {
  const auto lost = std::ranges::count_if(ids, [&](const std::string& id) {
    return !std::filesystem::exists(cache::entry_path(options.cache_dir, id));
  });
  if (lost == 0) return;
  throw Error(fmt::format(
      "{} of these {} entries did not stay in the cache, whose limits are {} and {}; raise "
      "KILN_CACHE_MAX_ENTRIES or KILN_CACHE_MAX_SIZE, or write a bundle with -o",
      lost, ids.size(), format_count(options.cache_max_entries, "entry", "entries"),
      format_bytes(options.cache_max_size)));
}

void precompile(Options options, const CompileRequest& request, std::string_view call_lines,
                bool json) {
  deploy::Manifest manifest;
  Inherited inherited;
  for (const std::string& path : request.manifests) read_manifest(path, manifest, inherited);
  try {
    manifest.add(fmt::format("{}\n{}", fmt::join(request.requests, "\n"), call_lines), "--request",
                 ".");
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  warn(manifest.warnings());
  if (manifest.requests().empty()) throw Error("there is nothing to compile: no line is a request");
  const auto destination = request.output.empty() ? ""
                                                  : destination_of("-o", request.output, "a bundle",
                                                                   cache::Bundle::has_magic);
  const auto depfile = request.depfile.empty() ? "" : depfile_destination(request, manifest);

  deploy::Build build;
  {
    const ProgressBar bar;
    const bool inherits = request.targets.empty();
    if (inherits && options.lower_as.empty()) options.lower_as = inherited.lower_as;
    const deploy::BuildOptions how{
        .targets = parse_targets(inherits ? inherited.targets : request.targets, options),
        .is_exact = request.is_exact || (inherits && inherited.is_exact.value_or(false)),
        .jobs = request.jobs,
        .on_progress = [&](std::size_t done, std::size_t total) { bar.show(done, total); }};
    build =
        (destination.empty() ? deploy::fill_cache : deploy::build_bundle)(options, manifest, how);
  }
  warn(build.warnings);
  if (destination.empty()) {
    std::vector<std::string> ids;
    for (const deploy::Build::Made& made : build.entries) ids.push_back(made.id);
    expect_in_cache(options, ids);
  }
  if (!depfile.empty()) replace_file(depfile, make_rule(request.output, request, manifest));
  if (!destination.empty()) replace_file(destination, build.bundle);
  print_build(build, request.output, json);
}

}  // namespace kiln::cli
