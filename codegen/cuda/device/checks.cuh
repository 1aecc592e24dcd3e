// The device's side of codegen/checks.hpp.
struct Checking {
  u64* verdict;
  u64 ticket;
  u64* failure;
  u64 launch;
};

INLINE bool has_failed(const Checking& checking) {
  return checking.verdict != nullptr && *checking.verdict == checking.ticket;
}

template <class T>
INLINE u64 bits_of(T value) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

// A failure that the host has yet to read is kept, since it came first.
template <class... Values>
INLINE void report_failure(const Checking& checking, u64 check, i64 member, Values... values) {
  if (atomicExch(checking.verdict, checking.ticket) == checking.ticket) return;
  if (atomicCAS(checking.failure, 0, 1) != 0) return;
  volatile u64* words = checking.failure;
  int next = 1;
  words[next++] = checking.launch;
  words[next++] = check;
  words[next++] = member;
  ((words[next++] = bits_of(values)), ...);
  __threadfence_system();
  words[0] = 2;
}
