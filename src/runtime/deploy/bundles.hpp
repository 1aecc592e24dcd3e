// The bundles of one runtime. They are read when it is made, and never change.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cache/bundle.hpp"
#include "codegen/target.hpp"
#include "kiln/kiln.hpp"
#include "src/signature/fallback.hpp"

namespace kiln::runtime::deploy {

/// The target of a key that this build could have made, if its code runs on `device`.
std::optional<codegen::Target> target_for(const cache::Key& key, const codegen::Target& device);

struct OpenBundle {
  cache::Bundle content;
  /// Empty for one that came from memory.
  std::filesystem::path path;
  /// The KILN_LOWER_AS that its commands set.
  std::string lower_as;

  /// "the bundle 'app.kilnbundle'"
  [[nodiscard]] std::string name() const;
  /// Whether an entry runs on `device`: one of that kernel, if a kernel is named.
  [[nodiscard]] bool serves(const codegen::Target& device, std::string_view kernel = {}) const;
  /// Why this Kiln can run none of it, with the command that mends that, or else nothing.
  [[nodiscard]] std::string why_unusable() const;
  /// The same for one device.
  [[nodiscard]] std::string why_not_for(const codegen::Target& device) const;
  /// The command that builds it again, with `more` options, and for `device` too if one is given.
  /// It reads the bundle's own requests, unless a `manifest` is named.
  [[nodiscard]] std::string command(std::string_view more = {},
                                    const codegen::Target* device = nullptr,
                                    std::string_view manifest = {}) const;
};

struct Offer {
  const OpenBundle* bundle;
  const cache::Bundle::Item* item;
  codegen::Target target;
  signature::StandIn stand_in;
};

class Bundles {
 public:
  /// One that is missing, damaged or of another build is passed to `refuse`, and left out.
  Bundles(const Options& options, const std::function<void(const std::string&)>& refuse);

  [[nodiscard]] const std::vector<OpenBundle>& all() const { return bundles_; }

  /// Says which bundles have nothing for `device`, unless another has this kernel for it.
  [[nodiscard]] std::vector<std::string> warnings_for(std::string_view kernel,
                                                      const codegen::Target& device) const;

  /// The entries with this very key.
  [[nodiscard]] std::vector<Offer> exact(const ir::Specialization& wanted, const cache::Key& key,
                                         const codegen::Target& device) const;
  /// The others that can serve the call, the fastest first.
  [[nodiscard]] std::vector<Offer> compatible(const ir::Kernel& kernel,
                                              const ir::Specialization& wanted,
                                              const cache::Key& key,
                                              const codegen::Target& device) const;

  /// The command that adds this request to a bundle, or with no bundle to the cache.
  [[nodiscard]] std::string command_to_add(const ir::Kernel& kernel,
                                           const ir::Specialization& wanted,
                                           const codegen::Target& device) const;

 private:
  std::vector<OpenBundle> bundles_;
  std::string lower_as_;
};

}  // namespace kiln::runtime::deploy
