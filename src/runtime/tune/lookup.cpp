#include "src/runtime/tune/lookup.hpp"

namespace kiln::runtime::tune {
namespace {

/// As tuning tells devices apart.
std::string name_for_tuning(const DeviceDescription& device) {
  return device.target.name() + " " + device.model;
}

cache::Key key_on(const DeviceDescription& device, const Engine& engine, const ir::Kernel& kernel,
                  const ir::Specialization& specialization) {
  return deploy::key_of_winners(engine.compiler.aim(kernel, specialization, device.target).key(),
                                name_for_tuning(device));
}

}  // namespace

deploy::Winners find_winners(Engine& engine, const ir::Kernel& kernel,
                             const ir::Specialization& specialization, const OpenDevice& device) {
  if (!kernel.is_tiled()) return {};
  const DeviceDescription described = device.describe();
  const cache::Key key = key_on(described, engine, kernel, specialization);
  deploy::Winners found;
  if (const auto entry = engine.caches.folder.find(key, [](const cache::Entry&) { return true; }))
    deploy::add_winners(*entry, found);
  for (const deploy::Offer& offer :
       engine.caches.bundles.exact(specialization, key, described.target)) {
    const cache::Listed listed = offer.bundle->content.inspect(*offer.item);
    if (listed.entry) deploy::add_winners(*listed.entry, found);
  }
  for (const auto& winner : found) {
    engine.recorder.record(kernel, specialization,
                           deploy::tuned_words(name_for_tuning(described), winner));
  }
  engine.messages.say_warnings();
  return found;
}

void save_winners(Engine& engine, const ir::Kernel& kernel,
                  const ir::Specialization& specialization, const OpenDevice& device,
                  const deploy::Winners& winners) {
  deploy::keep_winners(engine.caches.folder,
                       key_on(device.describe(), engine, kernel, specialization), winners);
}

}  // namespace kiln::runtime::tune
