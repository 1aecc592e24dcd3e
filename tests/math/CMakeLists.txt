kiln_test(math_test kiln_test_backend)
set_tests_properties(math_test PROPERTIES COST 30)
