kiln_layer(kiln_cache)
target_include_directories(kiln_cache SYSTEM PRIVATE
  "${KILN_XXHASH_INCLUDE_DIR}" "${KILN_HIREDIS_INCLUDE_DIR}")
target_link_libraries(kiln_cache PRIVATE "${KILN_HIREDIS_LIBRARY}")
# A test replaces the digest at link time, which works only from one object file to another.
set_source_files_properties(key.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
