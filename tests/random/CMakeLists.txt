kiln_test(random_test kiln_test_backend)
target_sources(random_test PRIVATE
  coverage.cpp expressions.cpp generator.cpp operation_table.cpp parameters.cpp trial.cpp values.cpp)
add_subdirectory(tiled)
