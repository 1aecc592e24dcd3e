// A program whose `warps` are spread over the `blocks` of a cluster. Needs sm_90.
//
// In a reduction each warp sends its part to every block, where an mbarrier counts the bytes. So a
// block never ends with parts on their way to it. Two inboxes take turns: a warp sends to one again
// only after it has heard from all the warps in the other, and so after all have read this one.
template <int warps, int blocks>
class Cluster {
 public:
  __device__ Cluster() {
    if (threadIdx.x == 0) {
      UNROLL for (int i = 0; i < 2; ++i) asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address_of(&inbox(i).barrier)) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::
                     : "memory");
  }

  __device__ ~Cluster() { await_start(); }

  __device__ void sync() {
    await_start();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  // Joins what the warps hold. All the lanes of each must hold the same.
  template <class T, int count, class Combine>
  __device__ void combine(T (&x)[count], Combine join) {
    UNROLL for (int i = 0; i < count; ++i) {
      using Wide = decltype(+x[i]);
      using Bits = typename Word<sizeof(T) == 8>::type;
      const Bits* parts = exchange(bitcast<Bits>(+x[i]));
      T total[1] = {T(bitcast<Wide>(parts[threadIdx.x % 32 % warps]))};
      UNROLL for (int first = 32; first < warps; first += 32) total[0] =
          join(total[0], T(bitcast<Wide>(parts[first + threadIdx.x % 32])));
      combine_lanes<1, (warps < 32 ? warps : 32)>(total, join);
      x[i] = total[0];
    }
  }

 private:
  struct Inbox {
    u64 barrier, parts[warps];
  };

  INLINE Inbox& inbox(int number) {
    __shared__ Inbox both[2];
    return both[number];
  }
  INLINE u32 address_of(const void* pointer) { return __cvta_generic_to_shared(pointer); }

  // Until all blocks have their mbarriers. Coming so late, it overlaps the program's first loads.
  __device__ void await_start() {
    if (!has_started_) asm volatile("barrier.cluster.wait;" ::: "memory");
    has_started_ = true;
  }

  template <class Bits>
  __device__ const Bits* exchange(Bits part) {
    await_start();
    Inbox& own = inbox(exchanges_ % 2);
    const Bits* parts = reinterpret_cast<const Bits*>(own.parts);
    const u32 barrier = address_of(&own.barrier), lane = threadIdx.x % 32;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "n"(int(warps * sizeof(Bits)))
                   : "memory");
    }
    if (lane < blocks) {
      const u32 warp = blockIdx.x % blocks * (warps / blocks) + threadIdx.x / 32;
      const auto in_block = [&](u32 address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(lane));
        return address;
      };
      const u32 to = in_block(address_of(parts + warp)), counter = in_block(barrier);
      if constexpr (sizeof(Bits) == 8) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                to),
            "l"(part), "r"(counter)
            : "memory");
      } else {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                to),
            "r"(part), "r"(counter)
            : "memory");
      }
    }
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
        "again;}" ::"r"(barrier),
        "r"(exchanges_ / 2 % 2)
        : "memory");
    ++exchanges_;
    return parts;
  }

  u32 exchanges_ = 0;
  bool has_started_ = false;
};
