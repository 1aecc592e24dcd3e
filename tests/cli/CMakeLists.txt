# The *_test.py files here are pytest's, and run against the program that KILN_BINARY names.

add_test(NAME library_exports COMMAND "${CMAKE_COMMAND}"
  "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:kiln_library>"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/library_exports.cmake")
