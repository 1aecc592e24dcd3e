find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_path(KILN_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
# The archive comes first, so that a machine which runs Kiln needs no hiredis.
find_path(KILN_HIREDIS_INCLUDE_DIR hiredis/hiredis.h REQUIRED)
find_library(KILN_HIREDIS_LIBRARY NAMES libhiredis.a hiredis REQUIRED)

# The driver, NVRTC and LLVM are opened at run time. Only their headers are needed here.

# Debian keeps each LLVM in its own folder, and an older one is often installed too.
file(GLOB llvm_folders /usr/lib/llvm-1[6-9]/include /usr/lib/llvm-[2-9][0-9]/include)
find_path(KILN_LLVM_INCLUDE_DIR llvm-c/Core.h HINTS ${LLVM_ROOT}/include ${llvm_folders})
if(NOT KILN_LLVM_INCLUDE_DIR)
  message(FATAL_ERROR "Cannot find llvm-c/Core.h. Install the headers of LLVM 16 or later "
                      "(tools/demo does), or set LLVM_ROOT.")
endif()

# CUDA comes from a toolkit, or else from NVIDIA's wheels: nvidia/cu13 for CUDA 13, and
# nvidia/cuda_runtime with nvidia/cuda_nvrtc for CUDA 12.
option(KILN_USE_CUDA_TOOLKIT "Prefer an installed CUDA toolkit to NVIDIA's wheels" ON)
set(cuda_roots "")
if(KILN_USE_CUDA_TOOLKIT)
  list(APPEND cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /usr)
endif()
foreach(venv $ENV{KILN_VENV} "${PROJECT_SOURCE_DIR}/.venv" $ENV{VIRTUAL_ENV})
  file(GLOB wheels "${venv}/lib/python3*/site-packages/nvidia/cuda_*")
  file(GLOB newer_wheels "${venv}/lib/python3*/site-packages/nvidia/cu1[3-9]")
  list(APPEND cuda_roots ${wheels} ${newer_wheels})
endforeach()
if(SKBUILD)
  # The build's own site-packages, which pip may have isolated, is among the prefixes.
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    file(GLOB wheels "${prefix}/nvidia/cuda_*")
    list(APPEND cuda_roots ${wheels})
  endforeach()
endif()

function(kiln_require_cuda_12 result folder)
  file(STRINGS "${folder}/cuda.h" line REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${line}")
  if(NOT version GREATER_EQUAL 12000)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(KILN_CUDA_DRIVER_INCLUDE_DIR cuda.h VALIDATOR kiln_require_cuda_12
  HINTS ${cuda_roots} PATH_SUFFIXES include NO_DEFAULT_PATH)
cmake_path(GET KILN_CUDA_DRIVER_INCLUDE_DIR PARENT_PATH cuda_root)
find_path(KILN_NVRTC_INCLUDE_DIR nvrtc.h
  HINTS "${cuda_root}" "${cuda_root}/../cuda_nvrtc" PATH_SUFFIXES include NO_DEFAULT_PATH)
if(NOT KILN_CUDA_DRIVER_INCLUDE_DIR OR NOT KILN_NVRTC_INCLUDE_DIR)
  message(FATAL_ERROR "Cannot find cuda.h and nvrtc.h of CUDA 12 or later in [${cuda_roots}]. Run "
                      "tools/demo, which installs them without a toolkit, or set CUDA_HOME.")
endif()
set(KILN_CUDA_INCLUDE_DIR "${KILN_CUDA_DRIVER_INCLUDE_DIR}" "${KILN_NVRTC_INCLUDE_DIR}")
list(REMOVE_DUPLICATES KILN_CUDA_INCLUDE_DIR)

# One of the places where the built library looks for NVRTC. It may be empty, as it is in a
# wheel, whose build folders are temporary.
cmake_path(GET KILN_NVRTC_INCLUDE_DIR PARENT_PATH nvrtc_root)
find_path(KILN_NVRTC_HINT NAMES libnvrtc.so.13 libnvrtc.so.12 HINTS "${nvrtc_root}"
  PATH_SUFFIXES lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}" lib NO_DEFAULT_PATH)
if(NOT KILN_NVRTC_HINT OR SKBUILD)
  set(KILN_NVRTC_HINT "")
endif()
