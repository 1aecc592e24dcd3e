// The way from a key that memory lacks to a loaded binary.
#pragma once

#include <memory>
#include <string>

#include "src/runtime/engine.hpp"

namespace kiln::runtime {

class Engine::Search {
 public:
  /// `gpu` is null for the CPU.
  Search(Engine& engine, const ir::Kernel& kernel, const ir::Specialization& specialization,
         const cuda::Driver* gpu, int device);

  [[nodiscard]] const cache::Key& key() const { return key_; }
  /// Says nothing, but leaves warnings with the engine.
  std::unique_ptr<Binary> run();
  /// What `run` did, for the log.
  [[nodiscard]] const std::string& account() const { return account_; }

 private:
  bool loads(const cache::Entry& entry, int strided_rank);
  bool take(const std::vector<deploy::Offer>& offers);
  bool take_from_disk();
  bool take_from_remote();
  void compile();

  [[nodiscard]] std::string explain_miss() const;
  [[nodiscard]] std::string describe_miss() const;

  Engine& engine_;
  const ir::Kernel& kernel_;
  const cuda::Driver* gpu_;
  int device_;
  codegen::Target target_;
  ir::Specialization specialization_;
  cache::Key key_;

  std::unique_ptr<Binary> binary_;
  /// Why the last entry that was offered did not load.
  std::string obstacle_;
  std::string account_;
};

}  // namespace kiln::runtime
