# Lies beside the kiln program, where the Python tests look for it.
add_library(kiln_test_host MODULE host.cpp)
target_link_libraries(kiln_test_host PRIVATE kiln_core)
target_compile_options(kiln_test_host PRIVATE -O0)
set_target_properties(kiln_test_host PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
