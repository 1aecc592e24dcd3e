kiln_test(fuzz_test kiln_cli)
target_sources(fuzz_test PRIVATE targets.cpp)

option(KILN_LIBFUZZER "Build kiln-fuzz, which needs Clang" OFF)
if(KILN_LIBFUZZER)
  # Instrumenting is slow, so it takes the readers alone, and no back end.
  set(readers codegen/target.cpp src/kernels/library.cpp src/runtime/deploy/manifest*.cpp
    src/runtime/deploy/kernel_text.cpp src/runtime/deploy/format_1.cpp src/signature/*.cpp
    src/runtime/tune/winner.cpp tools/cli/file.cpp tools/cli/safetensors.cpp)
  list(TRANSFORM readers PREPEND "${PROJECT_SOURCE_DIR}/")
  file(GLOB readers CONFIGURE_DEPENDS ${readers})
  find_package(nlohmann_json REQUIRED)
  add_executable(kiln-fuzz libfuzzer.cpp targets.cpp ${readers})
  add_dependencies(kiln-fuzz kiln_generated)
  target_link_libraries(kiln-fuzz PRIVATE kiln_ir kiln_cache nlohmann_json::nlohmann_json)
  target_link_options(kiln-fuzz PRIVATE -fsanitize=fuzzer)
endif()
