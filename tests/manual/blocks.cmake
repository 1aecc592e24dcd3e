# extract_blocks(FOLDER PAGE...): writes each fenced block that names a language to
# FOLDER/PAGE-N.LANGUAGE.inc, where N counts that page's blocks of that language from 1.
# The examples name a GPU, and are tested on the CPU.
function(extract_blocks folder)
  foreach(path IN LISTS ARGN)
    get_filename_component(page "${path}" NAME_WE)
    file(READ "${path}" rest)
    while(rest MATCHES "\n```([a-z]+)\n(([^`]|`[^`])*)```(.*)")
      set(language "${CMAKE_MATCH_1}")
      set(block "${CMAKE_MATCH_2}")
      set(rest "${CMAKE_MATCH_4}")
      math(EXPR count_${page}_${language} "${count_${page}_${language}} + 1")
      string(REGEX REPLACE "Device::cuda\\(0?\\)" "Device::cpu()" block "${block}")
      string(REPLACE "KILN_CUDA" "KILN_CPU" block "${block}")
      file(CONFIGURE OUTPUT "${folder}/${page}-${count_${page}_${language}}.${language}.inc"
        CONTENT "@block@" @ONLY)
    endwhile()
  endforeach()
endfunction()
