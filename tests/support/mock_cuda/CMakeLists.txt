# Not named libcuda, so that a search in the same process never takes it for the real driver.
add_library(mock_cuda MODULE mock_cuda.cpp)
target_link_libraries(mock_cuda PRIVATE kiln_base)
target_include_directories(mock_cuda SYSTEM PRIVATE ${KILN_CUDA_INCLUDE_DIR})
target_compile_options(mock_cuda PRIVATE -O0)

# A test that includes mock_cuda.hpp links this.
add_library(kiln_mock_cuda INTERFACE)
target_compile_definitions(kiln_mock_cuda INTERFACE "KILN_MOCK_CUDA=\"$<TARGET_FILE:mock_cuda>\"")
target_include_directories(kiln_mock_cuda SYSTEM INTERFACE ${KILN_CUDA_INCLUDE_DIR})
add_dependencies(kiln_mock_cuda mock_cuda)
