// The part of LLVM's C API that Kiln uses. But for the parser, it is the same from LLVM 16 on.
#pragma once

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/Error.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <filesystem>
#include <memory>
#include <string>

#define KILN_LLVM_FUNCTIONS(X)                 \
  X(LLVMGetVersion)                            \
  X(LLVMInstallFatalErrorHandler)              \
  X(LLVMInitializeX86TargetInfo)               \
  X(LLVMInitializeX86Target)                   \
  X(LLVMInitializeX86TargetMC)                 \
  X(LLVMInitializeX86AsmPrinter)               \
  X(LLVMDisposeMessage)                        \
  X(LLVMGetErrorMessage)                       \
  X(LLVMDisposeErrorMessage)                   \
  X(LLVMContextCreate)                         \
  X(LLVMContextDispose)                        \
  X(LLVMContextSetDiagnosticHandler)           \
  X(LLVMGetDiagInfoSeverity)                   \
  X(LLVMGetDiagInfoDescription)                \
  X(LLVMCreateMemoryBufferWithMemoryRangeCopy) \
  X(LLVMGetBufferStart)                        \
  X(LLVMGetBufferSize)                         \
  X(LLVMDisposeMemoryBuffer)                   \
  X(LLVMVerifyModule)                          \
  X(LLVMCloneModule)                           \
  X(LLVMGetFirstFunction)                      \
  X(LLVMGetNextFunction)                       \
  X(LLVMGetFirstGlobal)                        \
  X(LLVMGetNextGlobal)                         \
  X(LLVMIsDeclaration)                         \
  X(LLVMGetLinkage)                            \
  X(LLVMSetVisibility)                         \
  X(LLVMAddTargetDependentFunctionAttr)        \
  X(LLVMGetTargetFromTriple)                   \
  X(LLVMCreateTargetMachine)                   \
  X(LLVMDisposeTargetMachine)                  \
  X(LLVMCreateTargetDataLayout)                \
  X(LLVMCopyStringRepOfTargetData)             \
  X(LLVMDisposeTargetData)                     \
  X(LLVMCreatePassBuilderOptions)              \
  X(LLVMDisposePassBuilderOptions)             \
  X(LLVMRunPasses)                             \
  X(LLVMTargetMachineEmitToMemoryBuffer)

namespace kiln::codegen {

class SharedLibrary;

struct LlvmApi {
  /// Finds LLVM and starts its x86 back end. Throws CompileError, listing what was tried.
  static std::shared_ptr<const LlvmApi> load(const std::filesystem::path& override_path);

  /// Throws Unusable.
  explicit LlvmApi(const SharedLibrary& library);

  std::filesystem::path path;
  unsigned major = 0;
  std::string version;

  /// LLVMParseIRInContext2, or else the older LLVMParseIRInContext, which frees the buffer.
  LLVMBool (*parse_ir)(LLVMContextRef, LLVMMemoryBufferRef, LLVMModuleRef*, char**) = nullptr;
  bool parser_frees_buffer = false;

#define KILN_DECLARE(name) decltype(&::name) name = nullptr;
  KILN_LLVM_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
};

}  // namespace kiln::codegen
