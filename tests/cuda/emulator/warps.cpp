// Runs a grid one warp at a time. Each lane is a fiber, which gives way at every exchange.
// ucontext only starts the fibers: switching with it would cost a system call each time.
#include <ucontext.h>

struct Index { unsigned x; };
extern "C" { Index threadIdx, blockIdx, blockDim; }

namespace {

constexpr int LANES = 32;
struct Fiber { void* registers[5]; };

Fiber scheduler, fibers[LANES];
alignas(64) char stacks[LANES][1 << 18];
unsigned long long offered[2][LANES];
int lane, turn, finished;
bool started;
void (*kernel)(void**);
void** arguments;

[[gnu::noipa]] void resume(Fiber& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void switch_to(Fiber& from, Fiber& to) {
  if (!__builtin_setjmp(from.registers)) resume(to);
}

void run_lane() {
  for (;;) {
    switch_to(fibers[lane], scheduler);
    kernel(arguments);
    ++finished;
  }
}

[[gnu::noipa]] void start_lane() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[lane], .ss_flags = 0, .ss_size = sizeof stacks[lane]};
  makecontext(&context, run_lane, 0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

}  // namespace

extern "C" unsigned long long warp_exchange(unsigned long long given, int apart) {
  const int side = turn % 2;
  offered[side][lane] = given;
  switch_to(fibers[lane], scheduler);
  return offered[side][lane ^ apart];
}

// Returns false if some lanes of a warp ended while others waited for them.
extern "C" bool run_grid(void (*entry)(void**), void** values, unsigned grid, unsigned threads) {
  for (lane = 0; !started && lane < LANES; ++lane) start_lane();
  started = true;
  kernel = entry, arguments = values, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x) {
    for (unsigned first = 0; first < threads; first += LANES) {
      for (finished = turn = 0; finished == 0; ++turn) {
        for (lane = 0; lane < LANES; ++lane) {
          threadIdx.x = first + lane;
          switch_to(scheduler, fibers[lane]);
        }
      }
      if (finished != LANES) return started = false;
    }
  }
  return true;
}
