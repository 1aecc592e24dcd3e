// NVRTC, opened at run time: CUDA C++ in, a cubin out. It needs no driver and no device.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "codegen/cuda/resources.hpp"
#include "codegen/target.hpp"

namespace kiln::codegen {

class Nvrtc {
 public:
  struct Output {
    std::string cubin, log, ptx;
    /// What the cubin is for, such as "sm_100" when this NVRTC does not know the target sm_103.
    std::string architecture;
  };

  /// The library at `override_path`, or when that is empty the first one found whose cubins the
  /// driver can load. `driver_version` is cuDriverGetVersion's, or 0 when there is no driver to
  /// suit. Given `sm`, it is the first that knows that GPU, or else the one that comes nearest.
  /// The result lives as long as the process. Throws CompileError, listing what was tried.
  static const Nvrtc& open(const std::filesystem::path& override_path, int driver_version,
                           int sm = 0);

  /// Such as "13.0".
  [[nodiscard]] std::string version() const;
  [[nodiscard]] const std::filesystem::path& path() const;

  /// Never contracts a multiply and an add. A target that this NVRTC does not know gets the nearest
  /// lower minor version that it can run. Many threads may compile at once.
  /// Throws CompileError with NVRTC's log.
  [[nodiscard]] Output compile(std::string_view source, const Target& target,
                               bool want_ptx = false) const;

 private:
  struct Library;

  explicit Nvrtc(std::shared_ptr<const Library> library) : library_(std::move(library)) {}

  std::shared_ptr<const Library> library_;
};

}  // namespace kiln::codegen
