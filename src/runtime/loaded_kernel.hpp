// What a kiln::Kernel refers to, and the path that a call takes.
#pragma once

#include <functional>
#include <memory>

#include "ir/kernel.hpp"
#include "kiln/kiln.hpp"
#include "src/runtime/engine.hpp"
#include "src/runtime/job.hpp"
#include "src/signature/signature.hpp"

namespace kiln::runtime {

class LoadedKernel {
 public:
  LoadedKernel(std::shared_ptr<Engine> engine, ir::Kernel kernel)
      : engine_(std::move(engine)), kernel_(std::move(kernel)), signature_(kernel_) {}

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] const ir::Kernel& ir() const { return kernel_; }
  [[nodiscard]] const signature::Signature& signature() const { return signature_; }

  /// Gives a call its workspace, and is asked only when the call needs some.
  using Allocator = std::function<void*(std::size_t bytes)>;

  void run(Kernel::Arguments arguments, const CallOptions& given, const Allocator& allocate = {});
  /// Returns the size of the workspace.
  std::size_t prepare(Kernel::Arguments arguments);
  Tuning tune(Kernel::Arguments arguments);

 private:
  [[gnu::always_inline]] inline void plan(Job& job);
  [[gnu::cold, gnu::noinline]] const Variant& load(const ir::Specialization& specialization,
                                                   Device device);

  [[nodiscard]] Variant variant_of(const ir::Kernel& kernel,
                                   const ir::Specialization& specialization, Device device) const;

  std::shared_ptr<Engine> engine_;
  ir::Kernel kernel_;
  signature::Signature signature_;
  Variants variants_;
};

/// The way through the public classes for the rest of Kiln.
struct Access {
  static LoadedKernel& of(const Kernel& kernel) { return *kernel.kernel_; }
  static Kernel wrap(const Runtime& runtime, ir::Kernel kernel) {
    return Kernel(std::make_shared<LoadedKernel>(runtime.engine_, std::move(kernel)));
  }
};

}  // namespace kiln::runtime
