add_subdirectory(mock_cuda)

add_library(kiln_test_backend STATIC backend.cpp)
target_link_libraries(kiln_test_backend PUBLIC kiln_core PRIVATE kiln_test_main)
