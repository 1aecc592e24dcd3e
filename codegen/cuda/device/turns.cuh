// The chunks that one block of an `each` takes in turn: `room` elements from `start` on.
struct Span {
  i64 start;
  int room;
};

template <int size>
INLINE Span span_of(i64 number, i64 count) {
  return {number * size, int(minimum<i64>(count - number * size, size))};
}

// As for a block of one chunk, but in 32 bits.
template <int count, int threads, bool must_be_adjacent>
INLINE Lanes lanes_of(const Span& span, int turn, bool is_aligned) {
  const int done = turn * (count * threads);
  const int room = minimum<int>(span.room - done, count * threads);
  const bool is_packed = is_aligned && room == count * threads;
  const bool is_adjacent = is_packed || must_be_adjacent;
  const int offset = is_adjacent ? threadIdx.x * count : threadIdx.x;
  return {span.start + done + offset, is_adjacent ? 1 : threads, room - offset, is_packed};
}

// Asks L2 for these packed lanes of the next chunk, which takes no registers.
template <class T, int count, int threads>
INLINE void prefetch_next(const char* base, const Lanes& lanes) {
  const char* own = base + lanes.first * sizeof(T);
  constexpr int distance = sizeof(T) * count * threads;
  UNROLL for (int byte = 0; byte < sizeof(T) * count; byte += 32) {
    asm volatile("prefetch.global.L2 [%0 + %1];" ::"l"(own + byte), "n"(distance));
  }
}
