// Each command prints its report, as JSON if asked, and returns the program's exit code.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/cli/call.hpp"

namespace kiln::cli {

struct RunRequest {
  std::string device;
  std::vector<std::string> outputs;
  bool check = false;
};

struct CompileRequest {
  std::vector<std::string> targets;
  std::string stage;
  std::vector<std::string> manifests, requests;
  std::string output, depfile;
  bool is_exact = false;
  bool explain = false;
  int jobs = 0;
};

struct CacheRequest {
  /// Empty for the cache folder.
  std::string bundle;
  /// Filters, of which an empty one passes everything.
  std::string kernel, target, toolchain, match;
  bool other_builds = false;

  std::string sort = "call";
  bool reverse = false;
  std::optional<std::string> id, other_id;
  std::string extract;
  std::string max_size, max_entries, older_than;
  bool is_dry_run = false;
};

/// The environment's, for a command that runs no kernel and so has no use for bundles.
inline Options options_without_bundles() {
  Options options = Options::from_environment();
  options.bundles.clear();
  return options;
}

/// With no name, all of the library's.
int list_kernels(const std::string& name, bool json);
int print_library_source(const std::string& name, bool json);
int check_files(const std::vector<std::string>& paths, bool json);
int run_call(const CallRequest& call_request, const RunRequest& request, bool json);
int compile_call(const CallRequest& call_request, const CompileRequest& request, bool json);
int bench_call(const CallRequest& call_request, const std::string& device, bool json);
int tune_call(const CallRequest& call_request, const std::string& device, bool json);
int list_cache(const CacheRequest& request, bool json);
int show_cache_entry(const CacheRequest& request, bool json);
int sum_up_cache(const CacheRequest& request, bool json);
int explain_cache_entry(const CacheRequest& request, bool json);
int verify_cache(const CacheRequest& request, bool json);
int prune_cache(const CacheRequest& request, bool json);
int clear_cache(const CacheRequest& request, bool json);
int doctor(bool json);

}  // namespace kiln::cli
