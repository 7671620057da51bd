// Norms and gated activations of contiguous tensors.

// One block a row.
KERNEL rms_norm(const T* __restrict__ x, const W* __restrict__ weight, T* __restrict__ out,
                index_t width, index_t pitch, float eps) {
  x += blockIdx.x * pitch;
  out += blockIdx.x * width;
  float squares = 0;
  EACH_VECTOR(i, 0, width) {
    Vector<T> values = load(x + i);
    EACH_LANE(j) squares += widen(values.at[j]) * widen(values.at[j]);
  }
  float scale = rsqrtf(block_sum(squares) / width + eps);
  EACH_VECTOR(i, 0, width) {
    Vector<T> values = load(x + i);
    Vector<W> weights = {};
    if (weight) weights = load(weight + i);
    EACH_LANE(j) narrow(widen(values.at[j]) * scale * (weight ? widen(weights.at[j]) : 1.0f), values.at[j]);
    store(out + i, values);
  }
}

__device__ inline float gate_by(float x, float logit) { return __fdividef(x, 1.0f + __expf(-logit)); }
struct Silu { __device__ static float of(float x) { return gate_by(x, x); } };
struct Gelu { __device__ static float of(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); } };
struct GeluTanh {  // (1 + tanh(u)) / 2 is the logistic function of 2u
  __device__ static float of(float x) { return gate_by(x, 1.59576912f * (x + 0.044715f * x * x * x)); }
};

// Blocks are rows x shares of a row.
template <class Activation>
__device__ inline void gated(const T* __restrict__ x, T* __restrict__ out, index_t width, index_t pitch, index_t share) {
  x += blockIdx.x * pitch;
  out += blockIdx.x * width;
  EACH_VECTOR(i, blockIdx.y * share, smaller(width, (blockIdx.y + 1) * share)) {
    Vector<T> gates = load(x + i), values = load(x + width + i);
    EACH_LANE(j) narrow(Activation::of(widen(gates.at[j])) * widen(values.at[j]), values.at[j]);
    store(out + i, values);
  }
}

#define GATED(name, Activation) \
  KERNEL name(const T* x, T* out, index_t width, index_t pitch, index_t share) { \
    gated<Activation>(x, out, width, pitch, share); \
  }
GATED(silu_and_mul, Silu)
GATED(gelu_and_mul, Gelu)
GATED(gelu_tanh_and_mul, GeluTanh)

// An image can have any size. These two narrow their vectors until they divide it, so that one binary serves all.
template <int N>
__device__ inline void add_deviations(const T* x, index_t count, index_t size, float pivot, float& sum, float& squares) {
  if (N > 1 && size % N) return add_deviations<(N + 1) / 2>(x, count, size, pivot, sum, squares);
  EACH_RUN(N, i, 0, count) {
    Vector<T, N> values = load<N>(x + i);
    for (int j = 0; j < N; j++) {
      float deviation = widen(values.at[j]) - pivot;
      sum += deviation;
      squares += deviation * deviation;
    }
  }
}

template <int N>
__device__ inline void normalise(const T* __restrict__ x, T* __restrict__ out, index_t first, index_t end,
                                 index_t pixels, float mean, float scale, float shift) {
  if (N > 1 && pixels % N) return normalise<(N + 1) / 2>(x, out, first, end, pixels, mean, scale, shift);
  NOT_WIDENED EACH_RUN(N, i, first, end) {
    Vector<T, N> values = load<N>(x + i);
    for (int j = 0; j < N; j++) narrow((widen(values.at[j]) - mean) * scale + shift, values.at[j]);
    store(out + i, values);
  }
}

// Group norm of a contiguous tensor, in two kernels. Blocks are groups x shares of a group.
// This one writes each share's mean and sum of squared deviations.
KERNEL group_moments(const T* __restrict__ x, float* __restrict__ moments, index_t size, index_t share) {
  index_t first = blockIdx.y * share, count = smaller(share, size - first);
  x += blockIdx.x * size + first;
  // Sums are taken around a mean of samples. Around zero, a large mean would cancel the variance away.
  float pivot = block_sum(widen(x[threadIdx.x % count])) / THREADS;
  float sum = 0, squares = 0;
  add_deviations<VECTOR>(x, count, size, pivot, sum, squares);
  sum = block_sum(sum);
  squares = block_sum(squares);
  if (threadIdx.x == 0) {
    moments += 2 * ((index_t)blockIdx.x * gridDim.y + blockIdx.y);
    moments[0] = pivot + sum / count;
    moments[1] = squares - sum * sum / count;
  }
}

KERNEL group_norm(const T* __restrict__ x, const float* __restrict__ moments, const W* __restrict__ weight,
                  const W* __restrict__ bias, T* __restrict__ out,
                  index_t size, index_t share, index_t pixels, index_t groups, float eps) {
  moments += 2 * (index_t)blockIdx.x * gridDim.y;
  float sum = 0, squares = 0;
  for (index_t part = threadIdx.x; part < gridDim.y; part += THREADS)
    sum += (moments[2 * part] - moments[0]) * smaller(share, size - part * share);
  float mean = moments[0] + block_sum(sum) / size;
  for (index_t part = threadIdx.x; part < gridDim.y; part += THREADS) {
    float offset = moments[2 * part] - mean;
    squares += moments[2 * part + 1] + offset * offset * smaller(share, size - part * share);
  }
  float rstd = rsqrtf(block_sum(squares) / size + eps);

  x += blockIdx.x * size;
  out += blockIdx.x * size;
  index_t first = blockIdx.y * share, end = smaller(size, first + share);
  for (index_t plane = first / pixels; plane * pixels < end; plane++) {
    index_t channel = blockIdx.x % groups * (size / pixels) + plane;
    float scale = weight ? rstd * widen(weight[channel]) : rstd, shift = bias ? widen(bias[channel]) : 0.0f;
    index_t from = plane * pixels < first ? first : plane * pixels;
    normalise<VECTOR>(x, out, from, smaller(end, (plane + 1) * pixels), pixels, mean, scale, shift);
  }
}
