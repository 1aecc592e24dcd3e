# A project of its own, which finds an installed Kiln:
#
#   cmake --install build/release --prefix ~/.local
#   cmake -S docs/examples -B build/examples -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH=~/.local
#   cmake --build build/examples
#   build/examples/language_model README.md
#   build/examples/embedded
cmake_minimum_required(VERSION 3.25)
project(kiln_examples LANGUAGES C CXX)

find_package(kiln 0.1 REQUIRED)

add_executable(language_model language_model.cpp)
target_link_libraries(language_model PRIVATE kiln::kiln)

add_executable(embedded embedded.c)
target_link_libraries(embedded PRIVATE kiln::kiln)
kiln_add_bundle(embedded kernels MANIFESTS embedded.manifest TARGETS x86-64-v3)
