#pragma once

#include <cstdio>

#include "codegen/compiler_log.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen {

/// On some input, such as an operation that the target cannot select, LLVM calls a handler and
/// then ends the process. Within this scope, the handler throws a CompileError instead.
class FatalErrorScope {
 public:
  FatalErrorScope() { current = this; }
  FatalErrorScope(const FatalErrorScope&) = delete;
  FatalErrorScope& operator=(const FatalErrorScope&) = delete;
  ~FatalErrorScope() { current = nullptr; }

  /// LLVM is built without exceptions, so the throw skips its destructors. What it was working on
  /// must then be abandoned, not disposed of.
  [[nodiscard]] bool has_thrown() const { return has_thrown_; }

  static void handle(const char* reason) {
    if (current == nullptr) {
      // Someone else's compile, which ends as it would without Kiln.
      std::fprintf(stderr, "LLVM ERROR: %s\n", reason);
      return;
    }
    current->has_thrown_ = true;
    throw CompileError("LLVM gave up on the generated code" + indented(reason));
  }

 private:
  static inline thread_local FatalErrorScope* current = nullptr;

  bool has_thrown_ = false;
};

}  // namespace kiln::codegen
