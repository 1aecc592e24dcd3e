#include "codegen/cpu/llvm.hpp"

#include <fmt/format.h>

#include <utility>

#include "codegen/compiler_log.hpp"
#include "codegen/cpu/link.hpp"
#include "codegen/cpu/llvm_api.hpp"
#include "codegen/cpu/llvm_fatal_error.hpp"
#include "codegen/loader/open_once.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::codegen {
namespace {

constexpr const char* triple = "x86_64-unknown-linux-gnu";

/// The emitter has already chosen vectors and unrolling, so this only tidies up after it.
std::string pipeline(unsigned llvm_major) {
  // From 18 on, a pipeline given as text makes it fatal for one round to leave work undone.
  const std::string_view combine =
      llvm_major >= 18 ? "instcombine<no-verify-fixpoint>" : "instcombine";
  return fmt::format(
      "always-inline,globaldce,function(sroa,early-cse,{},simplifycfg,loop-mssa(licm))", combine);
}

template <typename Object>
std::unique_ptr<Object, void (*)(Object*)> own(Object* object, void (*dispose)(Object*)) {
  return {object, dispose};
}

/// One compile. It shares nothing with another, and its context owns every module that it makes.
class Compilation {
 public:
  Compilation(const LlvmApi& api, const Target& target)
      : api_(api), target_(target), machine_(create_machine()), context_(api.LLVMContextCreate()) {
    // Without a handler, LLVM prints an error and exits.
    api_.LLVMContextSetDiagnosticHandler(context_, record_diagnostic, this);
  }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() {
    if (fatal_errors_.has_thrown()) return;
    api_.LLVMContextDispose(context_);
    api_.LLVMDisposeTargetMachine(machine_);
  }

  LLVMModuleRef parse(std::string_view text) {
    // The parser takes default alignments from the layout, so it has to be in the text. Sharing
    // the first line keeps the line numbers.
    const std::string source = fmt::format(R"(target triple = "{}" target datalayout = "{}" {})",
                                           triple, data_layout(), text);
    LLVMMemoryBufferRef buffer =
        api_.LLVMCreateMemoryBufferWithMemoryRangeCopy(source.data(), source.size(), "kernel.ll");
    const auto owner =
        own(api_.parser_frees_buffer ? nullptr : buffer, api_.LLVMDisposeMemoryBuffer);
    LLVMModuleRef module = nullptr;
    char* message = nullptr;
    check(api_.parse_ir(context_, buffer, &module, &message), message, "parse");
    check(api_.LLVMVerifyModule(module, LLVMReturnStatusAction, &message), message, "verify");
    return module;
  }

  void set_attributes(LLVMModuleRef module) const {
    const std::string width = std::to_string(target_.vector_bits());
    for (LLVMValueRef function = api_.LLVMGetFirstFunction(module); function != nullptr;
         function = api_.LLVMGetNextFunction(function)) {
      if (api_.LLVMIsDeclaration(function) != 0) continue;
      bind_locally(function);
      // Tuning for x86-64-v4 would split 512-bit vectors in two.
      api_.LLVMAddTargetDependentFunctionAttr(function, "prefer-vector-width", width.c_str());
      api_.LLVMAddTargetDependentFunctionAttr(function, "min-legal-vector-width", width.c_str());
      // A frame that holds tiles could step over the stack's guard page.
      api_.LLVMAddTargetDependentFunctionAttr(function, "probe-stack", "inline-asm");
    }
    for (LLVMValueRef global = api_.LLVMGetFirstGlobal(module); global != nullptr;
         global = api_.LLVMGetNextGlobal(global)) {
      bind_locally(global);
    }
  }

  void optimize(LLVMModuleRef module) const {
    const auto options =
        own(api_.LLVMCreatePassBuilderOptions(), api_.LLVMDisposePassBuilderOptions);
    LLVMErrorRef error =
        api_.LLVMRunPasses(module, pipeline(api_.major).c_str(), machine_, options.get());
    if (error == nullptr) return;
    fail("optimize", own(api_.LLVMGetErrorMessage(error), api_.LLVMDisposeErrorMessage).get());
  }

  /// Changes `module`, so that it cannot be emitted again.
  std::string emit(LLVMModuleRef module, LLVMCodeGenFileType type) {
    LLVMMemoryBufferRef buffer = nullptr;
    char* message = nullptr;
    check(api_.LLVMTargetMachineEmitToMemoryBuffer(machine_, module, type, &message, &buffer),
          message, "compile");
    const auto owner = own(buffer, api_.LLVMDisposeMemoryBuffer);
    if (!errors_.empty()) fail("compile", errors_);
    return {api_.LLVMGetBufferStart(buffer), api_.LLVMGetBufferSize(buffer)};
  }

 private:
  [[nodiscard]] LLVMTargetMachineRef create_machine() const {
    LLVMTargetRef x86 = nullptr;
    char* message = nullptr;
    check(api_.LLVMGetTargetFromTriple(triple, &x86, &message), message, "find a target for");
    const std::string cpu = target_.has_amx() ? "x86-64-v4" : target_.name();
    const char* features = target_.has_amx() ? "+amx-tile,+amx-bf16,+avx512bf16" : "";
    return api_.LLVMCreateTargetMachine(x86, triple, cpu.c_str(), features, LLVMCodeGenLevelDefault,
                                        LLVMRelocPIC, LLVMCodeModelSmall);
  }

  [[nodiscard]] std::string data_layout() const {
    const auto layout = own(api_.LLVMCreateTargetDataLayout(machine_), api_.LLVMDisposeTargetData);
    return own(api_.LLVMCopyStringRepOfTargetData(layout.get()), api_.LLVMDisposeMessage).get();
  }

  /// A hidden symbol is addressed relative to the instruction, with no global offset table.
  void bind_locally(LLVMValueRef symbol) const {
    if (api_.LLVMGetLinkage(symbol) != LLVMExternalLinkage) return;
    api_.LLVMSetVisibility(symbol, LLVMHiddenVisibility);
  }

  static void record_diagnostic(LLVMDiagnosticInfoRef diagnostic, void* compilation) {
    auto& self = *static_cast<Compilation*>(compilation);
    const LlvmApi& api = self.api_;
    if (api.LLVMGetDiagInfoSeverity(diagnostic) != LLVMDSError) return;
    self.errors_ += own(api.LLVMGetDiagInfoDescription(diagnostic), api.LLVMDisposeMessage).get();
  }

  /// Takes the message that the failing call has just set.
  void check(LLVMBool failed, char*& message, std::string_view verb) const {
    const auto text = own(std::exchange(message, nullptr), api_.LLVMDisposeMessage);
    if (failed != 0) fail(verb, text ? text.get() : "");
  }

  [[noreturn]] void fail(std::string_view verb, std::string_view log) const {
    throw CompileError(
        fmt::format("LLVM {} cannot {} the generated code{}", api_.version, verb, indented(log)));
  }

  const LlvmApi& api_;
  Target target_;
  FatalErrorScope fatal_errors_;
  LLVMTargetMachineRef machine_;
  LLVMContextRef context_;
  std::string errors_;
};

}  // namespace

const Llvm& Llvm::open(const std::filesystem::path& override_path) {
  return open_once<Llvm>(
      override_path, [&] { return std::unique_ptr<Llvm>(new Llvm(LlvmApi::load(override_path))); });
}

std::string Llvm::version() const { return api_->version; }

const std::filesystem::path& Llvm::path() const { return api_->path; }

Llvm::Output Llvm::compile(std::string_view llvm_ir_text, const Target& target,
                           bool want_assembly) const {
  detail::expect(target.kind == Target::Kind::cpu, "LLVM was given a GPU target");
  Compilation compilation(*api_, target);
  LLVMModuleRef module = compilation.parse(llvm_ir_text);
  compilation.set_attributes(module);
  compilation.optimize(module);

  Output output;
  if (want_assembly) {
    output.assembly = compilation.emit(api_->LLVMCloneModule(module), LLVMAssemblyFile);
  }
  output.image = link(compilation.emit(module, LLVMObjectFile));
  return output;
}

}  // namespace kiln::codegen
