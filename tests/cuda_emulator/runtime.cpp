// Runs a kernel's threads as fibers, on one host thread.
//
// Each lane, warp and block runs until its next barrier before another starts, in an order that is
// randomized at every barrier, so a missing barrier gives a wrong result. Shared memory is
// initialized to 0xff bytes. The process aborts if threads reach different kinds of barrier.

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

constexpr size_t kSharedLimit = 48 * 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
uint4 survext_shared_memory[kSharedLimit / sizeof(uint4)];

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 * 1024;

// A ucontext switch makes a system call, so it is used only to start a fiber. Later switches use
// __builtin_longjmp.
struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  void* jump_buffer[5];
  bool started = false;
  Barrier barrier;
  int buffer_index = 0;
};

std::deque<Fiber> fibers;
Fiber* running;
void* scheduler[5];
const std::function<void()>* thread_body;
std::minstd_rand random;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s\n", message);
  std::abort();
}

[[noreturn]] __attribute__((noinline)) void jump_to(void** jump_buffer) {
  __builtin_longjmp(jump_buffer, 1);
}

void run_fiber() {
  for (;;) {
    (*thread_body)();
    running->buffer_index = 0;
    wait_at_barrier(Barrier::exit);
  }
}

__attribute__((noinline)) void start_fiber(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_fiber, 0);
  fiber.started = true;
  setcontext(&context);
}

__attribute__((noinline)) Barrier resume_fiber(Fiber& fiber) {
  running = &fiber;
  if (__builtin_setjmp(scheduler) == 0) {
    if (running->started) jump_to(running->jump_buffer);
    start_fiber(*running);
  }
  return running->barrier;
}

// Runs the lanes of a warp, the warps of a block or the blocks of a grid until they reach a barrier
// other than `group_barrier`, and returns that barrier.
template <class Run>
Barrier run_group(unsigned member_count, Barrier group_barrier, Run run) {
  for (;;) {
    const unsigned first = random() % member_count, stride = random() % 2 ? 1 : member_count - 1;
    const Barrier kind = run(first);
    for (unsigned i = 1, member = first; i < member_count; ++i) {
      member += member + stride < member_count ? stride : stride - member_count;
      if (run(member) != kind) fail("thread_count diverge at a barrier");
    }
    if (kind != group_barrier) return kind;
  }
}

Barrier run_block(unsigned block, unsigned thread_count, size_t first_fiber,
                  std::vector<char>& shared) {
  blockIdx.x = block;
  std::copy(shared.begin(), shared.end(), reinterpret_cast<char*>(survext_shared_memory));
  const Barrier kind = run_group(thread_count / 32, Barrier::block, [&](unsigned warp) {
    return run_group(32, Barrier::warp, [&](unsigned lane) {
      threadIdx.x = warp * 32 + lane;
      return resume_fiber(fibers[first_fiber + threadIdx.x]);
    });
  });
  std::copy_n(reinterpret_cast<char*>(survext_shared_memory), shared.size(), shared.begin());
  return kind;
}

}  // namespace

__attribute__((noinline)) void wait_at_barrier(Barrier kind) {
  running->barrier = kind;
  if (__builtin_setjmp(running->jump_buffer) == 0) jump_to(scheduler);
}

// Double-buffered, because a lane may write its next value before all lanes have read this one.
const uint32_t* exchange(unsigned mask, uint32_t value) {
  static uint32_t values[2][32];
  if (mask != 0xffffffffu) fail("a shuffle or a vote needs the full mask");
  uint32_t* row = values[running->buffer_index ^= 1];
  row[threadIdx.x % 32] = value;
  wait_at_barrier(Barrier::warp);
  return row;
}

int get_sm_count() {
  const char* count = std::getenv("SURVEXT_EMULATOR_SM_COUNT");
  return count ? std::atoi(count) : 3;
}

static int launch_count = 0;

// Tests call this through ctypes.
extern "C" __attribute__((visibility("default"))) int survext_get_launch_count() {
  return launch_count;
}

bool launch(unsigned block_count, unsigned thread_count, size_t shared_bytes, bool cooperative,
            const std::function<void()>& thread) {
  if (block_count == 0 || thread_count > 1024 || thread_count % 32 != 0 ||
      shared_bytes > kSharedLimit ||
      (cooperative && block_count > static_cast<unsigned>(get_sm_count()))) {
    return false;
  }
  static std::mutex launch_mutex;
  const std::lock_guard lock(launch_mutex);
  ++launch_count;
  gridDim.x = block_count;
  blockDim.x = thread_count;
  thread_body = &thread;
  fibers.resize(std::max<size_t>(fibers.size(), thread_count * (cooperative ? block_count : 1)));
  __asan_poison_memory_region(survext_shared_memory, kSharedLimit);
  __asan_unpoison_memory_region(survext_shared_memory, shared_bytes);

  const std::vector<char> initial_shared(shared_bytes, -1);
  if (cooperative) {
    std::vector<std::vector<char>> shared(block_count, initial_shared);
    run_group(block_count, Barrier::grid, [&](unsigned block) {
      return run_block(block, thread_count, block * thread_count, shared[block]);
    });
    return true;
  }
  std::vector<unsigned> order(block_count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (const unsigned block : order) {
    std::vector<char> shared = initial_shared;
    if (run_block(block, thread_count, 0, shared) != Barrier::exit)
      fail("a grid barrier needs a cooperative launch");
  }
  return true;
}

}  // namespace emulator
