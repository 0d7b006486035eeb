// Runs CUDA source on the CPU. Each CUDA thread is a fiber, and blocks run one after another.
//
// A warp runs as far as it can before the next one starts, and the order of warps, lanes and blocks is reversed on
// every other launch of a kernel. So a missing barrier gives a wrong answer. One that some threads skip is reported.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <tuple>
#include <vector>

#define __global__
#define __device__
#define __shared__ static __attribute__((section("shared")))
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

extern "C" char __start_shared[], __stop_shared[];  // from the linker

using std::max;
using std::min;

struct Index { unsigned x, y, z; };
inline Index threadIdx, blockIdx;

namespace emulator {

enum State { RUNNING, AT_WARP, AT_BLOCK, DONE };
struct Fiber { jmp_buf place; State state; unsigned offered, received; int source; };

constexpr int MOST_THREADS = 1024, STACK = 1 << 16, BALLOT = -1;
inline Fiber fibers[MOST_THREADS];
inline jmp_buf scheduler;
inline std::function<void()> body;
inline bool reversed;
inline int started;

inline unsigned wait(State state, unsigned offered = 0, int source = BALLOT) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.offered = offered, self.source = source;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
  return self.received;
}

inline void life() {
  for (;;) wait(DONE), body();
}

[[gnu::noinline]] inline void start(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = new char[STACK], context.uc_stack.ss_size = STACK;
  makecontext(&context, life, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

inline unsigned nth(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

inline int count(const Fiber* first, int threads, State state) {
  return std::count_if(first, first + threads, [=](const Fiber& fiber) { return fiber.state == state; });
}

inline bool run_warp(unsigned first) {
  for (Fiber* lanes = fibers + first;;) {
    for (int lane = 0; lane < 32; lane++) resume(first + nth(lane, 32));
    if (int waiting = count(lanes, 32, AT_WARP); waiting < 32) return waiting == 0;
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++) ballot |= unsigned(lanes[lane].offered != 0) << lane;
    for (Fiber* lane = lanes; lane < lanes + 32; lane++) {
      lane->received = lane->source == BALLOT ? ballot : lanes[lane->source].offered;
    }
  }
}

inline bool run_block(int threads) {
  std::fill(__start_shared, __stop_shared, -1);  // NaN, as a float
  for (;;) {
    for (int warp = 0; warp < threads / 32; warp++) {
      if (!run_warp(32 * nth(warp, threads / 32))) return false;
    }
    if (int waiting = count(fibers, threads, AT_BLOCK); waiting < threads) return waiting == 0;
    const bool any = std::any_of(fibers, fibers + threads, [](const Fiber& fiber) { return fiber.offered; });
    for (int thread = 0; thread < threads; thread++) fibers[thread].received = any;
  }
}

// Unpacks the parameters by the kernel's own signature, as the driver does. Returns what went wrong, if anything.
template <class... Parameters>
const char* launch(void (*kernel)(Parameters...), const unsigned* grid, int threads, const char* packed, size_t size) {
  static bool flip = false;
  size_t offset = 0;
  ((offset = (offset + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters) + sizeof(Parameters)), ...);
  if (offset != size) return "the parameters do not match the kernel's signature";
  std::tuple<Parameters...> arguments;
  offset = 0;
  auto read = [&](auto& argument) {
    offset = (offset + sizeof argument - 1) / sizeof argument * sizeof argument;
    std::memcpy(&argument, packed + offset, sizeof argument);
    offset += sizeof argument;
  };
  std::apply([&](auto&... each) { (read(each), ...); }, arguments);
  body = [&] { std::apply(kernel, arguments); };

  for (; started < threads; started++) start(started);
  reversed = flip = !flip;
  for (unsigned index = 0, blocks = grid[0] * grid[1] * grid[2]; index < blocks; index++) {
    const unsigned block = nth(index, blocks);
    blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
    if (!run_block(threads)) return "some threads wait at a barrier that others never reach";
  }
  return nullptr;
}

template <class To, class From>
To bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                               \
  extern "C" const char* launch_##name(const unsigned* grid, int threads, const char* packed, size_t size) { \
    return emulator::launch(name, grid, threads, packed, size);                                           \
  }

inline int __syncthreads_or(int vote) { return emulator::wait(emulator::AT_BLOCK, vote); }
inline void __syncthreads() { __syncthreads_or(0); }
inline unsigned __ballot_sync(unsigned, int vote) { return emulator::wait(emulator::AT_WARP, vote); }
template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::bits<T>(emulator::wait(emulator::AT_WARP, emulator::bits<unsigned>(value), lane));
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int bits) { return __shfl_sync(lanes, value, threadIdx.x % 32 ^ bits); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __float_as_uint(float value) { return emulator::bits<unsigned>(value); }
inline float __uint_as_float(unsigned value) { return emulator::bits<float>(value); }

template <class T> T atomicExch(T* place, T value) { return std::swap(*place, value), value; }
template <class T> T atomicAdd(T* place, T value) { return atomicExch(place, *place + value); }
template <class T> T atomicOr(T* place, T value) { return atomicExch(place, *place | value); }
template <class T> T atomicMax(T* place, T value) { return atomicExch(place, max(*place, value)); }
template <class T> T atomicMin(T* place, T value) { return atomicExch(place, min(*place, value)); }
