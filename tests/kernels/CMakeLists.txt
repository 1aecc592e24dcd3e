kiln_test(kernels_test kiln_test_backend)
set_tests_properties(kernels_test PROPERTIES COST 60)
