# What every target of the project shares.
add_library(kiln_base INTERFACE)
target_include_directories(kiln_base INTERFACE
  "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/generated")
# The interpreter is the oracle for rounding, so the host compiler must not contract either.
target_compile_options(kiln_base INTERFACE
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
target_compile_definitions(kiln_base INTERFACE XXH_INLINE_ALL)
target_link_libraries(kiln_base INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

option(KILN_LINK_FMT "Link fmt's library, which compiles faster but is needed at run time" OFF)
target_link_libraries(kiln_base INTERFACE $<IF:$<BOOL:${KILN_LINK_FMT}>,fmt::fmt,fmt::fmt-header-only>)

# Most of a source's compile time goes on fmt and the standard library, which a batch shares.
option(KILN_UNITY "Compile each target's sources as one batch" ON)
set(CMAKE_UNITY_BUILD ${KILN_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# kiln_layer(NAME DEPENDENCY...): a static library of the sources below the calling folder.
function(kiln_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  # The Python extension is a host of the library, with a target of its own.
  list(FILTER sources EXCLUDE REGEX "/python/extension/[^/]*$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC kiln_base ${ARGN})
endfunction()

add_custom_target(kiln_generated)

# kiln_generate(TARGET SCRIPT OUTPUT GLOB...): makes OUTPUT, for TARGET to #include, from the files.
function(kiln_generate target script output)
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS ${ARGN})
  string(MAKE_C_IDENTIFIER "kiln_${output}" step)
  set(output "${PROJECT_BINARY_DIR}/generated/${output}")
  set(script "${PROJECT_SOURCE_DIR}/cmake/${script}.cmake")
  add_custom_command(OUTPUT "${output}" DEPENDS ${inputs} "${script}" VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DINPUTS=${inputs}" "-DOUTPUT=${output}" -P "${script}")
  # As a source of TARGET, it would wait for all the libraries that TARGET links.
  add_custom_target(${step} DEPENDS "${output}")
  add_dependencies(${target} ${step})
  add_dependencies(kiln_generated ${step})
endfunction()
