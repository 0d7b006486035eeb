// What all kernels share. compiler.py joins the files, and defines the constants that Python owns.
// A struct that crosses to the host has a NumPy dtype of the same name in its launcher.

constexpr unsigned ALL_LANES = 0xffffffffu;

// One pixel along one axis: the cells on either side of it, and the weight of the latter.
struct Tap {
  int before, after;
  float weight;
};

// A mask's area and box. Left and top are inverted, so that all zeros is the empty mask and every field only grows.
struct Extent {
  unsigned area, not_left, not_top, right, bottom;
};

// The box of one mask to bring back, and the place of its packed rows in the output.
struct Crop {
  long long offset;
  int mask, x, y, width, height, row_bytes;
};

__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int warp_index() { return threadIdx.x / WARP; }

// Adds some of the 32 pixels from (x, y) rightwards. Bit i of `pixels`, which is not 0, stands for x + i.
__device__ inline void extend(Extent& extent, unsigned pixels, unsigned x, unsigned y) {
  extent.area += __popc(pixels);
  extent.not_left = max(extent.not_left, ~(x + __ffs(pixels) - 1));
  extent.not_top = max(extent.not_top, ~y);
  extent.right = max(extent.right, x + WARP - __clz(pixels));
  extent.bottom = max(extent.bottom, y + 1);
}

// Adds a warp's share, which all its lanes hold, to the mask's extent.
__device__ inline void publish(const Extent& share, Extent* whole) {
  if (share.area == 0 || lane_index() != 0) return;
  atomicAdd(&whole->area, share.area);
  atomicMax(&whole->not_left, share.not_left);
  atomicMax(&whole->not_top, share.not_top);
  atomicMax(&whole->right, share.right);
  atomicMax(&whole->bottom, share.bottom);
}

// Packs rows as np.packbits does. A thread makes one byte of the crop blockIdx.y.
template <class Holds>
__device__ inline void pack_crop(const Crop* crops, unsigned char* packed, Holds holds) {
  const Crop crop = crops[blockIdx.y];
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= crop.row_bytes * crop.height) return;
  const int row = index / crop.row_bytes, column = index % crop.row_bytes * 8;
  unsigned bits = 0;
  for (int bit = 0; bit < 8; bit++) {
    if (column + bit < crop.width && holds(crop.mask, crop.x + column + bit, crop.y + row)) bits |= 128u >> bit;
  }
  packed[crop.offset + index] = bits;
}
