// Kiln compiles a kernel once for each combination of argument types, keeps the binary on disk,
// and runs it on memory that the host owns.
//
//   kiln::Runtime runtime;
//   const kiln::Kernel lion = runtime.kernel("lion");
//   const kiln::Tensor p(weights, kiln::DType::f32, {4097, 1024}), g(...), m(...);
//   lion({p, g, m, {"lr", 1e-4}});
//
// Every function may be called from many threads at once, and reports failure with a kiln::Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/argument.hpp"
#include "kiln/detail/export.hpp"
#include "kiln/dtype.hpp"
#include "kiln/error.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

namespace runtime {
class Engine;
class LoadedKernel;
struct Access;
}  // namespace runtime

/// Kiln's version, such as "0.1.0".
KILN_EXPORT std::string_view version();

/// A runtime's settings. Start from `from_environment()` to let users set them too.
struct KILN_EXPORT Options {
  /// KILN_CACHE_DIR. When empty, binaries are kept in memory only.
  std::filesystem::path cache_dir;
  /// KILN_CACHE_MAX_SIZE, in bytes. The least recently used entries make room.
  std::uint64_t cache_max_size = std::uint64_t{4} << 30;
  /// KILN_CACHE_MAX_ENTRIES.
  std::uint64_t cache_max_entries = 100'000;
  /// KILN_CACHE_SHARED=1: run code from the cache folder although other users can write there.
  bool cache_shared = false;
  /// KILN_REMOTE_CACHE, such as "redis://:password@host:6379". The server is trusted.
  std::string remote_cache;
  /// KILN_BUNDLES, with ':' between them: files that `kiln compile -o` has made.
  std::vector<std::filesystem::path> bundles;
  /// The bytes of more such files. A Runtime copies them when it is made.
  std::vector<std::span<const std::byte>> bundles_in_memory;
  /// False for KILN_COMPILE=never: a call that no bundle or cache serves is a CompileError.
  bool compile = true;
  /// KILN_RECORD: the manifest that each specialization in use is appended to.
  std::filesystem::path record;
  /// KILN_INTERPRET=1: run every call in the reference interpreter.
  bool interpret = false;
  /// KILN_LOG=1: say where each binary came from, and why a key missed.
  bool log = false;
  /// KILN_NUM_THREADS: the most threads that a CPU kernel uses; 0 is all that the process may use.
  int threads = 0;
  /// KILN_LOWER_AS, such as "sm_86": give tiled kernels the schedule, instructions and shared
  /// memory of that older GPU, to test them without it.
  std::string lower_as;
  /// KILN_LIBCUDA, KILN_LIBNVRTC and KILN_LIBLLVM. When empty, the library is searched for.
  std::filesystem::path libcuda, libnvrtc, libllvm;
  /// Receives each warning, log line and `print`. When empty, they go to standard error.
  std::function<void(std::string_view)> on_message;

  /// Throws Error, naming the variable, if one holds a value that makes no sense.
  static Options from_environment();
};

struct Stats {
  std::uint64_t compiles = 0;
  /// Binaries that came from the cache folder, a bundle or the remote cache.
  std::uint64_t disk_hits = 0;
  std::uint64_t launches = 0;
};

struct CallOptions {
  /// The CUstream or cudaStream_t to launch on. A call on the CPU has finished when it returns.
  void* stream = nullptr;
  /// At least `workspace_size()` bytes on the tensors' device, aligned to 16, which no call on
  /// another stream is using. When null, Kiln allocates what it needs in stream order.
  void* workspace = nullptr;
  std::size_t workspace_size = 0;
};

/// What `Kernel::tune` found. Times are those of one call.
struct Tuning {
  struct Trial {
    std::string settings;
    double seconds = 0;
    /// Why it was not timed, if it was not.
    std::string problem;
  };

  /// Such as "stages=3 tile_rows=128", or "defaults".
  std::string settings;
  double seconds = 0, default_seconds = 0;
  std::vector<Trial> trials;
};

/// A checked kernel. Copies are cheap and share their binaries, and may outlive their Runtime.
class KILN_EXPORT Kernel {
 public:
  using Arguments = std::span<const Argument>;
  using ArgumentList = std::initializer_list<Argument>;

  [[nodiscard]] std::string_view name() const;
  /// The declaration, such as "scale<T: float>(x: inout T[*n], by: f32 = 2.0)".
  [[nodiscard]] std::string signature() const;

  /// Checks every argument, compiles what no cache has, and runs on the tensors' device.
  void operator()(Arguments arguments, const CallOptions& options = {}) const;
  void operator()(ArgumentList arguments, const CallOptions& options = {}) const {
    (*this)(Arguments(arguments), options);
  }

  /// Does all that a call does short of launching. No tensor on a GPU is read.
  void prepare(Arguments arguments) const;
  void prepare(ArgumentList arguments) const { prepare(Arguments(arguments)); }

  /// The bytes of workspace that this call needs, often 0. Prepares it too.
  [[nodiscard]] std::size_t workspace_size(Arguments arguments) const;
  [[nodiscard]] std::size_t workspace_size(ArgumentList arguments) const {
    return workspace_size(Arguments(arguments));
  }

  /// Searches a tiled kernel's schedules, on copies of the tensors, and keeps the fastest in the
  /// cache folder. Calls of like shapes on this kind of device then use it. It waits for the GPU.
  Tuning tune(Arguments arguments) const;
  Tuning tune(ArgumentList arguments) const { return tune(Arguments(arguments)); }

 private:
  friend runtime::Access;
  explicit Kernel(std::shared_ptr<runtime::LoadedKernel> kernel) : kernel_(std::move(kernel)) {}

  std::shared_ptr<runtime::LoadedKernel> kernel_;
};

/// Settings, caches and counters. Making one opens no driver, no compiler, and no file but bundles.
class KILN_EXPORT Runtime {
 public:
  explicit Runtime(Options options = Options::from_environment());

  /// A kernel of Kiln's library, such as "adamw".
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  /// A kernel from a .kiln file. `name` chooses one when the file holds several.
  [[nodiscard]] Kernel load(const std::filesystem::path& path, std::string_view name = {}) const;
  /// A kernel from text, which can import from the library but not from files.
  [[nodiscard]] Kernel parse(std::string_view text, std::string_view name = {}) const;

  [[nodiscard]] Stats stats() const;
  /// Throws the ArgumentError of a `require` that a GPU has found to fail, as the next call would.
  /// It waits for nothing, so synchronize the stream first to cover a call that is still running.
  void check() const;

 private:
  friend runtime::Access;

  std::shared_ptr<runtime::Engine> engine_;
};

}  // namespace kiln
