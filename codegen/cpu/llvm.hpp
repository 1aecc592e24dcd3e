// LLVM, opened at run time: textual LLVM IR in, the bytes of an Image out.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "codegen/target.hpp"

namespace kiln::codegen {

struct LlvmApi;

class Llvm {
 public:
  struct Output {
    std::string image, assembly;
  };

  /// The library at `override_path`, or when that is empty the newest one found. The result lives
  /// as long as the process. Throws CompileError, listing what was tried.
  static const Llvm& open(const std::filesystem::path& override_path);

  /// Such as "16.0.6".
  [[nodiscard]] std::string version() const;
  [[nodiscard]] const std::filesystem::path& path() const;

  /// The text needs no triple, data layout or CPU attributes. Its functions with external linkage
  /// become the image's entries, and those marked alwaysinline are inlined. It may have constant
  /// globals without pointers, and call only what cpu/imports.cpp lists. Nothing is contracted
  /// or vectorized. Many threads may compile at once. Throws CompileError with LLVM's message.
  [[nodiscard]] Output compile(std::string_view llvm_ir_text, const Target& target,
                               bool want_assembly = false) const;

 private:
  explicit Llvm(std::shared_ptr<const LlvmApi> api) : api_(std::move(api)) {}

  std::shared_ptr<const LlvmApi> api_;
};

}  // namespace kiln::codegen
