// From probes to distinct instances. virreq_sdk/probe_loop.py is the reference, and defines the terms.
// `width` and `height` are those of the network's input.

struct Probe {
  int x, y, query;
};

struct Pick {
  int cell, query;  // a cell of -1 marks a place that holds no pick
  float score;
};

struct Candidate {
  Pick pick;
  float x0, y0, x1, y1;
};

struct Location {
  float x, y, stride;
};

// The number of a level's cells along a side of the input.
__device__ inline int cells_along(int side, int level) {
  const int padded = (side + PAD_MULTIPLE - 1) / PAD_MULTIPLE * PAD_MULTIPLE, stride = FINEST_STRIDE << level;
  return (padded + stride - 1) / stride;
}

__device__ inline Location locate(int cell, int width, int height) {
  int level = 0;
  for (; level < LEVELS - 1; level++) {
    const int cells = cells_along(width, level) * cells_along(height, level);
    if (cell < cells) break;
    cell -= cells;
  }
  const int columns = cells_along(width, level);
  const float stride = FINEST_STRIDE << level;
  return {(cell % columns + 0.5f) * stride, (cell / columns + 0.5f) * stride, stride};
}

__device__ inline float sigmoid(float logit) { return 1 / (1 + expf(-fmaxf(logit, -80))); }

// A warp answers one probe. Its lanes share out the channels, and the five levels' loads are in flight together.
extern "C" __global__ void __launch_bounds__(THREADS)
pick_cells(const Probe* __restrict__ probes, int count, const float* __restrict__ vectors,
           const float* __restrict__ biases, const float* __restrict__ classes, const float* __restrict__ centreness,
           int channels, int width, int height, int image_width, int image_height, Pick* __restrict__ picks) {
  const int index = blockIdx.x * (THREADS / WARP) + warp_index();
  if (index >= count) return;
  const Probe probe = probes[index];
  const int x = (2LL * probe.x + 1) * width / (2LL * image_width);
  const int y = (2LL * probe.y + 1) * height / (2LL * image_height);

  int cells[LEVELS];
  float sums[LEVELS] = {};
#pragma unroll
  for (int level = 0, start = 0; level < LEVELS; level++) {
    const int stride = FINEST_STRIDE << level, columns = cells_along(width, level);
    cells[level] = start + y / stride * columns + x / stride;
    start += columns * cells_along(height, level);
  }
#pragma unroll 4
  for (int channel = lane_index(); channel < channels; channel += WARP) {
    const float weight = vectors[(long long)probe.query * channels + channel];
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
      sums[level] = fmaf(classes[(long long)cells[level] * channels + channel], weight, sums[level]);
    }
  }

  int cell = 0;
  float best = 0;
#pragma unroll
  for (int level = 0; level < LEVELS; level++) {
    float logit = sums[level];
    for (int step = WARP / 2; step; step /= 2) logit += __shfl_xor_sync(ALL_LANES, logit, step);
    logit += biases[probe.query];
    if (level == 0 || logit > best) cell = cells[level], best = logit;
  }
  if (lane_index() == 0) picks[index] = {cell, probe.query, sqrtf(sigmoid(best) * sigmoid(centreness[cell]))};
}

// Lists each cell and query once, in any order, as a key that is greater for a better rank.
// `tally` starts as zeros: the number of keys, then a bit for each query and cell.
extern "C" __global__ void __launch_bounds__(THREADS)
merge_picks(const Pick* __restrict__ picks, int count, int cells, unsigned* tally, unsigned long long* keys) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  const Pick pick = picks[index];
  if (!(pick.score > SCORE_FLOOR)) return;
  const unsigned pair = (unsigned)pick.query * cells + pick.cell, bit = 1u << pair % 32;
  if (atomicOr(tally + 1 + pair / 32, bit) & bit) return;
  keys[atomicAdd(tally, 1u)] = (unsigned long long)__float_as_uint(pick.score) << 32 | ~pair;
}

// Sorts in one launch: a warp counts the keys that beat its own, and that is its rank.
extern "C" __global__ void __launch_bounds__(THREADS)
rank_candidates(const unsigned long long* __restrict__ keys, const unsigned* __restrict__ tally,
                const float* __restrict__ distances, int cells, int width, int height, Candidate* __restrict__ ranked) {
  const int index = blockIdx.x * (THREADS / WARP) + warp_index(), count = *tally;
  if (index >= count) return;
  const unsigned long long key = keys[index];
  int rank = 0;
#pragma unroll 8
  for (int other = lane_index(); other < count; other += WARP) rank += keys[other] > key;
  for (int step = WARP / 2; step; step /= 2) rank += __shfl_xor_sync(ALL_LANES, rank, step);
  if (lane_index() != 0 || rank >= MAX_CANDIDATES) return;

  const unsigned pair = ~(unsigned)key;
  const Pick pick = {(int)(pair % cells), (int)(pair / cells), __uint_as_float(key >> 32)};
  const Location at = locate(pick.cell, width, height);
  const float* reach = distances + 4 * pick.cell;
  ranked[rank] = {pick, at.x - reach[0] * at.stride, at.y - reach[1] * at.stride, at.x + reach[2] * at.stride,
                  at.y + reach[3] * at.stride};
}

__device__ inline bool can_coexist(const Candidate& a, const Candidate& b) {
  const float width = fmaxf(fminf(a.x1, b.x1) - fmaxf(a.x0, b.x0), 0);
  const float common = width * fmaxf(fminf(a.y1, b.y1) - fmaxf(a.y0, b.y0), 0);
  const float areas = (a.x1 - a.x0) * (a.y1 - a.y0) + (b.x1 - b.x0) * (b.y1 - b.y0);
  return a.pick.query != b.pick.query || common <= NMS_IOU * (areas - common);
}

// Greedy NMS in one block, with the candidates in registers and one barrier for each instance that is kept.
// It fills all MAX_INSTANCES places of `kept`.
extern "C" __global__ void __launch_bounds__(NMS_THREADS)
suppress(const Candidate* __restrict__ ranked, const unsigned* __restrict__ tally, Pick* __restrict__ kept) {
  constexpr int SHARE = (MAX_CANDIDATES + NMS_THREADS - 1) / NMS_THREADS;
  __shared__ int first_alive[MAX_INSTANCES];  // by round
  const int thread = threadIdx.x, count = min((int)*tally, MAX_CANDIDATES);
  for (int round = thread; round < MAX_INSTANCES; round += NMS_THREADS) first_alive[round] = count;

  Candidate own[SHARE] = {};
  bool alive[SHARE];
#pragma unroll
  for (int k = 0; k < SHARE; k++) {
    alive[k] = k * NMS_THREADS + thread < count;
    if (alive[k]) own[k] = ranked[k * NMS_THREADS + thread];
  }
  __syncthreads();

  int round = 0;
  for (; round < MAX_INSTANCES; round++) {
    int first = count;
#pragma unroll
    for (int k = SHARE - 1; k >= 0; k--) {
      const unsigned lanes = __ballot_sync(ALL_LANES, alive[k]);
      if (lanes) first = k * NMS_THREADS + warp_index() * WARP + __ffs(lanes) - 1;
    }
    if (lane_index() == 0 && first < count) atomicMin(first_alive + round, first);
    __syncthreads();

    const int rank = first_alive[round];
    if (rank == count) break;
    const Candidate best = ranked[rank];
    if (thread == 0) kept[round] = best.pick;
#pragma unroll
    for (int k = 0; k < SHARE; k++) {
      alive[k] = alive[k] && k * NMS_THREADS + thread != rank && can_coexist(own[k], best);
    }
  }
  for (int place = round + thread; place < MAX_INSTANCES; place += NMS_THREADS) kept[place] = {-1, 0, 0};
}
