// All that depends on the chip in a product of matrices. The builder defines UNIT as one of the names below,
// and BFLOAT as whether T is bfloat_t.
//
// Both operands lie in shared memory as lines of four runs of 16 bytes, and the sum goes along the lines. A wave
// multiplies 16 lines of the left operand by 16 of the right, a slice at a time. Each unit has
//   WAVE, SLICES        the lanes of a wave, and the slices of a line
//   read<SIDE>          a lane's Fragment of one slice of 16 lines
//   multiply            adds the product of two fragments to the Sums, of which each lane holds some
//   row_of, column_of   the left and the right line of a lane's sum
// The order within a slice is free, as long as both operands have the same.

#define WMMA_RDNA3 1
#define WMMA_RDNA4 2
#define MFMA 3
#define MMA 4  // NVIDIA
#define DOT2 5  // packed dot products of fp16, as on RDNA2
#define FMA 6  // fp32, on any chip
#define WIDENING_FMA 7  // fp16 and bf16, on any chip

#ifdef __CUDACC_RTC__
struct alignas(16) Run {
  unsigned words[4];
  __device__ unsigned& operator[](int i) { return words[i]; }
};
__device__ inline void keep_order() {}
#else
#define NATIVE(E, n) E __attribute__((vector_size(n * sizeof(E))))
typedef NATIVE(unsigned, 4) Run;  // a struct on its way from global to shared memory would not stay in registers
// Or the compiler would put a load off until its value is needed, to save registers.
__device__ inline void keep_order() { __builtin_amdgcn_sched_barrier(0); }
#endif
constexpr int RUN = sizeof(Run) / sizeof(T), RUNS = 4, LEFT = 0, RIGHT = 1;

// The same run of any eight lines in a row lies in eight different sets of banks.
__device__ inline int place(int line, int run) { return line * RUNS + (run ^ (line >> 1 & 3)); }

template <class To, class From>
__device__ inline To bit_cast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

#if BFLOAT
#define BY_TYPE(half, bfloat) bfloat
#else
#define BY_TYPE(half, bfloat) half
#endif

#if UNIT == WMMA_RDNA3  // both halves of the wave hold the whole slice

constexpr int WAVE = 32, SLICES = 2;
typedef NATIVE(float, 8) Sums;
template <int SIDE> using Fragment = Vector<Run, 2>;

template <int SIDE>
__device__ inline Fragment<SIDE> read(const Run* lines, int slice, int lane) {
  return {{lines[place(lane % 16, 2 * slice)], lines[place(lane % 16, 2 * slice + 1)]}};
}
__device__ inline void multiply(Fragment<LEFT> a, Fragment<RIGHT> b, Sums& sums) {
  typedef NATIVE(BY_TYPE(_Float16, short), 16) Operand;
  sums = BY_TYPE(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32)(
      bit_cast<Operand>(a), bit_cast<Operand>(b), sums);
}
__device__ inline int row_of(int lane, int sum) { return 2 * sum + lane / 16; }
__device__ inline int column_of(int lane, int) { return lane % 16; }

#elif UNIT == WMMA_RDNA4

constexpr int WAVE = 32, SLICES = 2;
typedef NATIVE(float, 8) Sums;
template <int SIDE> using Fragment = Run;

template <int SIDE>
__device__ inline Run read(const Run* lines, int slice, int lane) {
  return lines[place(lane % 16, 2 * slice + lane / 16)];
}
__device__ inline void multiply(Run a, Run b, Sums& sums) {
  typedef NATIVE(BY_TYPE(_Float16, short), 8) Operand;
  sums = BY_TYPE(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12)(
      bit_cast<Operand>(a), bit_cast<Operand>(b), sums);
}
__device__ inline int row_of(int lane, int sum) { return lane / 16 * 8 + sum; }
__device__ inline int column_of(int lane, int) { return lane % 16; }

#elif UNIT == MFMA  // a run feeds two instructions

constexpr int WAVE = 64, SLICES = 1;
typedef NATIVE(float, 4) Sums;
template <int SIDE> using Fragment = Run;

template <int SIDE>
__device__ inline Run read(const Run* lines, int, int lane) { return lines[place(lane % 16, lane / 16)]; }
__device__ inline void multiply(Run a, Run b, Sums& sums) {
  struct Halves { NATIVE(BY_TYPE(_Float16, short), 4) at[2]; };
  Halves left = bit_cast<Halves>(a), right = bit_cast<Halves>(b);
  UNROLLED(i, 2)
    sums = BY_TYPE(__builtin_amdgcn_mfma_f32_16x16x16f16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)(
        left.at[i], right.at[i], sums, 0, 0, 0);
}
__device__ inline int row_of(int lane, int sum) { return lane / 16 * 4 + sum; }
__device__ inline int column_of(int lane, int) { return lane % 16; }

#elif UNIT == MMA  // two instructions, with eight columns each

constexpr int WAVE = 32, SLICES = 2;
typedef float Sums[8];
template <int SIDE> using Fragment = Run;

template <int SIDE>
__device__ inline Run read(const Run* lines, int slice, int lane) {
  lines += SIDE == LEFT ? place(lane % 16, 2 * slice + lane / 16)
                        : place(lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
  Run run;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(run[0]), "=r"(run[1]), "=r"(run[2]), "=r"(run[3])
               : "r"((unsigned)__cvta_generic_to_shared(lines)) : "memory");
  return run;
}
__device__ inline void multiply(Run a, Run b, Sums& sums) {
  UNROLLED(i, 2)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." BY_TYPE("f16.f16", "bf16.bf16") ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[4 * i]), "+f"(sums[4 * i + 1]), "+f"(sums[4 * i + 2]), "+f"(sums[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}
__device__ inline int row_of(int lane, int sum) { return lane / 4 + sum / 2 % 2 * 8; }
__device__ inline int column_of(int lane, int sum) { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; }

#else  // each lane works alone, on two rows and four columns. So any 32 lanes will do for a wave

constexpr int WAVE = 32, SLICES = RUNS;
typedef float Sums[8];
template <int SIDE> using Fragment = Vector<Run, SIDE == LEFT ? 2 : 4>;

__device__ inline int row_of(int lane, int sum) { return sum / 4 * 8 + lane / 4; }
__device__ inline int column_of(int lane, int sum) { return sum % 4 * 4 + lane % 4; }

template <int SIDE>
__device__ inline Fragment<SIDE> read(const Run* lines, int slice, int lane) {
  Fragment<SIDE> fragment;
  UNROLLED(i, SIDE == LEFT ? 2 : 4)
    fragment.at[i] = lines[place(SIDE == LEFT ? row_of(lane, 4 * i) : column_of(lane, i), slice)];
  return fragment;
}
__device__ inline float add_products(unsigned a, unsigned b, float sum) {
#if UNIT == DOT2
  typedef NATIVE(_Float16, 2) Pair;
  return __builtin_amdgcn_fdot2(bit_cast<Pair>(a), bit_cast<Pair>(b), sum, false);
#elif UNIT == FMA
  return sum + __uint_as_float(a) * __uint_as_float(b);
#else
  UNROLLED(i, 2) sum += widen(T{(unsigned short)(a >> 16 * i)}) * widen(T{(unsigned short)(b >> 16 * i)});
  return sum;
#endif
}
__device__ inline void multiply(Fragment<LEFT> a, Fragment<RIGHT> b, Sums& sums) {
  UNROLLED(word, 4) UNROLLED(sum, 8)
    sums[sum] = add_products(a.at[sum / 4][word], b.at[sum % 4][word], sums[sum]);
}

#endif

constexpr int SUMS = 16 * 16 / WAVE;

// Unrolled, the lone lanes' slices would all be read ahead, and would not fit in the registers.
#if UNIT >= DOT2
#define EACH_SLICE(slice) ROLLED for (int slice = 0; slice < SLICES; slice++)
#else
#define EACH_SLICE(slice) UNROLLED(slice, SLICES)
#endif
