// What CUDA C++ has built in, for g++. It includes no header, so that a kernel compiles quickly.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf

struct Index { unsigned x; };
extern "C" Index threadIdx, blockIdx, blockDim;
extern "C" unsigned long long warp_exchange(unsigned long long given, int apart);
extern "C" void __syncthreads();

inline void __syncwarp() { warp_exchange(0, 0); }

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int apart) {
  if (mask != 0xffffffffu) __builtin_trap();  // only whole warps are emulated
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = warp_exchange(bits, apart);
  memcpy(&value, &bits, sizeof value);
  return value;
}

#define REDUCTION(name, beats) \
  inline unsigned __reduce_##name##_sync(unsigned mask, unsigned own) { \
    for (int apart = 16; apart != 0; apart /= 2) { \
      const unsigned other = __shfl_xor_sync(mask, own, apart); \
      if (other beats own) own = other; \
    } \
    return own; \
  }
REDUCTION(min, <) REDUCTION(max, >)

inline void* __cvta_global_to_generic(unsigned long long address) { return (void*)address; }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline float quick_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }

#define LIBRARY(name) extern "C" double name(double); extern "C" float name##f(float);
LIBRARY(sin) LIBRARY(cos) LIBRARY(tanh) LIBRARY(exp) LIBRARY(expm1) LIBRARY(log) LIBRARY(log1p)
LIBRARY(erfc) LIBRARY(floor) LIBRARY(ceil) LIBRARY(rint)
extern "C" double pow(double, double), fmod(double, double);
extern "C" float powf(float, float), fmodf(float, float);

template <typename... Parameters> void call_kernel(void (*kernel)(Parameters...), void** values) {
  struct InOrder {  // braces, unlike a call, evaluate from left to right
    InOrder(void (*kernel)(Parameters...), Parameters... given) { kernel(given...); }
  };
  InOrder{kernel, *(Parameters*)*values++...};
}
