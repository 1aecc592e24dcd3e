# Run with -P. Installs Kiln, moves the installation, builds the examples against it, and trains.
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE result)
  if(NOT result EQUAL 0)
    message(FATAL_ERROR "${ARGN} gave ${result}:\n${output}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect_output pattern)
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "expected '${pattern}' in:\n${output}")
  endif()
endfunction()

function(build_project source build)
  run("${CMAKE_COMMAND}" -S "${source}" -B "${build}" -G "${GENERATOR}"
    "-DCMAKE_PREFIX_PATH=${SCRATCH}/prefix" "-DCMAKE_CXX_COMPILER=${COMPILER}"
    "-DCMAKE_CXX_FLAGS=${FLAGS}" "-DCMAKE_C_FLAGS=${FLAGS} -std=c99 -Wall -Wextra -Wpedantic"
    -DCMAKE_BUILD_TYPE=Release)
  run("${CMAKE_COMMAND}" --build "${build}")
endfunction()

file(REMOVE_RECURSE "${SCRATCH}")
set(ENV{KILN_CACHE_DIR} "${SCRATCH}/cache")

run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${SCRATCH}/staged")
file(RENAME "${SCRATCH}/staged" "${SCRATCH}/prefix")
run("${SCRATCH}/prefix/bin/kiln" kernels)
expect_output("adamw<")

build_project("${SOURCE}/docs/examples" "${SCRATCH}/build")
run("${SCRATCH}/build/language_model" "${SOURCE}/docs/command-line.md")
message(STATUS "${output}")
expect_output("compiles 1, disk hits 0")

# A blind guess among 256 bytes loses 5.55, and knowing only how common each is about 3.2.
string(REGEX MATCHALL "[0-9]+\\.[0-9]+" losses "${output}")
list(GET losses 0 first)
list(GET losses 1 early)
list(GET losses -1 last)
if(NOT (first GREATER 5 AND early LESS first AND last LESS early AND last LESS 2.5))
  message(FATAL_ERROR "the loss did not fall: ${losses}")
endif()

# Without the bundle's file, a program on the path, or a cache.
file(REMOVE_RECURSE "${SCRATCH}/build/kiln_bundles")
run("${CMAKE_COMMAND}" -E env PATH= "${SCRATCH}/build/embedded")
expect_output("y = 3.00 x -1.00, with 0 compiles")

# The blocks of deployment.md, as a program that may not compile.
file(READ "${BUILD}/generated/manual/deployment-1.cmake.inc" linking)
file(READ "${BUILD}/generated/manual/deployment-1.cpp.inc" opening)
file(WRITE "${SCRATCH}/app/app.manifest" "sgd p=f32 g=f32\n")
file(WRITE "${SCRATCH}/app/CMakeLists.txt" "cmake_minimum_required(VERSION 3.25)
project(app CXX)
add_executable(app app.cpp)
${linking}")
file(WRITE "${SCRATCH}/app/app.cpp" "#include <kiln/kiln.hpp>
${opening}
int main() {
  float p = 1, g = 2;
  const auto view = [](float* data) { return kiln::Tensor(data, kiln::DType::f32, {1}); };
  runtime.kernel(\"sgd\")({view(&p), view(&g), 0.25});
  return p == 0.5F ? 0 : 1;
}")
build_project("${SCRATCH}/app" "${SCRATCH}/app/build")
run("${SCRATCH}/app/build/app")
