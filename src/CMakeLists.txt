kiln_layer(kiln_core kiln_codegen kiln_cache)
target_include_directories(kiln_core SYSTEM PUBLIC ${KILN_CUDA_INCLUDE_DIR})
target_compile_definitions(kiln_core PRIVATE KILN_VERSION="${PROJECT_VERSION}")
kiln_generate(kiln_core Embed library_files.inc kernels/*.kiln)
kiln_generate(kiln_core Embed format_1_files.inc runtime/deploy/format_1/*.kiln)

# Part of every key, so that no change to how a binary is made or launched can meet a stale entry.
kiln_generate(kiln_core Digest compiler_digest.inc
  ../ir/*.?pp ../codegen/*.?pp ../codegen/*.cuh signature/*.?pp runtime/job.?pp runtime/launch.?pp)

# These change with every edit of a kernel or of the compiler, and should not take the batch along.
set_source_files_properties(kernels/library.cpp signature/compiler_digest.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
