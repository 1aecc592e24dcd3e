kiln_test(random_tiles_test kiln_tiles_harness)
target_sources(random_tiles_test PRIVATE accesses.cpp expressions.cpp statements.cpp)
