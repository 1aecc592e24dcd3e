// Runs cases on every lowering of tiles, on all cores. KILN_TEST_LOWERINGS, such as "GPU,sm_86",
// narrows a run to some of: interpreter, CPU, x86-64-v3, x86-64-v2, GPU, sm_86, sm_80,
// scheduled-sm_86 and scheduled-sm_90a, and each must be there. "~sm_80" leaves one out. With
// KILN_LOG=1, each case is named before it runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/support/backend.hpp"
#include "tests/tiles/call.hpp"

namespace kiln::test {

struct Lowering {
  std::string name;
  Backend::Kind kind;
  Options options;
  /// A level of x86-64 below this machine's, or 0.
  int older_level = 0;
  /// The GPU whose scheduled IR is interpreted, if any.
  std::string scheduled_for;
  Runtime runtime = fresh_runtime();

  /// Those that a call of a kernel reaches through `runtime`.
  static const std::vector<Lowering>& all();
  static const std::vector<Lowering>& with_scheduled();

  [[nodiscard]] Runtime fresh_runtime() const;
  [[nodiscard]] Device device() const {
    return kind == Backend::Kind::gpu ? Device::cuda() : Device::cpu();
  }
};

Kernel kernel_of(const Runtime& runtime, const Call& call);

/// Its kernels run in the reference interpreter.
const Runtime& reference_runtime();

/// A call whose tensors are on a device. It borrows `call`.
class PlacedCall {
 public:
  PlacedCall(const Call& call, Device device);
  PlacedCall(const PlacedCall&) = delete;
  PlacedCall& operator=(const PlacedCall&) = delete;

  [[nodiscard]] Kernel::Arguments arguments() const { return arguments_; }
  void reset_outputs() const;
  /// Throws if anything around or between their elements was written.
  [[nodiscard]] Arrays outputs() const;

 private:
  const Call& call_;
  std::map<std::string, Memory> memory_;
  std::map<std::string, Tensor> tensors_;
  std::vector<Argument> arguments_;
};

Arrays run(const Runtime& runtime, const Call& call, Device device = Device::cpu());
/// Says where two runs differ in any bit, if they do.
std::string difference(const Arrays& a, const Arrays& b);

/// Says what is wrong with a call's outputs, or nothing.
using Judge = std::function<std::string(const Arrays& outputs)>;

struct Problem {
  Call call;
  Judge judge;
  /// An output that is summed atomically, so that two runs may differ in it.
  std::string unordered;
};

struct Case {
  std::string name;
  /// Makes the problem at a size that suits the kind of back end.
  std::function<Problem(Backend::Kind)> make;
};

/// Says what is wrong, or nothing. Compiled code runs twice, and must give the same bits.
std::string attempt(const Lowering& lowering, const std::string& name, const Problem& problem);

/// Prints one line for each failure, and returns how many there were. The older levels of x86-64
/// and scheduled IR, which are slow, take one case in `sampling`.
int failures_in(const std::vector<Case>& cases, int sampling = 1);

}  // namespace kiln::test
