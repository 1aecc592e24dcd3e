# The oracles do real arithmetic, so unlike the test bodies they are optimized.
add_library(kiln_tiles_harness STATIC array.cpp attention_calls.cpp attention_oracle.cpp covering.cpp
  harness.cpp scheduled_call.cpp)
target_link_libraries(kiln_tiles_harness PUBLIC kiln_test_backend)
target_compile_options(kiln_tiles_harness PRIVATE -O2 -ftree-vectorize)

kiln_test(tiles_test kiln_tiles_harness kiln_mock_cuda)
