// A stand-in for a GPU, to run the HIP kernels' source. The test defines LANES, the size of a wave.
// Each work item is a coroutine. A wave runs alone up to the block's next barrier, so a barrier that is missing shows.
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

constexpr int warpSize = LANES;
static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

enum State { READY, WAITS_FOR_BLOCK, DONE };
static struct { ucontext_t context; State state; int exchanges; char stack[1 << 16]; } items[1024];
static ucontext_t scheduler;

static void pause_item(State state) {
  items[threadIdx.x].state = state;
  swapcontext(&items[threadIdx.x].context, &scheduler);
}
static void __syncthreads() { pause_item(WAITS_FOR_BLOCK); }

// Returns the values of all the lanes of this wave.
template <class Value>
static const Value* exchange(const Value& mine) {
  static Value values[2][LANES];  // a lane may hand in its next value before the others have read this one
  Value* all = values[items[threadIdx.x].exchanges++ % 2];
  all[threadIdx.x % LANES] = mine;
  pause_item(READY);
  return all;
}

static float __shfl_xor(float value, int lanes) { return exchange(value)[(threadIdx.x ^ lanes) % LANES]; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fdividef(float x, float y) { return x / y; }
#define __expf expf

static void (*work_item)(void**);
static void** parameters;

static void run_block(unsigned threads, bool backwards) {
  for (unsigned i = 0; i < threads; i++) {
    getcontext(&items[i].context);
    items[i].context.uc_stack = {items[i].stack, 0, sizeof items[i].stack};
    makecontext(&items[i].context, [] { work_item(parameters), pause_item(DONE); }, 0);
    items[i].state = READY, items[i].exchanges = 0;
  }
  for (bool waiting = true; waiting;) {
    for (unsigned wave = 0; wave < threads; wave += LANES)
      for (bool ran = true; std::exchange(ran, false);)
        for (unsigned lane = 0; lane < LANES; lane++) {
          threadIdx.x = backwards ? threads - 1 - wave - lane : wave + lane;
          if (items[threadIdx.x].state == READY) ran = true, swapcontext(&scheduler, &items[threadIdx.x].context);
        }
    waiting = false;
    for (unsigned i = 0; i < threads; i++)
      if (items[i].state == WAITS_FOR_BLOCK) items[i].state = READY, waiting = true;
  }
}

extern "C" int hipModuleLaunchKernel(void (*function)(void**), unsigned x, unsigned y, unsigned, unsigned threads,
                                     unsigned, unsigned, unsigned, void*, void** addresses, void*) {
  work_item = function, parameters = addresses, gridDim = {x, y};
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block(threads, blockIdx.x % 2);
  return 0;
}

// As a driver does, it takes each parameter's size from the kernel.
template <class... Parameters>
static void call(void (*kernel)(Parameters...), void** addresses) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(addresses[I])...);
  }(std::index_sequence_for<Parameters...>{});
}
#define ENTRY(kernel) extern "C" void enter_##kernel(void** addresses) { call(kernel, addresses); }
