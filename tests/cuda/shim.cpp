// Runs a kernel's blocks one after another, and a block's threads as fibres that switch only at a
// barrier or a shuffle. A missing barrier then shows in one of the two orders.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "shim.h"

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {
enum Fault { NONE, DIVERGED, PARTIAL_MASK };
const int MOST_THREADS = 1024, STACK = 1 << 20, FINISHED = 0;
jmp_buf scheduler, fibres[MOST_THREADS];
int started, waiting_at[MOST_THREADS], shuffles[MOST_THREADS], fault;
unsigned long long offered[2][MOST_THREADS];
void (*kernel)(void**);
void** arguments;

// swapcontext makes a system call, so ucontext only starts a fibre, and jumps do the switching.
void wait_at(int line) {
  waiting_at[threadIdx.x] = line;
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

void fibre() {
  for (;;) { wait_at(FINISHED); kernel(arguments); }
}

void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK);
  context.uc_stack.ss_size = STACK;
  makecontext(&context, fibre, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread], 1);
}

// A shuffle waits at a negative line, and only for its own warp.
void run_warp(int first, bool backwards) {
  do {
    for (int i = 0; i < 32; ++i) resume(first + (backwards ? 31 - i : i));
    for (int i = 1; i < 32; ++i)
      if (waiting_at[first + i] != waiting_at[first]) fault = DIVERGED;
  } while (waiting_at[first] < 0 && !fault);
}
}  // namespace

void shim_barrier(int line) { wait_at(line); }

unsigned long long shim_shuffle_down(unsigned mask, unsigned long long bits, int offset, int line) {
  if (mask != 0xffffffffu) fault = PARTIAL_MASK;
  unsigned long long* lanes = offered[shuffles[threadIdx.x]++ & 1];
  lanes[threadIdx.x] = bits;
  wait_at(-line);
  return threadIdx.x % 32 + offset < 32 ? lanes[threadIdx.x + offset] : bits;
}

extern "C" int shim_launch(void (*entry)(void**), void** given, int blocks, int threads, int backwards) {
  kernel = entry, arguments = given, gridDim.x = blocks, blockDim.x = threads, fault = NONE;
  while (started < threads) start(started++);
  for (int i = 0; i < threads; ++i) shuffles[i] = 0;
  for (int block = 0; block < blocks && !fault; ++block) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    do {
      for (int i = 0; i < threads; i += 32) run_warp(backwards ? threads - 32 - i : i, backwards);
      for (int i = 0; i < threads; i += 32)
        if (waiting_at[i] != waiting_at[0] && !fault) fault = DIVERGED;
    } while (waiting_at[0] != FINISHED && !fault);
  }
  if (fault) started = 0;  // The fibres are left in mid-kernel.
  return fault;
}
