// Padding, and upsampling to the nearest pixel by powers of two. Either side may have any layout.

// One of depth, height and width.
struct Axis { int size, out_size, before, doublings; };
struct Problem {
  int pixels, channels;  // of the result, over all its images
  int across, share;  // the threads that have the same pixel, and the channels of a block
  int replicates;  // the edge, or else the padding is filled
  Axis axes[3];
};

// A thread finds one pixel's source, and moves several vectors of its channels. Blocks are pixels x shares.
KERNEL resample(const T* __restrict__ x, T* __restrict__ out, const Problem p, float fill,
                index_t x_image, index_t x_channel, index_t x_depth, index_t x_height, index_t x_width,
                index_t out_image, index_t out_channel, index_t out_pixel) {
  unsigned pixel = blockIdx.x * (THREADS / p.across) + threadIdx.x / p.across, rest = pixel;
  if (pixel >= p.pixels) return;
  index_t strides[3] = {x_width, x_height, x_depth};
  bool inside = true;
  UNROLLED(dim, 3) {
    const Axis& axis = p.axes[2 - dim];
    int at = ((int)(rest % axis.out_size) - axis.before) >> axis.doublings;
    int nearest = at < 0 ? 0 : at < axis.size ? at : axis.size - 1;
    rest /= axis.out_size;
    inside &= at == nearest;
    x += nearest * strides[dim];
  }
  x += rest * x_image;
  out += rest * out_image + (pixel - rest * p.axes[0].out_size * p.axes[1].out_size * p.axes[2].out_size) * out_pixel;

  constexpr int IN_FLIGHT = VECTOR > 1 ? 2 : 8;
  Vector<T> filling;
  EACH_LANE(j) narrow(fill, filling.at[j]);
  int end = smaller(p.channels, (blockIdx.y + 1) * p.share), step = p.across * VECTOR;
  for (int first = blockIdx.y * p.share + threadIdx.x % p.across * VECTOR; first < end; first += IN_FLIGHT * step) {
    Vector<T> values[IN_FLIGHT];
    UNROLLED(i, IN_FLIGHT) {
      values[i] = filling;
      if ((inside || p.replicates) && first + i * step < end) values[i] = load(x + (first + i * step) * x_channel);
    }
    UNROLLED(i, IN_FLIGHT) if (first + i * step < end) store(out + (first + i * step) * out_channel, values[i]);
  }
}
