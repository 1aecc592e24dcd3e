// Another LLVM, with unversioned symbols. An LLVM that binds to any of them crashes.
#include <cstdlib>

#pragma GCC visibility push(default)
extern "C" {
void LLVMContextCreate() { std::abort(); }
void* string_stream_vtable[32] asm("_ZTVN4llvm18raw_string_ostreamE");
void* vector_stream_vtable[32] asm("_ZTVN4llvm19raw_svector_ostreamE");
}
#pragma GCC visibility pop
