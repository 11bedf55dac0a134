// A team of threads works on one line, 8 elements for each thread at a time. A team is a power of
// two within a warp, or else whole warps. WEAVE teams alternate thread by thread.
template <int WEAVE> struct Team {
  int size, member;
  i64 line;

  HELPER explicit Team(int threads) : size(threads) {
    const u32 together = size * WEAVE, bunch = threadIdx.x / together;
    member = (threadIdx.x - bunch * together) / WEAVE;
    line = (i64(blockIdx.x) * (blockDim.x / together) + bunch) * WEAVE + threadIdx.x % WEAVE;
  }

  // Neighbours first, then the warps in order. Every member gets the result.
  template <typename Op, typename T> HELPER T fold(T own) const {
    const int together = size * WEAVE, lane = threadIdx.x % 32;
#pragma unroll
    for (int apart = WEAVE; apart < 32; apart *= 2) {
      if (apart < together) {
        const T other = (T)__shfl_xor_sync(0xffffffffu, own, apart);
        own = (lane & apart) != 0 ? Op::of(other, own) : Op::of(own, other);
      }
    }
    if (together <= 32) return own;
    __shared__ T of_warps[32][WEAVE];
    __syncthreads();  // the last fold has been read
    if (lane < WEAVE) of_warps[threadIdx.x / 32][lane] = own;
    __syncthreads();
    own = of_warps[0][lane % WEAVE];
    for (int warp = 1; warp < together / 32; ++warp) own = Op::of(own, of_warps[warp][lane % WEAVE]);
    return own;
  }
};

// Which of the `count` elements at hand are a thread's: runs of RUN neighbours, or single ones.
template <int RUN> struct Share {
  int first, near, far, count;

  template <int WEAVE> HELPER Share(const Team<WEAVE>& team, i64 left, bool in_runs)
      : first(in_runs ? team.member * RUN : team.member), near(in_runs ? 1 : team.size),
        far(team.size * RUN), count(left < 8 * team.size ? int(left) : 8 * team.size) {}

  HELPER int at(int k) const { return first + k / RUN * far + k % RUN * near; }
  HELPER bool has(int k) const { return at(k) < count; }

  template <typename T> HELPER void load_runs(T (&own)[8], const T* items) const {
#pragma unroll
    for (int k = 0; k < 8; k += RUN) {
      const Run<T, RUN> run = *(const Run<T, RUN>*)(items + at(k));
#pragma unroll
      for (int j = 0; j < RUN; ++j) own[k + j] = run.item[j];
    }
  }

  template <typename T> HELPER void store_runs(const T (&own)[8], T* items) const {
#pragma unroll
    for (int k = 0; k < 8; k += RUN) {
      Run<T, RUN> run;
#pragma unroll
      for (int j = 0; j < RUN; ++j) run.item[j] = own[k + j];
      *(Run<T, RUN>*)(items + at(k)) = run;
    }
  }

  template <typename T> HELPER void load_singly(T (&own)[8], const T* items, i64 step = 1) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) own[k] = has(k) ? items[at(k) * step] : T(0);
  }

  template <typename T> HELPER void store_singly(const T (&own)[8], T* items, i64 step = 1) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      if (has(k)) items[at(k) * step] = own[k];
    }
  }
};

// What it gives for NaN is not used.
HELPER u16 to_bfloat(f32 value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = bits_as<u32>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#ifdef __CUDACC__
HELPER f32 quick_exp2(f32 x) {
  f32 result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HELPER f32 quick_reciprocal(f32 x) {
  f32 result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
#endif
