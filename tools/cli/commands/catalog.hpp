// What the inspector looks at: the cache folder, or a bundle.
#pragma once

#include <optional>
#include <string>

#include "cache/listing.hpp"
#include "src/runtime/deploy/bundles.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/json.hpp"

namespace kiln::cli {

class Catalog {
 public:
  explicit Catalog(const CacheRequest& request);

  /// Null for the folder.
  [[nodiscard]] const runtime::deploy::OpenBundle* bundle() const {
    return bundle_ ? &*bundle_ : nullptr;
  }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// The entries that pass the request's filters, in order of id.
  void for_each(const std::function<void(cache::Listed)>& visit) const;
  /// The one entry whose id starts so. Throws Error unless it is whole.
  [[nodiscard]] cache::Listed find(const std::string& prefix) const;

  /// A report's first field: "folder" or "bundle".
  [[nodiscard]] Json heading() const;
  [[nodiscard]] Json to_json(const cache::Listed& listed) const;
  [[nodiscard]] std::string last_use(const cache::Listed& listed) const;

 private:
  const CacheRequest& request_;
  std::filesystem::path path_;
  std::optional<runtime::deploy::OpenBundle> bundle_;
};

Json fields_to_json(const std::vector<cache::Field>& fields);

/// Whether the entry passes --kernel, --target, --toolchain, --match and --other-builds.
bool is_selected(const CacheRequest& request, const cache::Listed& listed);

}  // namespace kiln::cli
