kiln_test(scheduled_test kiln_tiles_harness)
target_sources(scheduled_test PRIVATE calls.cpp)
target_compile_definitions(scheduled_test PRIVATE
  "KILN_BENCH_KERNELS=\"${PROJECT_SOURCE_DIR}/tools/bench/kernels\"")
