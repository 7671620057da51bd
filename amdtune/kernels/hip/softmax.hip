// The step between attention's two products. The builder defines MASK, the type of the mask's elements.

constexpr unsigned MINUS_INFINITY = 0xff800000;
__device__ inline float widen(bool is_seen) { return __uint_as_float(is_seen ? 0 : MINUS_INFINITY); }

// One block a query. Its weights are not divided by their total: in fp16, most would become subnormal.
// They are followed by zeros up to `pitch`.
KERNEL softmax(const float* __restrict__ scores, const MASK* __restrict__ mask, T* __restrict__ weights,
               float* __restrict__ totals, int keys, int pitch, float scale, index_t mask_query, index_t mask_key) {
  scores += (index_t)blockIdx.x * keys;
  weights += (index_t)blockIdx.x * pitch;
  auto score = [&](int key) {
    return scores[key] * scale + (mask ? widen(mask[blockIdx.x * mask_query + key * mask_key]) : 0.0f);
  };
  // A thread's loads are all in flight at once. Those past the row's end read its last key.
  constexpr int IN_FLIGHT = 8;
  float values[IN_FLIGHT], top = widen(false), total = 0;
  auto fetch = [&](int first) {
    UNROLLED(i, IN_FLIGHT) values[i] = score(first + i * THREADS < keys ? first + i * THREADS : keys - 1);
  };
  for (int first = threadIdx.x; first < keys; first += IN_FLIGHT * THREADS) {
    fetch(first);
    UNROLLED(i, IN_FLIGHT) top = fmaxf(top, values[i]);
  }
  top = block_fold(top, [](float a, float b) { return fmaxf(a, b); });
  if (top == widen(false)) top = 0;  // a query that sees no key gives zeros
  for (int first = threadIdx.x; first < pitch; first += IN_FLIGHT * THREADS) {
    fetch(first);
    UNROLLED(i, IN_FLIGHT) {
      int key = first + i * THREADS;
      float weight = key < keys ? __expf(values[i] - top) : 0.0f;
      total += weight;
      if (key < pitch) narrow(weight, weights[key]);
    }
  }
  total = block_sum(total);
  if (threadIdx.x == 0) totals[blockIdx.x] = total == 0 ? 1.0f : total;
}
