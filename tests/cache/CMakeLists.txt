kiln_test(cache_test kiln_cache)
target_sources(cache_test PRIVATE faults.cpp)

# The linker sends the library's calls through faults.cpp, so the library needs no hooks.
foreach(symbol open fstat pread pwrite fsync close rename unlink mkdir fcntl opendir
               _ZNK4kiln5cache3Key2idB5cxx11Ev)
  target_link_options(cache_test PRIVATE "LINKER:--wrap=${symbol}")
endforeach()
