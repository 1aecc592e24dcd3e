kiln_test(sparse_test kiln_core)
