// A stand-in for a GPU, to run the HIP kernels' source: one thread for each work item, one block at a time.
// It exists to test waves of 64 lanes, which no NVIDIA card has. WAVE is defined by the test.
#include <barrier>
#include <bit>
#include <cmath>
#include <memory>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

constexpr int warpSize = WAVE;
struct Place { unsigned x, y; };
static thread_local Place threadIdx;
static Place blockIdx, gridDim;
static std::unique_ptr<std::barrier<>> block_barrier;
static float lanes_values[1024];

static void __syncthreads() { block_barrier->arrive_and_wait(); }

// As on a GPU, a lane reaches only the lanes of its own wave.
static float __shfl_xor(float value, int lanes) {
  lanes_values[threadIdx.x] = value;
  __syncthreads();
  float other = lanes < warpSize ? lanes_values[threadIdx.x ^ lanes] : value;
  __syncthreads();
  return other;
}

static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
static float rsqrtf(float x) { return 1 / std::sqrt(x); }
static float __fdividef(float x, float y) { return x / y; }
#define __expf std::exp

extern "C" void launch(void (*work_item)(), unsigned x, unsigned y, unsigned threads) {
  gridDim = {x, y};
  block_barrier = std::make_unique<std::barrier<>>(threads);
  std::barrier next_block(threads, [x]() noexcept { blockIdx = blockIdx.x + 1 < x ? Place{blockIdx.x + 1, blockIdx.y} : Place{0, blockIdx.y + 1}; });
  blockIdx = {0, 0};
  std::vector<std::jthread> block;
  for (unsigned thread = 0; thread < threads; thread++)
    block.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (unsigned done = 0; done < x * y; done++) work_item(), next_block.arrive_and_wait();
    });
}
