#include "src/runtime/deploy/bundles.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "cache/encoding.hpp"
#include "cache/file.hpp"
#include "kiln/detail/text.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/signature/key.hpp"
#include "src/signature/request.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::runtime::deploy {
namespace {

std::string shell_word(std::string_view text) {
  constexpr std::string_view plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
  if (!text.empty() && text.find_first_not_of(plain) == std::string_view::npos)
    return std::string(text);
  std::string word;
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string{letter};
  return "'" + detail::printable(word) + "'";
}

std::string bundle_name(const std::filesystem::path& path) {
  return path.empty() ? "the bundle in memory"
                      : fmt::format("the bundle '{}'", detail::printable(path.native()));
}

std::string compile_command(std::string_view lower_as) {
  return (lower_as.empty() ? "" : "KILN_LOWER_AS=" + shell_word(lower_as) + " ") + "kiln compile";
}

}  // namespace

std::optional<codegen::Target> target_for(const cache::Key& key, const codegen::Target& device) {
  const std::string_view name = value_of(key.fields, "target");
  for (codegen::Target built = device; built.level > 0; --built.level) {
    if (device.runs_binaries_of(built) && built.name() == name) return built;
  }
  return std::nullopt;
}

std::string OpenBundle::name() const { return bundle_name(path); }

bool OpenBundle::serves(const codegen::Target& device, std::string_view kernel) const {
  return std::ranges::any_of(content.items(), [&](const auto& each) {
    const cache::Key& key = each.second.key;
    return (kernel.empty() || value_of(key.fields, "kernel") == kernel) && target_for(key, device);
  });
}

std::string OpenBundle::command(std::string_view more, const codegen::Target* device,
                                std::string_view manifest) const {
  std::set<std::string> targets;
  if (device != nullptr) targets.insert(device->name());
  for (std::string_view rest = value_of(content.notes(), "targets"); !rest.empty();) {
    targets.insert(shell_word(signature::take_until(rest, " ")));
  }
  const std::string file = path.empty() ? "BUNDLE" : shell_word(path.native());
  return fmt::format("{} --manifest {}{} --target {}{} -o {}", compile_command(lower_as),
                     manifest.empty() ? file : manifest, more, fmt::join(targets, " --target "),
                     value_of(content.notes(), "exact") == "true" ? " --exact" : "", file);
}

std::string OpenBundle::why_unusable() const {
  const std::string_view compiler = value_of(content.notes(), "compiler");
  std::string problem;
  if (compiler != signature::compiler_digest()) {
    problem = fmt::format("is from another build of Kiln: {} with compiler {}, not {} with {}",
                          detail::printable(value_of(content.notes(), "kiln")),
                          detail::printable(compiler.substr(0, 8)), version(),
                          signature::compiler_digest().substr(0, 8));
  } else if (content.is_cut_short()) {
    problem = "is cut short";
  } else {
    return {};
  }
  return fmt::format("{} {}\n  rebuild it: {}", name(), problem, command());
}

std::string OpenBundle::why_not_for(const codegen::Target& device) const {
  if (serves(device)) return {};
  std::set<std::string_view> targets;
  for (const auto& [id, item] : content.items())
    targets.insert(value_of(item.key.fields, "target"));
  return fmt::format("{} has nothing for {}, only for {}\n  rebuild it: {}", name(), device.name(),
                     detail::printable(fmt::format("{}", fmt::join(targets, ", "))),
                     command({}, &device));
}

Bundles::Bundles(const Options& options, const std::function<void(const std::string&)>& refuse)
    : lower_as_(options.lower_as) {
  const auto open = [&](const std::filesystem::path& path, const auto& read) {
    std::string problem;
    try {
      OpenBundle bundle{read(), path, lower_as_};
      problem = bundle.why_unusable();
      if (problem.empty()) bundles_.push_back(std::move(bundle));
    } catch (const cache::FormatError& error) {
      problem = fmt::format("{} is unusable: {}", bundle_name(path), error.what());
    } catch (const cache::IoError& error) {
      problem = fmt::format("KILN_BUNDLES: {}", error.what());
    }
    if (!problem.empty()) refuse(problem);
  };
  for (const std::filesystem::path& path : options.bundles) {
    open(path, [&] { return cache::Bundle::read(path); });
  }
  for (const std::span<const std::byte> bytes : options.bundles_in_memory) {
    open({}, [&] {
      return cache::Bundle({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    });
  }
}

std::vector<std::string> Bundles::warnings_for(std::string_view kernel,
                                               const codegen::Target& device) const {
  std::vector<std::string> warnings;
  for (const OpenBundle& bundle : bundles_) {
    if (bundle.serves(device, kernel)) return {};
    if (std::string why = bundle.why_not_for(device); !why.empty())
      warnings.push_back(std::move(why));
  }
  return warnings;
}

std::vector<Offer> Bundles::exact(const ir::Specialization& wanted, const cache::Key& key,
                                  const codegen::Target& device) const {
  std::vector<Offer> offers;
  for (const OpenBundle& bundle : bundles_) {
    if (const auto* item = bundle.content.find(key))
      offers.push_back({&bundle, item, device, {wanted}});
  }
  return offers;
}

std::vector<Offer> Bundles::compatible(const ir::Kernel& kernel, const ir::Specialization& wanted,
                                       const cache::Key& key, const codegen::Target& device) const {
  std::vector<Offer> offers;
  for (const OpenBundle& bundle : bundles_) {
    for (const auto& [id, item] : bundle.content.items()) {
      const auto stand_in = signature::stand_in(kernel, wanted, key, item.key);
      const auto target = stand_in && item.key != key ? target_for(item.key, device) : std::nullopt;
      if (target) offers.push_back({&bundle, &item, *target, *stand_in});
    }
  }
  // The baseline CPU has no FMA, which costs more than any layout.
  const auto cost = [](const Offer& offer) {
    return std::tuple(offer.target == codegen::Target::baseline_cpu(), offer.stand_in.loss,
                      -offer.target.level, offer.bundle, offer.item->offset);
  };
  std::ranges::sort(offers, {}, cost);
  return offers;
}

std::string Bundles::command_to_add(const ir::Kernel& kernel, const ir::Specialization& wanted,
                                    const codegen::Target& device) const {
  const KernelText text = KernelText::of(kernel, kernels::module_text);
  const std::string start = "\n+ " + text.reference();
  const auto has_text = [&](const OpenBundle& each) {
    const std::string& manifest = each.content.manifest();
    return manifest.find(start + ' ') != std::string::npos ||
           manifest.find(start + ';') != std::string::npos;
  };
  const auto bundle = std::ranges::max_element(bundles_, {}, [&](const OpenBundle& each) {
    return std::pair(has_text(each), each.serves(device));
  });
  std::string requests;
  if (!text.files.empty() && (bundle == bundles_.end() || !has_text(*bundle)))
    requests = " --request " + shell_word(text.definition());
  requests += " --request " + shell_word(text.reference() + signature::to_words(kernel, wanted));
  if (bundle != bundles_.end()) return bundle->command(requests, &device);
  return fmt::format("{}{} --target {}", compile_command(lower_as_), requests, device.name());
}

}  // namespace kiln::runtime::deploy
