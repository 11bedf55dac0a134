// Runs a grid one warp at a time, each up to its end or its block's next barrier. Each thread is a
// fiber, which gives way at every exchange.
// ucontext only starts the fibers: switching with it would cost a system call each time.
#include <ucontext.h>

struct Index { unsigned x; };
extern "C" { Index threadIdx, blockIdx, blockDim; }

namespace {

constexpr int LANES = 32, MOST_THREADS = 1024;
struct Fiber { void* registers[5]; };

Fiber scheduler, fibers[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][1 << 17];
unsigned long long offered[2][LANES];
unsigned started, turn, finished, waiting;
void (*kernel)(void**);
void** arguments;

[[gnu::noipa]] void resume(Fiber& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void switch_to(Fiber& from, Fiber& to) {
  if (!__builtin_setjmp(from.registers)) resume(to);
}

void run_lane() {
  for (;;) {
    switch_to(fibers[threadIdx.x], scheduler);
    kernel(arguments);
    ++finished;
  }
}

[[gnu::noipa]] void start_lane() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_flags = 0, .ss_size = sizeof stacks[0]};
  makecontext(&context, run_lane, 0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

// Returns false if the lanes do not all end, or all reach a barrier, at once.
bool run_warp(unsigned first) {
  const unsigned had_finished = finished, was_waiting = waiting;
  for (turn = 0; finished == had_finished && waiting == was_waiting; ++turn) {
    for (threadIdx.x = first; threadIdx.x < first + LANES; ++threadIdx.x) {
      switch_to(scheduler, fibers[threadIdx.x]);
    }
  }
  return finished == had_finished + LANES || waiting == was_waiting + LANES;
}

}  // namespace

extern "C" void __syncthreads() {
  ++waiting;
  switch_to(fibers[threadIdx.x], scheduler);
}

extern "C" unsigned long long warp_exchange(unsigned long long given, int apart) {
  const int side = turn % 2, lane = threadIdx.x % LANES;
  offered[side][lane] = given;
  switch_to(fibers[threadIdx.x], scheduler);
  return offered[side][lane ^ apart];
}

// Returns false if some threads ended while others waited for them.
extern "C" bool run_grid(void (*entry)(void**), void** values, unsigned grid, unsigned threads) {
  for (; started < threads; ++started) threadIdx.x = started, start_lane();
  kernel = entry, arguments = values, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x) {
    for (finished = 0; finished < threads;) {
      waiting = 0;
      for (unsigned first = 0; first < threads; first += LANES) {
        if (!run_warp(first) || (finished && waiting)) return started = 0;
      }
    }
  }
  return true;
}
