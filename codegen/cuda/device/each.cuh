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

// Lanes of 8 or 16 bits, as memory holds them. They are in these words wherever the paths of packed
// and other lanes part or meet, since each costs an instruction to put in or take out.
template <class T, int count>
using Words = Packet<u32, sizeof(T) * count / 4>;

template <class T, int count>
INLINE Words<T, count> pack(const T (&x)[count]) {
  Words<T, count> words;
  UNROLL for (int k = 0; k < sizeof(T) * count / 4; ++k) {
    const T* own = x + k * (4 / sizeof(T));
    const u16 low = sizeof(T) == 2 ? own[0] : u8(own[0]) | u8(own[1]) << 8;
    const u16 high = sizeof(T) == 2 ? own[1] : u8(own[2]) | u8(own[3]) << 8;
    asm("mov.b32 %0, {%1, %2};" : "=r"(words.lane[k]) : "h"(low), "h"(high));
  }
  return words;
}

template <class T, int count>
INLINE void unpack(T (&x)[count], const Words<T, count>& words) {
  UNROLL for (int lane = 0; lane < count; ++lane) {
    const int byte = lane * sizeof(T);
    x[lane] = typename Stored<T>::type(words.lane[byte / 4] >> byte % 4 * 8);
  }
}

template <class T, int count>
INLINE void read_packed(T (&to)[count], const char* base, const Lanes& lanes) {
  const auto packet = *reinterpret_cast<const Packet<T, count>*>(base + lanes.first * sizeof(T));
  UNROLL for (int lane = 0; lane < count; ++lane) to[lane] = packet.lane[lane];
}

template <class T, int count>
INLINE Words<T, count> read_words(const char* base, const Lanes& lanes) {
  return *reinterpret_cast<const Words<T, count>*>(base + lanes.first * sizeof(T));
}

template <class T, int count>
INLINE void write_packed(char* base, const Lanes& lanes, const T (&from)[count]) {
  Packet<T, count> packet;
  UNROLL for (int lane = 0; lane < count; ++lane) packet.lane[lane] = from[lane];
  *reinterpret_cast<Packet<T, count>*>(base + lanes.first * sizeof(T)) = packet;
}

template <class T, int count>
INLINE void write_words(char* base, const Lanes& lanes, const Words<T, count>& words) {
  *reinterpret_cast<Words<T, count>*>(base + lanes.first * sizeof(T)) = words;
}

// sqrtf and / branch around rare operands, so that one lane's work cannot overlap the next one's.
// These two branch once. Where nothing can overflow or underflow, correcting the hardware's
// estimate by its exact residual rounds as IEEE 754 asks.
template <int count>
INLINE void square_roots(f32 (&root)[count], const f32 (&x)[count]) {
  u32 furthest = 0;
  UNROLL for (int lane = 0; lane < count; ++lane) {
    furthest = maximum(furthest, bitcast<u32>(x[lane]) - bitcast<u32>(0x1p-100f));
  }
  if (furthest >= 0x7f800000 - bitcast<u32>(0x1p-100f)) {
    UNROLL for (int lane = 0; lane < count; ++lane) root[lane] = sqrtf(x[lane]);
    return;
  }
  UNROLL for (int lane = 0; lane < count; ++lane) {
    f32 inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x[lane]));
    const f32 guess = x[lane] * inverse;
    root[lane] = fmaf(fmaf(-guess, guess, x[lane]), inverse * 0.5f, guess);
  }
}

template <int count>
INLINE void quotients(f32 (&quotient)[count], const f32 (&a)[count], const f32 (&b)[count]) {
  // An overflow on the way leaves NaN. An underflow needs a tiny dividend, or leaves a tiny
  // quotient.
  bool is_ordinary = true;
  UNROLL for (int lane = 0; lane < count; ++lane) {
    f32 inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b[lane]));
    inverse = fmaf(inverse, fmaf(-b[lane], inverse, 1), inverse);
    const f32 guess = a[lane] * inverse;
    quotient[lane] = fmaf(inverse, fmaf(-b[lane], guess, a[lane]), guess);
    is_ordinary &= (fabsf(a[lane]) > 0x1p-100f) & (fabsf(quotient[lane]) > 0x1p-100f);
  }
  if (is_ordinary) return;
  UNROLL for (int lane = 0; lane < count; ++lane) quotient[lane] = a[lane] / b[lane];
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
