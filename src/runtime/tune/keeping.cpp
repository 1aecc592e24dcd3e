// The part of Engine that finds and keeps winners.
#include "src/runtime/engine.hpp"

#include <fmt/format.h>

#include "src/signature/key.hpp"

namespace kiln::runtime {

std::string Engine::name_of_device(Device device) {
  const bool is_gpu = device.kind == Device::Kind::cuda;
  return fmt::format("{} {}", target_of(device).name(),
                     is_gpu ? driver().device(device.index).name : "CPU");
}

cache::Key Engine::key_of_winners(const ir::Kernel& kernel,
                                  const ir::Specialization& specialization,
                                  const codegen::Target& target, const std::string& device) const {
  cache::Key key = signature::key_of(kernel, aim(kernel, specialization, target), target);
  key.fields.push_back({"tuned on", device});
  return key;
}

tune::Winners Engine::winners(const ir::Kernel& kernel, const ir::Specialization& specialization,
                              Device device) {
  if (!kernel.is_tiled()) return {};
  const codegen::Target target = target_of(device);
  const std::string name = name_of_device(device);
  const cache::Key key = key_of_winners(kernel, specialization, target, name);
  tune::Winners found;
  if (const auto entry = store_.find(key, [](const cache::Entry&) { return true; }))
    tune::add_winners(*entry, found);
  for (const deploy::Offer& offer : bundles_.exact(specialization, key, target)) {
    const cache::Listed listed = offer.bundle->content.inspect(*offer.item);
    if (listed.entry) tune::add_winners(*listed.entry, found);
  }
  for (const auto& winner : found)
    record(kernel, specialization, tune::manifest_words(name, winner));
  say_warnings();
  return found;
}

void Engine::keep_winners(const ir::Kernel& kernel, const ir::Specialization& specialization,
                          const codegen::Target& target, const std::string& device,
                          const tune::Winners& winners) {
  const cache::Key key = key_of_winners(kernel, specialization, target, device);
  // The store asks again once it holds the key's lock, so two that tune at once lose nothing.
  tune::Winners merged = winners;
  const auto merge = [&](const cache::Entry& stored) {
    merged = winners;
    tune::add_winners(stored, merged);
    return false;
  };
  const cache::Lookup lookup = store_.get(key, merge, [&] { return tune::entry_of(key, merged); });
  if (!lookup.fault.empty()) throw Error(lookup.fault);
}

}  // namespace kiln::runtime
