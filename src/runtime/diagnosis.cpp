#include "src/runtime/diagnosis.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "cache/redis.hpp"
#include "cache/trust.hpp"
#include "kiln/detail/text.hpp"
#include "src/runtime/deploy/bundles.hpp"
#include "src/runtime/devices.hpp"

namespace kiln::runtime {
namespace {

namespace fs = std::filesystem;

std::string check_cache(const Options& options) {
  constexpr std::string_view fix = "fix: set KILN_CACHE_DIR to a folder that you can write";
  if (options.cache_dir.empty()) {
    throw Error(fmt::format("there is no cache folder, so every process compiles anew\n{}", fix));
  }
  std::error_code ignored;
  const fs::path folder = fs::absolute(options.cache_dir, ignored);
  if (const std::string why = cache::why_untrusted(folder); !why.empty() && !options.cache_shared) {
    throw Error(why);
  }
  fs::path nearest = folder;
  while (!fs::exists(nearest, ignored) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  if (access((nearest / ".").c_str(), W_OK | X_OK) != 0) {
    const std::string reason = std::generic_category().message(errno);
    throw Error(fmt::format("cannot write to {}: {}\nnew binaries are kept in memory only\n{}",
                            shown(nearest), reason, fix));
  }
  return shown(folder) + (nearest == folder ? "" : ", which the first compile will create");
}

std::string check_bundle(const Options& options, const fs::path& path) {
  const deploy::Bundles bundles({.bundles = {path}, .lower_as = options.lower_as},
                                [](const std::string& why) { throw Error(why); });
  const deploy::OpenBundle& bundle = bundles.all().front();
  const codegen::Target target = open_default_device(options)->describe().target;
  if (const std::string why = bundle.why_not_for(target); !why.empty()) throw Error(why);
  return fmt::format("{}, built for {}", shown(path),
                     detail::printable(value_of(bundle.content.notes(), "targets")));
}

std::string check_remote(const Options& options) {
  const auto server = cache::redis::Server::parse(options.remote_cache);
  try {
    cache::redis::execute(server, {"GET", "kiln:"});
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}\nfix: check KILN_REMOTE_CACHE", server.name(), error.what()));
  }
  return server.name();
}

}  // namespace

std::vector<Finding> diagnose(const Options& options) {
  std::vector<Finding> findings = diagnose_devices(options);
  findings.push_back(examine("cache", [&] { return check_cache(options); }));
  for (const fs::path& path : options.bundles) {
    findings.push_back(examine("bundle", [&] { return check_bundle(options, path); }));
  }
  if (!options.remote_cache.empty())
    findings.push_back(examine("remote", [&] { return check_remote(options); }));
  return findings;
}

}  // namespace kiln::runtime
