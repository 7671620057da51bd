// Group norm of a channels-last tensor, in three kernels. The builder defines PLANAR, for a contiguous result.
// In the first and the last, a thread keeps one vector of channels, and a block has `across` of those.
// Their blocks are (images x shares of an image's pixels) x tiles of channels.

struct Image { int channels, pixels, across, share, shares; };

// Each channel's mean and sum of squared deviations, over each share.
KERNEL channel_moments(const T* __restrict__ x, float* __restrict__ moments, const Image image) {
  __shared__ float partial[2][VECTOR][THREADS];
  int n = blockIdx.x / image.shares, part = blockIdx.x % image.shares, down = THREADS / image.across;
  int row = threadIdx.x / image.across, tile = blockIdx.y * image.across * VECTOR;
  int channel = tile + threadIdx.x % image.across * VECTOR, first = part * image.share;
  int count = smaller(image.share, image.pixels - first);
  x += ((index_t)n * image.pixels + first) * image.channels;
  // Sums are taken around the first pixel. Around zero, a large mean would cancel the variance away.
  float sums[VECTOR] = {}, squares[VECTOR] = {};
  if (row < down && channel < image.channels) {
    Vector<T> pivots = load(x + channel);
    _Pragma("unroll 4") for (int pixel = row; pixel < count; pixel += down) {
      Vector<T> values = load(x + (index_t)pixel * image.channels + channel);
      EACH_LANE(j) {
        float deviation = widen(values.at[j]) - widen(pivots.at[j]);
        sums[j] += deviation;
        squares[j] += deviation * deviation;
      }
    }
  }
  EACH_LANE(j) partial[0][j][threadIdx.x] = sums[j], partial[1][j][threadIdx.x] = squares[j];
  __syncthreads();
  for (int i = threadIdx.x; i < image.across * VECTOR && tile + i < image.channels; i += THREADS) {
    float sum = 0, square = 0;
    for (int thread = i / VECTOR; thread < down * image.across; thread += image.across)
      sum += partial[0][i % VECTOR][thread], square += partial[1][i % VECTOR][thread];
    float* pair = moments + 2 * (((index_t)n * image.channels + tile + i) * image.shares + part);
    pair[0] = widen(x[tile + i]) + sum / count;
    pair[1] = square - sum * sum / count;
  }
}

// One block a group, which joins the moments of its channels.
KERNEL group_statistics(const float* __restrict__ moments, float* __restrict__ means, float* __restrict__ rstds,
                        const Image image, int width, float eps) {
  int parts = width * image.shares;
  moments += 2 * (index_t)blockIdx.x * parts;
  auto count = [&](int part) -> int { return smaller(image.share, image.pixels - part % image.shares * image.share); };
  float size = (float)width * image.pixels, sum = 0, squares = 0;
  for (int part = threadIdx.x; part < parts; part += THREADS) sum += (moments[2 * part] - moments[0]) * count(part);
  float mean = moments[0] + block_sum(sum) / size;
  for (int part = threadIdx.x; part < parts; part += THREADS) {
    float offset = moments[2 * part] - mean;
    squares += moments[2 * part + 1] + offset * offset * count(part);
  }
  float rstd = rsqrtf(block_sum(squares) / size + eps);
  if (threadIdx.x == 0) means[blockIdx.x] = mean, rstds[blockIdx.x] = rstd;
}

KERNEL normalise(const T* __restrict__ x, const float* __restrict__ means, const float* __restrict__ rstds,
                 const W* __restrict__ weight, const W* __restrict__ bias, T* __restrict__ out,
                 const Image image, int width) {
  int n = blockIdx.x / image.shares, first = blockIdx.x % image.shares * image.share, down = THREADS / image.across;
  // Threads next to each other write next to each other.
  int row = PLANAR ? threadIdx.x % down : threadIdx.x / image.across;
  int column = PLANAR ? threadIdx.x / down : threadIdx.x % image.across;
  int channel = (blockIdx.y * image.across + column) * VECTOR, end = smaller(image.pixels, first + image.share);
  if (threadIdx.x >= down * image.across || channel >= image.channels) return;
  float mean[VECTOR], scale[VECTOR], shift[VECTOR];
  UNROLLED(j, VECTOR) {
    int group = n * (image.channels / width) + (channel + j) / width;
    mean[j] = means[group];
    scale[j] = weight ? rstds[group] * widen(weight[channel + j]) : rstds[group];
    shift[j] = bias ? widen(bias[channel + j]) : 0.0f;
  }
  x += (index_t)n * image.pixels * image.channels + channel;
  out += (index_t)n * image.pixels * image.channels + (PLANAR ? (index_t)channel * image.pixels : channel);
  _Pragma("unroll 2") for (index_t pixel = first + row; pixel < end; pixel += down) {
    Vector<T> values = load(x + pixel * image.channels);
    EACH_LANE(j) narrow((widen(values.at[j]) - mean[j]) * scale[j] + shift[j], values.at[j]);
    if (PLANAR) EACH_LANE(j) out[(index_t)j * image.pixels + pixel] = values.at[j];
    else store(out + pixel * image.channels, values);
  }
}
