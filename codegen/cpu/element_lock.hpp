// A locked instruction on an element that straddles two cache lines stalls the whole machine, and
// Linux may answer it with a sleep or a SIGBUS. So additions to a misaligned element take a lock.
#pragma once

namespace kiln::codegen::cpu {

void lock_element(const void* address);
void unlock_element(const void* address);

}  // namespace kiln::codegen::cpu
