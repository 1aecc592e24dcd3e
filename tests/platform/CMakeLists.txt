# Lays out mocks/nvrtc-VERSION/ as NVIDIA does: the library, and its builtins beside it.
function(mock_nvrtc major minor)
  set(name mock_nvrtc_${major}_${minor})
  add_library(${name} MODULE mocks/nvrtc.cpp)
  add_library(${name}_builtins SHARED mocks/nvrtc_builtins.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${KILN_CUDA_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE MOCK_MAJOR=${major} MOCK_MINOR=${minor})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME nvrtc SUFFIX .so.${major})
  set_target_properties(${name}_builtins PROPERTIES
    OUTPUT_NAME nvrtc-builtins SUFFIX .so.${major}.${minor})
  set_target_properties(${name} ${name}_builtins PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/mocks/nvrtc-${major}.${minor}")
  add_dependencies(platform_test ${name} ${name}_builtins)
endfunction()

kiln_test(platform_test kiln_core kiln_mock_cuda)

mock_nvrtc(12 8)
mock_nvrtc(12 9)
mock_nvrtc(13 9)
add_library(mock_llvm MODULE mocks/llvm.cpp)
add_executable(platform_probe probe.cpp)
target_link_libraries(platform_probe PRIVATE kiln_core)
target_compile_options(platform_probe PRIVATE -O0)

add_dependencies(platform_test mock_llvm platform_probe)
target_compile_definitions(platform_test PRIVATE
  "KILN_MOCKS=\"${CMAKE_CURRENT_BINARY_DIR}/mocks\""
  "KILN_MOCK_LLVM=\"$<TARGET_FILE:mock_llvm>\""
  "KILN_PROBE=\"$<TARGET_FILE:platform_probe>\"")
