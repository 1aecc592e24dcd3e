#pragma once

namespace kiln::runtime::cpu {

/// Starts a detached thread that has a large stack and takes none of the host's signals. False if
/// the system refuses.
bool start_thread(void* (*routine)(void*), void* argument);

}  // namespace kiln::runtime::cpu
