// A call on copies of its tensors, so that candidates can be checked and timed while the caller's
// are only read.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "kiln/kiln.hpp"
#include "src/runtime/buffer.hpp"
#include "src/signature/call.hpp"

namespace kiln::runtime::tune {

class Rehearsal {
 public:
  /// `call` is what `arguments` were bound to. `judge` compiles the kernels that check results.
  /// The call's `device` must be current.
  Rehearsal(const Kernel& reference, Kernel::Arguments arguments, const signature::Call& call,
            const Runtime& judge, const OpenDevice& device);
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

  [[nodiscard]] Kernel::Arguments arguments() const { return arguments_; }
  /// How its results differ from the reference's by more than rounding, or else nothing.
  [[nodiscard]] std::string fault_of(const Kernel& candidate) const;
  /// For one call, out of several in a row.
  [[nodiscard]] Seconds time(const Kernel& candidate) const;

 private:
  struct Output {
    std::string name;
    bool is_read;
    const Tensor *given, *working, *expected;
  };

  const Tensor& allocate_like(const Tensor& tensor);
  void copy(const Tensor& from, const Tensor& to) const;
  void reset_outputs() const;

  const OpenDevice& device_;
  Kernel distance_, spoil_;
  std::deque<Buffer> buffers_;
  std::deque<Tensor> tensors_;
  std::vector<Argument> arguments_;
  std::vector<Output> outputs_;
  const Tensor* verdict_ = nullptr;
  double tolerance_ = 0;
  int repeats_ = 1;
};

}  // namespace kiln::runtime::tune
