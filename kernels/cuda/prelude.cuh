// A warp works on one block of 256 elements, and each of its lanes holds 8 of them, in runs of RUN
// neighbours. This text needs no header, and defines no standard name.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

#define HELPER __device__ __forceinline__

template <typename To, typename From> HELPER To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <typename T> HELPER T* array_at(i64 address, i64 offset) {
  return (T*)__cvta_global_to_generic(address + offset * (i64)sizeof(T));
}

#ifdef __CUDACC__
HELPER f32 from_half(u16 bits) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HELPER u16 to_half(f32 value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Keeps the compiler from taking a block's sum apart, to add its terms to each element.
HELPER u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

HELPER f64 square_and_multiply(f64 base, i64 count) {
  f64 result = 1.0;
  for (u64 bits = count; bits != 0; bits >>= 1) {
    if (bits & 1) result = result * base;
    base = base * base;
  }
  return result;
}

template <typename T> HELPER T serial_sum(const T* terms, i64 count) {
  T total = 0;
  for (i64 at = 0; at < count; ++at) total = total + terms[at];
  return total;
}

// How far a lane's element k lies behind its first. As a constant, it costs no instruction.
template <int RUN> HELPER int offset(int k) { return k / RUN * 32 * RUN + k % RUN; }

template <typename T, int RUN> struct alignas(sizeof(T) * RUN < 16 ? sizeof(T) * RUN : 16) Run {
  T item[RUN];
};

template <int RUN, typename T> HELPER bool is_aligned(const T* items) {
  return (u64)items % alignof(Run<T, RUN>) == 0;
}

// In all transfers, `items` is the lane's first, and the block has `rest` elements from there on.
template <int RUN, typename T> HELPER void load_runs(T (&own)[8], const T* items) {
#pragma unroll
  for (int k = 0; k < 8; k += RUN) {
    const Run<T, RUN> run = *(const Run<T, RUN>*)(items + offset<RUN>(k));
#pragma unroll
    for (int j = 0; j < RUN; ++j) own[k + j] = run.item[j];
  }
}

template <int RUN, typename T> HELPER void store_runs(const T (&own)[8], T* items) {
#pragma unroll
  for (int k = 0; k < 8; k += RUN) {
    Run<T, RUN> run;
#pragma unroll
    for (int j = 0; j < RUN; ++j) run.item[j] = own[k + j];
    *(Run<T, RUN>*)(items + offset<RUN>(k)) = run;
  }
}

// For a tensor's short last block, and for arrays that are not aligned.
template <int RUN, typename T> HELPER void load_singly(T (&own)[8], const T* items, int rest) {
#pragma unroll
  for (int k = 0; k < 8; ++k) own[k] = offset<RUN>(k) < rest ? items[offset<RUN>(k)] : T(0);
}

template <int RUN, typename T> HELPER void store_singly(const T (&own)[8], T* items, int rest) {
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    if (offset<RUN>(k) < rest) items[offset<RUN>(k)] = own[k];
  }
}

// Two elements of 4 bits, the first in the low half. Both belong to one lane.
struct Nibbles { u8 bits; };

template <int RUN> HELPER void load_runs(u8 (&own)[8], const Nibbles* items) {
#pragma unroll
  for (int k = 0; k < 8; k += RUN) {
    const Run<u8, RUN / 2> run = *(const Run<u8, RUN / 2>*)(items + offset<RUN>(k) / 2);
#pragma unroll
    for (int j = 0; j < RUN; ++j) own[k + j] = run.item[j / 2] >> j % 2 * 4 & 15;
  }
}

template <int RUN> HELPER void store_runs(const u8 (&own)[8], Nibbles* items) {
#pragma unroll
  for (int k = 0; k < 8; k += RUN) {
    Run<u8, RUN / 2> run;
#pragma unroll
    for (int j = 0; j < RUN; j += 2) run.item[j / 2] = own[k + j] | own[k + j + 1] << 4;
    *(Run<u8, RUN / 2>*)(items + offset<RUN>(k) / 2) = run;
  }
}

template <int RUN> HELPER void load_singly(u8 (&own)[8], const Nibbles* items, int rest) {
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const int at = offset<RUN>(k);
    own[k] = at < rest ? items[at / 2].bits >> k % 2 * 4 & 15 : 0;
  }
}

template <int RUN> HELPER void store_singly(const u8 (&own)[8], Nibbles* items, int rest) {
#pragma unroll
  for (int k = 0; k < 8; k += 2) {
    const int at = offset<RUN>(k);
    if (at < rest) items[at / 2].bits = own[k] | (at + 1 < rest ? own[k + 1] << 4 : 0);
  }
}

struct block_sum { template <typename T> static HELPER T of(T a, T b) { return a + b; } };
struct block_min { template <typename T> static HELPER T of(T a, T b) { return a < b ? a : b; } };
struct block_max { template <typename T> static HELPER T of(T a, T b) { return a < b ? b : a; } };

// Fold a block in halves, x[i] with x[i + 128], then with x[i + 64], and so on, as the CPU does.
// Every lane gets the result.
template <int RUN, typename Op, typename T> HELPER T fold(T (&x)[8], int lane) {
#pragma unroll
  for (int k = 0; k < 8 - RUN; ++k) x[k] = Op::of(x[k], x[k + RUN]);
  // Across lanes. Two partners would compute the same values, so each takes half of them.
#pragma unroll
  for (int apart = 16, half = RUN / 2; apart != 0; apart /= 2, half /= 2) {
    const bool upper = (lane & apart) != 0;
#pragma unroll
    for (int k = 0; k < (half ? half : 1); ++k) {
      const T kept = upper ? x[k + half] : x[k], given = upper ? x[k] : x[k + half];
      x[k] = Op::of(kept, (T)__shfl_xor_sync(0xffffffffu, given, apart));
    }
  }
  // Within a run, whose values that sharing has spread over the lanes.
#pragma unroll
  for (int apart = 16; apart >= 32 / RUN; apart /= 2) {
    x[0] = Op::of(x[0], (T)__shfl_xor_sync(0xffffffffu, x[0], apart));
  }
  return x[0];
}

// The smallest or largest of a block's integers, for which order does not matter.
template <typename Op, typename T> HELPER T across_warp(Op, T own) {
#pragma unroll
  for (int apart = 16; apart != 0; apart /= 2) {
    own = Op::of(own, (T)__shfl_xor_sync(0xffffffffu, own, apart));
  }
  return own;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
HELPER u32 across_warp(block_min, u32 own) { return __reduce_min_sync(0xffffffffu, own); }
HELPER u32 across_warp(block_max, u32 own) { return __reduce_max_sync(0xffffffffu, own); }
#endif

template <typename Op, typename T> HELPER T extreme(const T (&x)[8]) {
  T own = x[0];
#pragma unroll
  for (int k = 1; k < 8; ++k) own = Op::of(own, x[k]);
  return across_warp(Op(), own);
}
