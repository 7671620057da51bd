// Convolution as a product of pixels and filters, whose sum runs over chunks of channels and the filter's taps.
// A chunk is one line of matrix.hip. The builder defines
//   PIXELS, FILTERS             a block's tile of the result
//   PIXEL_WAVES, FILTER_WAVES   how its waves share the tile
//   PLANAR                      whether the result is contiguous, or else channels-last
//   RESULT                      its type

constexpr int CHUNK = RUNS * RUN, LINES_AT_ONCE = THREADS / RUNS;

// Copies [images, channels, depth, height, width] to [chunks, positions, CHUNK], with zeros after the last channel.
// A thread reads one position, and the block writes whole lines. Blocks are positions x chunks.
KERNEL stage(const T* __restrict__ x, Run* __restrict__ out, int positions, int channels, int depth, int height,
             int width, index_t x_image, index_t x_channel, index_t x_depth, index_t x_height, index_t x_width) {
  __shared__ Run lines[THREADS * RUNS];
  int first = blockIdx.x * THREADS, channel = blockIdx.y * CHUNK;
  unsigned position = smaller(first + threadIdx.x, positions - 1), row = position / width, frame = row / height;
  x += frame / depth * x_image + channel * x_channel + frame % depth * x_depth + row % height * x_height +
       position % width * x_width;
  T values[CHUNK];
  UNROLLED(i, CHUNK) values[i] = x[(channel + i < channels ? i : 0) * x_channel];
  UNROLLED(run, RUNS) {
    Vector<T, RUN> some;
    UNROLLED(i, RUN) some.at[i] = channel + run * RUN + i < channels ? values[run * RUN + i] : T{};
    lines[place(threadIdx.x, run)] = bit_cast<Run>(some);
  }
  __syncthreads();
  out += ((index_t)blockIdx.y * positions + first) * RUNS;
  UNROLLED(i, RUNS) {
    int at = i * THREADS + threadIdx.x;
    if (first + at / RUNS < positions) out[at] = lines[place(at / RUNS, at % RUNS)];
  }
}

// Strides in memory are in runs, so that 32 bits are enough.
struct Axis { int size, out_size, taps, stride, padding, dilation; unsigned x_stride; };
struct Problem {
  int pixels, image_pixels, filters, chunks, taps;  // the pixels are the result's
  unsigned x_image, x_chunk, w_filter, w_chunk, w_tap;
  Axis axes[3];  // width, height, depth
};

// A mask of taps has a bit for each tap along the width, then along the height, and then along the depth.
__device__ inline unsigned first_bit(const Problem& p, int dim) {
  unsigned bit = 1;
  UNROLLED(inner, dim) bit <<= p.axes[inner].taps;
  return bit;
}

// An output pixel's view of the input.
struct Window {
  unsigned corner;  // where its first tap lies. In the padding it wraps around, and the way to a tap wraps back
  unsigned outside;  // the taps that fall in the padding
};

template <int N>
__device__ inline void find_windows(const Problem& p, unsigned first, Window (&windows)[N]) {
  unsigned rest[N], start[N];
  UNROLLED(i, N) {
    rest[i] = smaller(first + i * LINES_AT_ONCE, p.pixels - 1);  // a ragged tile reads its last pixel again
    windows[i] = {};
  }
  UNROLLED(dim, 3) {
    const Axis& axis = p.axes[dim];
    UNROLLED(i, N) {
      start[i] = rest[i] % axis.out_size * axis.stride - axis.padding;
      rest[i] /= axis.out_size;
      windows[i].corner += start[i] * axis.x_stride;
    }
    ROLLED for (int tap = 0; tap < axis.taps; tap++)
      UNROLLED(i, N) if (start[i] + tap * axis.dilation >= axis.size) windows[i].outside |= first_bit(p, dim) << tap;
  }
  UNROLLED(i, N) windows[i].corner += rest[i] * p.x_image;
}

// A step of the sum, which advances like an odometer. The chunk is outermost: its taps read nearly the same memory.
struct Step {
  unsigned in_x, in_weight, bits[3];

  __device__ void advance(const Problem& p) {
    in_weight += p.w_tap;
    UNROLLED(dim, 3) {
      unsigned to_next_tap = p.axes[dim].dilation * p.axes[dim].x_stride;
      in_x += to_next_tap;
      bits[dim] <<= 1;
      if (bits[dim] != first_bit(p, dim + 1)) return;
      bits[dim] = first_bit(p, dim);
      in_x -= p.axes[dim].taps * to_next_tap;
    }
    in_x += p.x_chunk;
    in_weight += p.w_chunk - p.taps * p.w_tap;
  }
};

// The result is a matrix whose rows are dense in memory: filters x pixels if it is planar, and else pixels x filters.
constexpr int ROWS = PLANAR ? FILTERS : PIXELS, COLUMNS = PLANAR ? PIXELS : FILTERS;
constexpr int ROW_WAVES = PLANAR ? FILTER_WAVES : PIXEL_WAVES, COLUMN_WAVES = PLANAR ? PIXEL_WAVES : FILTER_WAVES;
constexpr int WAVE_ROWS = ROWS / ROW_WAVES, WAVE_COLUMNS = COLUMNS / COLUMN_WAVES;
constexpr int DOWN = WAVE_ROWS / 16, ACROSS = WAVE_COLUMNS / 16;  // a wave's fragments
constexpr int RESULT_RUN = sizeof(Run) / sizeof(RESULT);
constexpr int STRIP_PITCH = COLUMNS + RESULT_RUN;  // a strip has 16 rows from each wave

// Writes a strip, N elements of a row at a time.
template <int N>
__device__ inline void write_strip(const Problem& p, const RESULT* strip, RESULT* out, int first_row, int first_column) {
  constexpr int VECTORS = COLUMNS / N;
  static_assert(THREADS % VECTORS == 0, "a thread keeps its column");
  int column = threadIdx.x % VECTORS * N, pitch = PLANAR ? p.image_pixels : p.filters;
  unsigned at = first_column + column;
  if (at >= (PLANAR ? p.pixels : p.filters)) return;
  out += PLANAR ? (index_t)(at / pitch) * p.filters * pitch + at % pitch : at;
  ROLLED for (int line = threadIdx.x / VECTORS; line < 16 * ROW_WAVES; line += THREADS / VECTORS) {
    int row = first_row + line / 16 * WAVE_ROWS + line % 16;
    if (row < (PLANAR ? p.filters : p.pixels))
      store(out + (index_t)row * pitch, load<N>(strip + line * STRIP_PITCH + column));
  }
}

// Blocks are tiles of pixels x tiles of filters, so that blocks which read the same input run at the same time.
KERNEL convolve(const Run* __restrict__ x, const Run* __restrict__ weight, const T* __restrict__ bias,
                RESULT* __restrict__ out, const Problem p) {
  constexpr int X_LOADS = PIXELS / LINES_AT_ONCE, W_LOADS = (FILTERS + LINES_AT_ONCE - 1) / LINES_AT_ONCE;
  static_assert(THREADS == PIXEL_WAVES * FILTER_WAVES * WAVE, "the builder has another size of wave");
  static_assert(THREADS >= FILTERS && PIXELS % LINES_AT_ONCE == 0, "the threads do not cover the tile");
  __shared__ union {
    Run lines[2][(PIXELS + FILTERS) * RUNS];  // one step is multiplied while the next arrives
    struct { RESULT strip[16 * ROW_WAVES * STRIP_PITCH]; float biases[FILTERS]; } end;
  } shared;

  int filter_tiles = (p.filters + FILTERS - 1) / FILTERS;
  int first_pixel = blockIdx.x / filter_tiles * PIXELS, first_filter = blockIdx.x % filter_tiles * FILTERS;
  int line = threadIdx.x / RUNS, run = threadIdx.x % RUNS, lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE;
  int wave_row = wave / COLUMN_WAVES * WAVE_ROWS, wave_column = wave % COLUMN_WAVES * WAVE_COLUMNS;

  Window windows[X_LOADS];
  unsigned filters[W_LOADS];
  find_windows(p, first_pixel + line, windows);
  UNROLLED(i, W_LOADS) filters[i] = smaller(first_filter + line + i * LINES_AT_ONCE, p.filters - 1) * p.w_filter;

  Step next = {0, 0, {first_bit(p, 0), first_bit(p, 1), first_bit(p, 2)}};
  Run inputs[X_LOADS], weights[W_LOADS];
  auto fetch = [&] {
    unsigned bits = next.bits[0] | next.bits[1] | next.bits[2];
    UNROLLED(i, X_LOADS) {
      inputs[i] = Run{};
      if (!(windows[i].outside & bits)) inputs[i] = x[windows[i].corner + next.in_x + run];
    }
    UNROLLED(i, W_LOADS) weights[i] = weight[filters[i] + next.in_weight + run];
  };
  auto share = [&](Run* lines) {
    lines += place(line, run);
    UNROLLED(i, X_LOADS) lines[i * THREADS] = inputs[i];
    UNROLLED(i, W_LOADS)
      if (FILTERS % LINES_AT_ONCE == 0 || line + i * LINES_AT_ONCE < FILTERS)
        lines[PIXELS * RUNS + i * THREADS] = weights[i];
  };
  int steps = p.chunks * p.taps;
  fetch();
  share(shared.lines[0]);
  if (steps > 1) next.advance(p);
  fetch();

  Sums sums[DOWN][ACROSS];
  UNROLLED(i, DOWN) UNROLLED(j, ACROSS) UNROLLED(sum, SUMS) sums[i][j][sum] = 0;
  auto multiply_slice = [&](const Run* lines, int slice) {
    const Run* rows = lines + (PLANAR * PIXELS + wave_row) * RUNS;
    const Run* columns = lines + (!PLANAR * PIXELS + wave_column) * RUNS;
    Fragment<RIGHT> right[ACROSS];
    UNROLLED(j, ACROSS) right[j] = read<RIGHT>(columns + j * 16 * RUNS, slice, lane);
    UNROLLED(i, DOWN) {
      Fragment<LEFT> left = read<LEFT>(rows + i * 16 * RUNS, slice, lane);
      UNROLLED(j, ACROSS) multiply(left, right[j], sums[i][j]);
    }
  };

  // While one step is multiplied, the next is in shared memory, and the one after it is being loaded. Loads start after
  // the barrier, at which AMD's chips would wait for them. The last step is loaded again, which beats a branch.
  ROLLED for (int step = 0; step < steps; step++) {
    if (step + 2 < steps) next.advance(p);
    __syncthreads();
    share(shared.lines[(step + 1) % 2]);
    fetch();
    keep_order();
    EACH_SLICE(slice) multiply_slice(shared.lines[step % 2], slice);
  }

  // The sums go through shared memory, since no chip leaves a lane a whole run of a row.
  RESULT* strip = shared.end.strip;
  float* biases = shared.end.biases;
  __syncthreads();
  if (threadIdx.x < FILTERS)
    biases[threadIdx.x] = bias ? widen(bias[smaller(first_filter + threadIdx.x, p.filters - 1)]) : 0.0f;
  UNROLLED(i, DOWN) {
    __syncthreads();
    UNROLLED(j, ACROSS) UNROLLED(sum, SUMS) {
      int row = row_of(lane, sum), column = wave_column + j * 16 + column_of(lane, sum);
      narrow(sums[i][j][sum] + biases[PLANAR ? wave_row + i * 16 + row : column],
             strip[(wave / COLUMN_WAVES * 16 + row) * STRIP_PITCH + column]);
    }
    __syncthreads();
    int first_row = (PLANAR ? first_filter : first_pixel) + i * 16, first_column = PLANAR ? first_pixel : first_filter;
    if ((PLANAR ? p.image_pixels : p.filters) % RESULT_RUN) write_strip<1>(p, strip, out, first_row, first_column);
    else write_strip<RESULT_RUN>(p, strip, out, first_row, first_column);
  }
}
