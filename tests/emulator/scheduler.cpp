// Runs a grid's threads as fibers. Each warp runs as far ahead of the others as the barriers let it, which is
// the schedule most likely to expose a missing one. This file is never sanitised: it switches stacks.
#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

Dim threadIdx, blockIdx;

namespace {

constexpr int kMaxThreads = 256, kWarpSize = 32, kStackBytes = 1 << 17;
enum Wait { kReady, kForWarp, kForBlock, kDone };

struct Fiber {
  void* resume[5];
  Wait wait;
  unsigned long long offered, received;
  int distance;
} fibers[kMaxThreads];

alignas(64) char stacks[kMaxThreads][kStackBytes];
void* scheduler[5];
void (*entry)(const void*);
const void* parameters;
const char* fault;

[[noreturn]] __attribute__((noinline, noipa)) void jump(void** target) { __builtin_longjmp(target, 1); }

__attribute__((noinline, noipa)) void switch_to(void** own, void** other) {
  if (!__builtin_setjmp(own)) jump(other);
}

void pause(Wait wait) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.wait = wait;
  switch_to(fiber.resume, scheduler);
}

void fiber_main() {
  for (;;) {
    pause(kDone);
    entry(parameters);
  }
}

// makecontext gives each fiber its stack. Later switches avoid swapcontext, which makes a system call.
__attribute__((noinline, noipa)) void create_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

std::vector<int> arranged(int count, int order) {
  static std::mt19937 random;
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == 1) std::reverse(numbers.begin(), numbers.end());
  if (order > 1) {
    random.seed(order);
    std::shuffle(numbers.begin(), numbers.end(), random);
  }
  return numbers;
}

int count_waiting(const Fiber* first, int count, Wait wait) {
  return std::count_if(first, first + count, [&](const Fiber& fiber) { return fiber.wait == wait; });
}

void run_warp(int warp, const std::vector<int>& lanes) {
  Fiber* members = fibers + warp * kWarpSize;
  for (;;) {
    for (int lane : lanes) {
      threadIdx.x = warp * kWarpSize + lane;
      if (members[lane].wait == kReady) switch_to(scheduler, members[lane].resume);
    }
    const int waiting = count_waiting(members, kWarpSize, kForWarp);
    if (waiting == 0 || fault) return;
    if (waiting < kWarpSize) fault = "only part of a warp reached a shuffle";
    for (int lane = 0; lane < kWarpSize; ++lane) {
      members[lane].received = members[lane ^ members[lane].distance].offered;
      if (members[lane].wait == kForWarp) members[lane].wait = kReady;
    }
  }
}

void run_block(int threads, const std::vector<int>& warps, const std::vector<int>& lanes) {
  for (int thread = 0; thread < threads; ++thread) fibers[thread].wait = kReady;
  for (;;) {
    for (int warp : warps) run_warp(warp, lanes);
    const int waiting = count_waiting(fibers, threads, kForBlock);
    if (waiting == 0 || fault) return;
    if (waiting < threads) fault = "only part of a thread block reached a barrier";
    for (int thread = 0; thread < threads; ++thread) {
      if (fibers[thread].wait == kForBlock) fibers[thread].wait = kReady;
    }
  }
}

}  // namespace

void emulator::wait_for_block() { pause(kForBlock); }

unsigned long long emulator::exchange(unsigned long long word, int distance) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = word;
  fiber.distance = distance;
  pause(kForWarp);
  return fiber.received;
}

float emulator::from_half(unsigned short half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float finite = (exponent ? fraction + 1024 : 2 * fraction) * 0x1p-25f * (1ll << exponent);
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return half >> 15 ? -size : size;
}

unsigned short emulator::to_half(float x, bool nearest) {
  const int sign = std::signbit(x) << 15;
  if (!std::isfinite(x)) return std::isnan(x) ? 0x7fff : sign | 0x7c00;
  const int exponent = std::max(std::ilogb(x), -14);
  const float units = std::ldexp(std::fabs(x), 10 - exponent);
  const int size = ((exponent + 14) << 10) + int(nearest ? std::rint(units) : units);
  return sign | std::min(size, nearest ? 0x7c00 : 0x7bff);
}

// Takes the place of the sanitiser's own handler, so that a test can catch the fault.
extern "C" EXPORTED void report_misalignment(void*, void*) {
  fault = "a misaligned access";
  pause(kDone);
}

// Order 0 is ascending, 1 descending, and any other the seed of a shuffle. Returns a fault, or null.
extern "C" EXPORTED const char* run_grid(void (*kernel)(const void*), const void* args, int grid, int threads,
                                         int order) {
  if (!entry || fault) {  // a fault leaves threads in the middle of a kernel
    for (threadIdx.x = 0; threadIdx.x < kMaxThreads; ++threadIdx.x) create_fiber();
  }
  entry = kernel, parameters = args, fault = nullptr;
  const std::vector<int> warps = arranged(threads / kWarpSize, order), lanes = arranged(kWarpSize, order);
  for (int block : arranged(grid, order)) {
    blockIdx.x = block;
    if (!fault) run_block(threads, warps, lanes);
  }
  return fault;
}
