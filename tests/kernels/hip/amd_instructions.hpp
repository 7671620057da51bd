// AMD's matrix and dot instructions, for hip_on_cpu.hpp: D = A x B + C, on 16 x 16 x 16.
//
// The layouts are those that AMD's Matrix Instruction Calculator prints under "Matrix element to register mapping"
// (github.com/ROCm/amd_matrix_instruction_calculator, `-a rdna3 -i v_wmma_f32_16x16x16_f16 -d` and so on). They say
// where an element of a matrix lies. The kernel has the inverse: which element a register holds.

struct Home { int lane, element; };  // of an operand, two elements share a register

struct Rdna3 {
  static constexpr int lanes = 32;
  // A[i][k] is in lane i and again in lane i + 16. The copy that is read depends on the half of the wave.
  static Home operand(int i, int k, int reader) { return {i + reader / 16 * 16, k}; }
  static Home result(int i, int j) { return {16 * i % 32 + j, i / 2}; }
};
struct Rdna4 {
  static constexpr int lanes = 32;
  static Home operand(int i, int k, int) { return {16 * (k / 4 % 2) + i, 2 * (2 * (k / 8) + k / 2 % 2) + k % 2}; }
  static Home result(int i, int j) { return {16 * (i / 8) + j, i % 8}; }
};
struct Cdna {
  static constexpr int lanes = 64;
  static Home operand(int i, int k, int) { return {16 * (k / 4) + i, k % 4}; }
  static Home result(int i, int j) { return {16 * (i / 4) + j, i % 4}; }
};

static float value_of(_Float16 x) { return x; }
static float value_of(short bfloat) { return __uint_as_float((unsigned)(unsigned short)bfloat << 16); }

template <class Chip, class Element, class Operand, class Result>
static Result matrix_product(Operand a, Operand b, Result c) {
  static_assert(Chip::lanes == LANES && sizeof(Result) == 16 * 16 * sizeof(float) / LANES);
  struct Registers { float a[16], b[16]; } mine;
  for (unsigned i = 0; i < sizeof a / 2; i++) mine.a[i] = value_of(a[i]), mine.b[i] = value_of(b[i]);
  static_assert(std::is_same_v<decltype(a[0]), Element&>);
  const Registers* wave = exchange(mine);
  int lane = threadIdx.x % LANES, j = lane % 16;
  for (int i = 0; i < 16; i++)
    for (int k = 0; k < 16 && Chip::result(i, j).lane == lane; k++) {
      Home in_a = Chip::operand(i, k, lane), in_b = Chip::operand(j, k, lane);  // B[k][j] lies as A[j][k] does
      c[Chip::result(i, j).element] += wave[in_a.lane].a[in_a.element] * wave[in_b.lane].b[in_b.element];
    }
  return c;
}

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 matrix_product<Rdna3, _Float16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 matrix_product<Rdna3, short>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 matrix_product<Rdna4, _Float16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 matrix_product<Rdna4, short>
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) matrix_product<Cdna, _Float16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) matrix_product<Cdna, short>(a, b, c)

template <class Pair>
static float __builtin_amdgcn_fdot2(Pair a, Pair b, float c, bool) {
  return value_of(a[0]) * value_of(b[0]) + value_of(a[1]) * value_of(b[1]) + c;
}

static void __builtin_amdgcn_sched_barrier(int) {}
