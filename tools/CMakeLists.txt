find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Calls, files and timing, which the program and the benchmarks share.
file(GLOB shared_sources CONFIGURE_DEPENDS cli/*.cpp)
list(FILTER shared_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(kiln_cli STATIC ${shared_sources})
target_link_libraries(kiln_cli PUBLIC kiln_core PRIVATE nlohmann_json::nlohmann_json)
# The tools spend their time in the library, and compile several times faster like this. The
# exceptions loop over a file's or a tensor's bytes, or lie inside a timing.
target_compile_options(kiln_cli PRIVATE -O0)
set_source_files_properties(cli/fill.cpp cli/safetensors.cpp bench/warm_call.cpp PROPERTIES
  COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O2>)

file(GLOB commands CONFIGURE_DEPENDS cli/commands/*.cpp)
add_executable(kiln_program cli/main.cpp ${commands})
set_target_properties(kiln_program PROPERTIES OUTPUT_NAME kiln)
target_link_libraries(kiln_program PRIVATE kiln_cli CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_options(kiln_program PRIVATE -O0)

file(GLOB benchmarks CONFIGURE_DEPENDS bench/*.cpp)
add_executable(kiln-bench ${benchmarks})
target_link_libraries(kiln-bench PRIVATE kiln_cli)
target_compile_options(kiln-bench PRIVATE -O0)

# Of a template's copies the linker keeps the first, which must be the library's optimized one.
foreach(program IN ITEMS kiln_program kiln-bench)
  target_link_options(${program} PRIVATE
    "LINKER:--whole-archive,$<TARGET_FILE:kiln_ir>,$<TARGET_FILE:kiln_core>,--no-whole-archive")
endforeach()

kiln_generate(kiln-bench Embed bench_sources.inc bench/*.cu)

include("${PROJECT_SOURCE_DIR}/cmake/Install.cmake")
