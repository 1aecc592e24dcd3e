// A kernel's binaries by specialization and device. Finding one takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "ir/specialization.hpp"
#include "kiln/tensor.hpp"
#include "src/runtime/binary.hpp"

namespace kiln::runtime {

struct Variant {
  ir::Specialization specialization;
  Device device;
  OpenDevice* open_device = nullptr;
  const Binary* binary = nullptr;
  std::vector<LoadedFunction> functions;
  /// As the device describes itself.
  int processors = 0;
  /// What tuning found for some shapes, and in each of those, the class of every dimension.
  std::vector<Variant> tuned;
  std::vector<int> classes;
  const Variant* next = nullptr;
};

/// A hash table that only grows, whose chains are never changed once a reader can see them.
class Variants {
 public:
  Variants() = default;
  Variants(const Variants&) = delete;
  Variants& operator=(const Variants&) = delete;
  ~Variants() {
    for (const Variant* variant : chains_) {
      while (variant != nullptr) variant = std::unique_ptr<const Variant>(variant)->next;
    }
  }

  [[nodiscard]] const Variant* find(std::uint64_t hash, const ir::Specialization& specialization,
                                    Device device) const {
    const Variant* variant = chains_[chain_of(hash)].load(std::memory_order_acquire);
    while (variant != nullptr &&
           (variant->device != device || variant->specialization != specialization)) {
      variant = variant->next;
    }
    return variant;
  }

  /// Threads that race may add equal variants, which is harmless.
  const Variant& add(std::uint64_t hash, Variant value) {
    auto* variant = new Variant(std::move(value));
    std::atomic<const Variant*>& head = chains_[chain_of(hash)];
    while (!head.compare_exchange_weak(variant->next, variant)) {
    }
    return *variant;
  }

 private:
  static constexpr int chain_bits = 6;

  /// Fibonacci hashing, which lets every bit of the hash count.
  static std::size_t chain_of(std::uint64_t hash) {
    return hash * 0x9e3779b97f4a7c15 >> (64 - chain_bits);
  }

  std::array<std::atomic<const Variant*>, 1 << chain_bits> chains_{};
};

}  // namespace kiln::runtime
