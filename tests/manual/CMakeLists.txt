# The manual's C and C++ examples. tests/python/manual_test.py runs the others.
include(blocks.cmake)

file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
extract_blocks("${PROJECT_BINARY_DIR}/generated/manual" ${pages})

kiln_test(manual_test kiln::kiln)
target_compile_definitions(manual_test PRIVATE "KILN_BLOCKS=\"${PROJECT_BINARY_DIR}/generated/manual\"")

add_test(NAME installed_package COMMAND "${CMAKE_COMMAND}"
  "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}"
  "-DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/package" "-DGENERATOR=${CMAKE_GENERATOR}"
  "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DFLAGS=${CMAKE_CXX_FLAGS}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake")
