kiln_layer(kiln_codegen kiln_ir)
kiln_generate(kiln_codegen Embed device_headers.inc cuda/device/*.cuh)
target_include_directories(kiln_codegen SYSTEM PRIVATE
  "${KILN_LLVM_INCLUDE_DIR}" ${KILN_CUDA_INCLUDE_DIR})
target_compile_definitions(kiln_codegen PRIVATE "KILN_NVRTC_HINT=\"${KILN_NVRTC_HINT}\"")
