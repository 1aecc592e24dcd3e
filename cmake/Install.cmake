# The installed package: libkiln, its headers, the kiln program, and what find_package(kiln) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Hidden visibility alone would still export the standard library's template instances.
set(exports "${CMAKE_CURRENT_LIST_DIR}/exports.map")

add_library(kiln_library SHARED $<TARGET_OBJECTS:kiln_core>)
add_library(kiln::kiln ALIAS kiln_library)
target_link_libraries(kiln_library PRIVATE kiln_core)
target_link_options(kiln_library PRIVATE "LINKER:--version-script=${exports}" "LINKER:--no-undefined")
# The thread pool's workers outlive a dlclose, so their code must too.
target_link_options(kiln_library PRIVATE "LINKER:-z,nodelete")
target_compile_features(kiln_library PUBLIC cxx_std_20)
target_include_directories(kiln_library PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(kiln_library PROPERTIES
  OUTPUT_NAME kiln
  EXPORT_NAME kiln
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINKER_LANGUAGE CXX
  LINK_DEPENDS "${exports}"
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

add_executable(kiln::program ALIAS kiln_program)
set_target_properties(kiln_program PROPERTIES EXPORT_NAME program)
include("${CMAKE_CURRENT_LIST_DIR}/AddBundle.cmake")

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/kiln")
set(version_file "${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake")
# A program written for one release builds with every later one.
write_basic_package_version_file("${version_file}" COMPATIBILITY AnyNewerVersion)

install(TARGETS kiln_library EXPORT kiln)
install(TARGETS kiln_program EXPORT kiln)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/kiln" TYPE INCLUDE PATTERN detail EXCLUDE)
install(FILES "${PROJECT_SOURCE_DIR}/include/kiln/detail/export.hpp"
  DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/kiln/detail")
install(EXPORT kiln NAMESPACE kiln:: FILE kilnTargets.cmake DESTINATION "${package_folder}")
install(FILES "${version_file}" "${CMAKE_CURRENT_LIST_DIR}/kilnConfig.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/AddBundle.cmake" DESTINATION "${package_folder}")
