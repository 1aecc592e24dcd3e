# The one program that `tools/test threads` builds with ThreadSanitizer.
kiln_test(threads_test kiln_core kiln_mock_cuda)
