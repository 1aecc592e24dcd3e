find_package(Catch2 REQUIRED)
include("${Catch2_DIR}/Catch.cmake")

# Each test program links the whole compiler, which takes the default linker seconds.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold KILN_HAS_MOLD)
add_link_options($<$<BOOL:${KILN_HAS_MOLD}>:-fuse-ld=mold>)

add_custom_target(kiln_tests)

add_library(kiln_test_main STATIC support/main.cpp)
target_link_libraries(kiln_test_main PUBLIC kiln_base Catch2::Catch2)
# The exit status of a program whose tests were all skipped, as in Catch2 v3.
set(skip_status 4)
target_compile_definitions(kiln_test_main PRIVATE KILN_SKIP_STATUS=${skip_status})
# It holds Catch2 and nothing of Kiln's.
target_compile_options(kiln_test_main PRIVATE -O0 -fno-sanitize=undefined,float-cast-overflow)

option(KILN_SHORT_TESTS "Have ctest leave out the tests tagged [slow]" OFF)

# kiln_test(NAME DEPENDENCY...): one test program from the *_test.cpp files of the calling folder.
# Each file has a namespace named after it, so that its helpers meet no others in the batch.
# ctest gets an entry for each test case, so that it can share them out and count those skipped.
function(kiln_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE kiln_test_main ${ARGN})
  # Test bodies spend their time in the libraries, and compile several times faster like this.
  target_compile_options(${name} PRIVATE -O0)
  add_dependencies(kiln_tests ${name})
  if(KILN_SHORT_TESTS)
    set(selection TEST_SPEC "~[slow]")
  endif()
  catch_discover_tests(${name} ${selection} TEST_PREFIX "${name}/"
    PROPERTIES SKIP_RETURN_CODE ${skip_status})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder "${suite}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
