# What find_package(kiln) reads: the targets kiln::kiln and kiln::program, and kiln_add_bundle.
include("${CMAKE_CURRENT_LIST_DIR}/kilnTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/AddBundle.cmake")
