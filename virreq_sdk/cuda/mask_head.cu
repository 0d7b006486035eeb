// CondInst's dynamic mask head, fused with upsampling and thresholding: its logits never leave shared memory.

constexpr int INPUTS = MASK_CHANNELS + 2;
constexpr int SECOND_WEIGHTS = MASK_CHANNELS * INPUTS;
constexpr int THIRD_WEIGHTS = SECOND_WEIGHTS + MASK_CHANNELS * MASK_CHANNELS;
constexpr int BIASES = THIRD_WEIGHTS + MASK_CHANNELS;
constexpr int CONTROLLER = BIASES + 2 * MASK_CHANNELS + 1;

template <bool RELU, int IN, int OUT>
__device__ inline void layer(const float (&in)[IN], const float* weights, const float* biases, float (&out)[OUT]) {
#pragma unroll
  for (int o = 0; o < OUT; o++) {
    float sum = biases[o];
#pragma unroll
    for (int i = 0; i < IN; i++) sum = fmaf(weights[o * IN + i], in[i], sum);
    out[o] = RELU ? fmaxf(sum, 0) : sum;
  }
}

// A block runs the head of the pick blockIdx.z on a tile of mask cells, one a thread, and draws the pixels between
// them. Tiles overlap by one cell, and `x_starts` and `y_starts` hold each tile's first pixel.
// A bitmap has `words` words a row, with pixel x in bit x % 32. Bitmaps and extents start as zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
draw_masks(const Pick* __restrict__ picks, const float* __restrict__ controllers, const float* __restrict__ features,
           int width, int height, const Tap* __restrict__ x_taps, const Tap* __restrict__ y_taps,
           const int* __restrict__ x_starts, const int* __restrict__ y_starts, int words, int image_height,
           unsigned* bitmaps, Extent* extents) {
  constexpr int TILE_ROWS = THREADS / WARP;
  __shared__ __align__(16) float controller[CONTROLLER];
  __shared__ float logits[TILE_ROWS][WARP];
  const int cell = picks[blockIdx.z].cell;
  if (cell < 0) return;
  if (threadIdx.x < CONTROLLER) controller[threadIdx.x] = controllers[(long long)cell * CONTROLLER + threadIdx.x];

  const int columns = cells_along(width, 0), rows = cells_along(height, 0);
  const int first_column = blockIdx.x * (WARP - 1), first_row = blockIdx.y * (TILE_ROWS - 1);
  const int column = min(first_column + lane_index(), columns - 1), row = min(first_row + warp_index(), rows - 1);
  const Location at = locate(cell, width, height);
  const float per_pixel = 1 / (OFFSET_UNIT * at.stride);
  float inputs[INPUTS] = {(at.x - (column + 0.5f) * FINEST_STRIDE) * per_pixel,
                          (at.y - (row + 0.5f) * FINEST_STRIDE) * per_pixel};
#pragma unroll
  for (int channel = 0; channel < MASK_CHANNELS; channel++) {
    inputs[2 + channel] = features[(channel * rows + row) * columns + column];
  }
  __syncthreads();

  float first[MASK_CHANNELS], second[MASK_CHANNELS], logit[1];
  layer<true>(inputs, controller, controller + BIASES, first);
  layer<true>(first, controller + SECOND_WEIGHTS, controller + BIASES + MASK_CHANNELS, second);
  layer<false>(second, controller + THIRD_WEIGHTS, controller + CONTROLLER - 1, logit);
  logits[warp_index()][lane_index()] = logit[0];
  if (!__syncthreads_or(logit[0] > 0)) return;  // most tiles are far from the instance

  const int x0 = x_starts[blockIdx.x], x1 = x_starts[blockIdx.x + 1];
  const int y0 = y_starts[blockIdx.y], y1 = y_starts[blockIdx.y + 1];
  if (x0 == x1) return;
  unsigned* bitmap = bitmaps + (long long)blockIdx.z * image_height * words;
  Extent share = {};
  for (int word = x0 / WARP; word * WARP < x1; word++) {
    const int x = word * WARP + lane_index();
    const Tap across = x_taps[min(max(x, x0), x1 - 1)];
    const int left = across.before - first_column, right = across.after - first_column;
    for (int y = y0 + warp_index(); y < y1; y += TILE_ROWS) {
      const Tap down = y_taps[y];
      const float *above = logits[down.before - first_row], *below = logits[down.after - first_row];
      const float top = above[left] * (1 - across.weight) + above[right] * across.weight;
      const float bottom = below[left] * (1 - across.weight) + below[right] * across.weight;
      const unsigned pixels = __ballot_sync(ALL_LANES, x0 <= x && x < x1 && (bottom - top) * down.weight > -top);
      if (!pixels) continue;
      extend(share, pixels, word * WARP, y);
      if (lane_index() == 0) atomicOr(bitmap + (long long)y * words + word, pixels);  // tiles may share a word
    }
  }
  publish(share, extents + blockIdx.z);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pack_bitmaps(const Crop* crops, unsigned char* packed, const unsigned* __restrict__ bitmaps, int words, int height) {
  pack_crop(crops, packed, [=](int mask, int x, int y) {
    return bitmaps[((long long)mask * height + y) * words + x / WARP] >> x % WARP & 1;
  });
}
