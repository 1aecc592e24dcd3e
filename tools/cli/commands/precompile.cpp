// `compile` for manifests and bundles.
#include "src/runtime/deploy/precompile.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "cache/bundle.hpp"
#include "cache/encoding.hpp"
#include "cache/file.hpp"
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

/// A bundle also says how it was built.
void read_manifest(const std::filesystem::path& path, deploy::Manifest& manifest,
                   CompileRequest& inherited) {
  try {
    std::string bytes = cache::File(path, O_RDONLY | O_NONBLOCK).read(cache::max_bundle_bytes);
    if (!cache::Bundle::has_magic(bytes))
      return manifest.add(bytes, path.native(), path.parent_path());
    const cache::Bundle bundle(std::move(bytes));
    manifest.add(bundle.manifest(), path.native(), std::nullopt);
    for (std::string_view rest = value_of(bundle.notes(), "targets"); !rest.empty();) {
      inherited.targets.emplace_back(signature::take_until(rest, " "));
    }
    inherited.is_exact |= value_of(bundle.notes(), "exact") == "true";
  } catch (const cache::FormatError& error) {
    throw Error(fmt::format("{} is unusable: {}", quote(path.native()), error.what()));
  }
}

/// Guards the manifest, or any other file, against a slip of the hand.
std::filesystem::path bundle_destination(const std::filesystem::path& path) {
  std::filesystem::path destination = writable_destination(path);
  if (!std::filesystem::exists(destination)) return destination;
  const InputFile file(destination);
  std::string start(std::min<std::uint64_t>(file.size(), 8), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.empty() || cache::Bundle::has_magic(start)) return destination;
  throw UsageError(fmt::format("-o would replace {}, which is not a bundle", quote(path.native())));
}

std::filesystem::path depfile_destination(const CompileRequest& request,
                                          const deploy::Manifest& manifest) {
  std::filesystem::path destination = writable_destination(request.depfile);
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

void precompile(const Options& options, const CompileRequest& request, std::string_view call_lines,
                bool json) {
  deploy::Manifest manifest;
  CompileRequest inherited;
  for (const std::string& path : request.manifests) read_manifest(path, manifest, inherited);
  try {
    manifest.add(fmt::format("{}\n{}", fmt::join(request.requests, "\n"), call_lines), "--request",
                 ".");
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  warn(manifest.warnings());
  if (manifest.requests().empty()) throw Error("there is nothing to compile: no line is a request");
  const auto destination = request.output.empty() ? "" : bundle_destination(request.output);
  const auto depfile = request.depfile.empty() ? "" : depfile_destination(request, manifest);

  deploy::Build build;
  {
    const ProgressBar bar;
    const bool inherits = request.targets.empty();
    const deploy::BuildOptions how{
        .targets = parse_targets(inherits ? inherited.targets : request.targets, options),
        .is_exact = request.is_exact || (inherits && inherited.is_exact),
        .jobs = request.jobs,
        .on_progress = [&](std::size_t done, std::size_t total) { bar.show(done, total); }};
    build =
        (destination.empty() ? deploy::fill_cache : deploy::build_bundle)(options, manifest, how);
  }
  warn(build.warnings);
  if (!depfile.empty()) replace_file(depfile, make_rule(request.output, request, manifest));
  if (!destination.empty()) replace_file(destination, build.bundle);
  print_build(build, request.output, json);
}

}  // namespace kiln::cli
