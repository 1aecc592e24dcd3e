# The Python package, which is importable from <build>/python and installs as a wheel's contents.
if(DEFINED ENV{KILN_VENV} AND NOT Python_EXECUTABLE)
  set(Python_EXECUTABLE "$ENV{KILN_VENV}/bin/python" CACHE FILEPATH "The Python to build for")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# python_package_folder(RESULT NAME): where a package lies. It is not imported.
function(python_package_folder result name)
  execute_process(OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])")
  if(NOT folder)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package '${name}'. Install "
                        "tools/requirements/extension.txt, or set Python_EXECUTABLE.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

python_package_folder(nanobind_folder nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
# Debian's dlpack.h is older than the C exchange API.
python_package_folder(tvm_ffi_folder tvm_ffi)
# Only for XLA's c_api.h. The package runs without JAX.
python_package_folder(jaxlib_folder jaxlib)

set(package "${PROJECT_BINARY_DIR}/python/kiln")
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map")

file(GLOB sources CONFIGURE_DEPENDS extension/*.cpp)
nanobind_add_module(kiln_extension NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kiln ${sources})
target_include_directories(kiln_extension SYSTEM PRIVATE
  "${tvm_ffi_folder}/include" "${jaxlib_folder}/include")
target_link_libraries(kiln_extension PRIVATE kiln_core)
# The thread pool's workers outlive a dlclose, so their code must too.
target_link_options(kiln_extension PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
set_target_properties(kiln_extension PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}" LINK_DEPENDS "${exports}")

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/kiln"
  kiln/*.py kiln/*.pyi kiln/py.typed)
foreach(module IN LISTS modules)
  add_custom_command(OUTPUT "${package}/${module}" DEPENDS "kiln/${module}" VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E copy "${CMAKE_CURRENT_SOURCE_DIR}/kiln/${module}"
      "${package}/${module}")
endforeach()
list(TRANSFORM modules PREPEND "${package}/")
add_custom_target(kiln_python ALL DEPENDS kiln_extension ${modules})

install(TARGETS kiln_extension LIBRARY DESTINATION kiln COMPONENT python EXCLUDE_FROM_ALL)
# Inside site-packages, the program finds the NVRTC that an extra has installed there.
install(PROGRAMS "$<TARGET_FILE:kiln_program>" DESTINATION kiln/_bin COMPONENT python EXCLUDE_FROM_ALL)
