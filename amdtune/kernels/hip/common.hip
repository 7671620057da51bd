// The start of every program. It has no headers: users have hipRTC, but often no toolchain. The builder defines
//   T, W      the types of the data and of the parameters: float, half_t or bfloat_t
//   VECTOR    the elements that a thread moves at once, which divides every width and pitch of a row
//   THREADS   the size of a block, a multiple of 64

typedef long long index_t;
struct half_t { unsigned short bits; };
struct bfloat_t { unsigned short bits; };

#ifdef __CUDACC_RTC__
__device__ inline float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(0xffffffffu, value, lanes); }
__device__ inline float widen(half_t x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ inline void narrow(float x, half_t& y) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
#define NOT_WIDENED
#else
__device__ inline float shuffle_xor(float value, int lanes) { return __shfl_xor(value, lanes); }
__device__ inline float widen(half_t x) { return __builtin_bit_cast(_Float16, x.bits); }
__device__ inline void narrow(float x, half_t& y) { y.bits = __builtin_bit_cast(unsigned short, (_Float16)x); }
#define NOT_WIDENED _Pragma("clang loop vectorize(disable) interleave(disable)")  // a loop, which would spill
#endif

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(bfloat_t x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline void narrow(float x, float& y) { y = x; }
__device__ inline void narrow(float x, bfloat_t& y) {  // to the nearest, ties to even
  unsigned bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class E, int N = VECTOR>
struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vector { E at[N]; };

template <int N = VECTOR, class E>
__device__ inline Vector<E, N> load(const E* from) { return *reinterpret_cast<const Vector<E, N>*>(from); }
template <int N, class E>
__device__ inline void store(E* to, Vector<E, N> values) { *reinterpret_cast<Vector<E, N>*>(to) = values; }

// All the block's values joined, in every thread. A wave has 64 lanes on CDNA, and 32 on RDNA and NVIDIA.
template <class Join>
__device__ inline float block_fold(float value, Join join) {
  __shared__ float of_wave[THREADS / 32];
  for (int lanes = warpSize / 2; lanes; lanes /= 2) value = join(value, shuffle_xor(value, lanes));
  __syncthreads();  // the previous values have been read
  if (threadIdx.x % warpSize == 0) of_wave[threadIdx.x / warpSize] = value;
  __syncthreads();
  value = of_wave[0];
  for (int wave = 1; wave < THREADS / warpSize; wave++) value = join(value, of_wave[wave]);
  return value;
}
__device__ inline float block_sum(float value) { return block_fold(value, [](float a, float b) { return a + b; }); }

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define EACH_RUN(N, i, first, end) for (index_t i = (first) + threadIdx.x * N; i < (end); i += THREADS * N)
#define EACH_VECTOR(i, first, end) EACH_RUN(VECTOR, i, first, end)
#define ROLLED _Pragma("unroll 1")
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define EACH_LANE(j) for (int j = 0; j < VECTOR; j++)

__device__ inline index_t smaller(index_t a, index_t b) { return a < b ? a : b; }
