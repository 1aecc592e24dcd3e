// The elements that one thread of an `each` takes: lane k is element first + k * step.
struct Lanes {
  i64 first;
  int step;
  // How far the count lies past `first`, up to one chunk.
  int room;
  // Whether the lanes are all live, adjacent and aligned, so that one wide access serves them.
  bool is_packed;
};

INLINE i64 element(const Lanes& lanes, int lane) { return lanes.first + lane * lanes.step; }
INLINE bool is_live(const Lanes& lanes, int lane) { return lane * lanes.step < lanes.room; }

// Lanes that cannot be packed lie a block apart, which keeps a warp's accesses together. A
// reduction needs them adjacent whatever that costs.
template <int count, int threads, bool must_be_adjacent>
INLINE Lanes lanes_of(i64 chunk, i64 size, bool is_aligned) {
  const i64 start = chunk * (count * threads);
  const int room = minimum<i64>(size - start, count * threads);
  const bool is_packed = is_aligned && room == count * threads;
  const bool is_adjacent = is_packed || must_be_adjacent;
  const int offset = is_adjacent ? threadIdx.x * count : threadIdx.x;
  return {start + offset, is_adjacent ? 1 : threads, room - offset, is_packed};
}

template <class T, int count>
struct __align__(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Packet {
  typename Stored<T>::type lane[count];
};

template <class T, int count>
INLINE void read_packed(T (&to)[count], const char* base, const Lanes& lanes) {
  const auto packet = *reinterpret_cast<const Packet<T, count>*>(base + lanes.first * sizeof(T));
  UNROLL for (int lane = 0; lane < count; ++lane) to[lane] = packet.lane[lane];
}

template <class T, int count>
INLINE void write_packed(char* base, const Lanes& lanes, const T (&from)[count]) {
  Packet<T, count> packet;
  UNROLL for (int lane = 0; lane < count; ++lane) packet.lane[lane] = from[lane];
  *reinterpret_cast<Packet<T, count>*>(base + lanes.first * sizeof(T)) = packet;
}

// The last member of a list whose first block is not past this one.
INLINE int member_of_block(const u32* first_block, int count) {
  int member = 0;
  _Pragma("unroll 1") while (count > 1) {
    const int half = count / 2;
    if (first_block[member + half] <= blockIdx.x) member += half;
    count -= half;
  }
  return member;
}
