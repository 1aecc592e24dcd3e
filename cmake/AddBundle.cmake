# kiln_add_bundle(TARGET NAME MANIFESTS file... TARGETS target... [EXACT])
#
# Precompiles the manifests when TARGET is built, and links the bundle into it. TARGET can then
# #include "NAME.h", which declares `const unsigned char NAME[]` and `const size_t NAME_size`.
function(kiln_add_bundle target name)
  cmake_parse_arguments(PARSE_ARGV 2 arg EXACT "" "MANIFESTS;TARGETS")
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$" OR NOT arg_MANIFESTS OR NOT arg_TARGETS
     OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: kiln_add_bundle(TARGET NAME MANIFESTS file... TARGETS target... "
                        "[EXACT]), where NAME is a C identifier")
  endif()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/kiln_bundles/${target}")
  set(bundle "${folder}/${name}.kilnbundle")

  set(options "")
  foreach(manifest IN LISTS arg_MANIFESTS)
    get_filename_component(manifest "${manifest}" ABSOLUTE)
    list(APPEND options "--manifest=${manifest}")
  endforeach()
  list(TRANSFORM arg_TARGETS PREPEND --target=)
  if(arg_EXACT)
    list(APPEND options --exact)
  endif()
  add_custom_command(OUTPUT "${bundle}" DEPFILE "${bundle}.d" DEPENDS kiln::program VERBATIM
    COMMAND kiln::program compile ${options} ${arg_TARGETS} -o "${bundle}" --depfile "${bundle}.d")

  file(CONFIGURE OUTPUT "${folder}/${name}.h" @ONLY CONTENT [[
#pragma once
#include <stddef.h>
#ifdef __cplusplus
extern "C" {
#endif
extern const unsigned char @name@[];
extern const size_t @name@_size;
#ifdef __cplusplus
}
#endif
]])

  # The assembler takes megabytes at once, where a compiler would spend minutes on an array.
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  set(source "${folder}/${name}.cpp")
  if("C" IN_LIST languages)
    set(source "${folder}/${name}.c")
  endif()
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
__asm__(".pushsection .rodata\n"
        ".globl @name@, @name@_size\n"
        ".hidden @name@, @name@_size\n"
        "@name@: .incbin \"@bundle@\"\n"
        "1: .balign 8\n"
        "@name@_size: .quad 1b - @name@\n"
        ".popsection\n");
]])
  # Link-time optimization would not see the symbols.
  set_source_files_properties("${source}" TARGET_DIRECTORY ${target} PROPERTIES
    OBJECT_DEPENDS "${bundle}" COMPILE_OPTIONS -fno-lto SKIP_UNITY_BUILD_INCLUSION ON)
  add_custom_target(${target}_${name} DEPENDS "${bundle}")
  add_dependencies(${target} ${target}_${name})
  target_sources(${target} PRIVATE "${source}")
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
