// The Type-I step: upsample coarse score maps, and give each pixel of a parent mask to the highest.
// It rounds as virreq_sdk/partition.py does. x and y count from the corner of the parent's box.

constexpr unsigned short NOBODY = 0xffff;

__device__ inline int highest_map(const float* __restrict__ maps, int count, int rows, int columns, Tap x, Tap y) {
  const float *above = maps + y.before * columns, *below = maps + y.after * columns;
  int winner = 0;
  float best = 0;
#pragma unroll 4
  for (int map = 0; map < count; map++, above += rows * columns, below += rows * columns) {
    const float top = (above[x.after] - above[x.before]) * x.weight + above[x.before];
    const float bottom = (below[x.after] - below[x.before]) * x.weight + below[x.before];
    const float score = (bottom - top) * y.weight + top;
    if (map == 0 || score > best) winner = map, best = score;
  }
  return winner;
}

// A warp walks down a strip of 32 by STRIP_ROWS pixels. `extents` starts as zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
find_winners(const float* __restrict__ maps, int count, int rows, int columns, const Tap* __restrict__ x_taps,
             const Tap* __restrict__ y_taps, const unsigned char* __restrict__ parent, int width, int height,
             unsigned short* __restrict__ winners, Extent* extents) {
  const int left = blockIdx.x * THREADS + warp_index() * WARP, x = left + lane_index();
  const int top = blockIdx.y * STRIP_ROWS, bottom = min(top + STRIP_ROWS, height);
  const Tap across = x_taps[min(x, width - 1)];

  // Neighbours mostly share a winner, so a warp touches the extents only when that changes.
  Extent share = {};
  int owner = 0;
  for (int y = top; y < bottom; y++) {
    const bool inside = x < width && (parent[(long long)y * ((width + 7) / 8) + x / 8] & (128 >> x % 8));
    const int winner = inside ? highest_map(maps, count, rows, columns, across, y_taps[y]) : NOBODY;
    if (x < width) winners[(long long)y * width + x] = winner;

    for (unsigned waiting = __ballot_sync(ALL_LANES, inside); waiting;) {
      const int map = __shfl_sync(ALL_LANES, winner, __ffs(waiting) - 1);
      const unsigned won = __ballot_sync(ALL_LANES, winner == map);
      if (map != owner) {
        publish(share, extents + owner);
        share = {}, owner = map;
      }
      extend(share, won, left, y);
      waiting &= ~won;
    }
  }
  publish(share, extents + owner);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pack_winners(const Crop* crops, unsigned char* packed, const unsigned short* __restrict__ winners, int width) {
  pack_crop(crops, packed, [=](int map, int x, int y) { return winners[(long long)y * width + x] == map; });
}
