// The CPU's Device, whose contract is in core/executor.h. Every call completes before it returns.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "backends/cpu/executor.h"
#include "backends/cpu/strided_copy.h"
#include "core/views.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

class Device : public PoisonScope {
 public:
  explicit Device(const LaunchContext& context) : context_(context) {}

  int get_thread_count() const { return context_.thread_count; }

  void* allocate(int64_t bytes) const {
    void* memory = context_.allocate(context_.allocator, bytes);
    advise_huge_pages(memory, bytes);
    return memory;
  }

  // Page faults at every 4 KB of fresh memory cost more than the kernels that fill it.
  static void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes < (4 << 20)) return;
    const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
    const uintptr_t page_size = sysconf(_SC_PAGESIZE);
    const uintptr_t begin = (address + page_size - 1) / page_size * page_size;
    const uintptr_t end = (address + bytes) / page_size * page_size;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Failure is harmless.
#endif
  }

  template <class Stage>
  void run_stage(int64_t size, const Stage& stage) const {
    execute_stage(stage, get_stage_thread_count(size));
  }

  // A thread that takes whole problems never waits for another. But a few large problems would
  // leave threads idle, so then there is one worker, which runs each problem on all the threads.
  int get_worker_count(int64_t size, int64_t problem_count) const {
    constexpr int64_t kProblemOverhead = 32;  // In items.
    if (size >= kMinParallelStageSize && problem_count < 4 * get_thread_count()) return 1;
    const int64_t total_size = problem_count * (kProblemOverhead + size);
    return min<int64_t>(select_partition_count(4 * total_size, get_stage_thread_count(total_size)),
                        problem_count);
  }

  template <class Batch>
  void run_batch(int64_t size, int64_t problem_count, const Batch& batch) const {
    const int worker_count = get_worker_count(size, problem_count);
    const int threads_per_worker = worker_count > 1 ? 1 : get_stage_thread_count(size);
    run_partitions(worker_count, get_thread_count(), [&](int worker) {
      const Range problems = get_partition_range(problem_count, worker, worker_count);
      for (int64_t problem = problems.begin; problem < problems.end; ++problem) {
        execute_stage(batch.get_stage(problem, worker), threads_per_worker);
      }
    });
  }

  // A column of a wide row-major matrix touches one cache line for each row. Transposing pays once
  // those lines outgrow the L1 cache, except for bytes, whose lines serve 64 columns.
  MatrixView allocate_columns(const MatrixView& matrix) const {
    const int element_size = get_element_size(matrix.dtype);
    if (element_size < 2 || matrix.column_stride != 1 || matrix.column_count * element_size < 64 ||
        matrix.row_count < 128) {
      return matrix;
    }
    // The padding keeps the columns from mapping to the same cache sets.
    const int64_t column_stride = matrix.row_count | 16;
    void* const data = allocate(matrix.column_count * column_stride * element_size);
    return {data, matrix.row_count, matrix.column_count, 1, column_stride, matrix.dtype};
  }

  void copy_columns(const MatrixView& source, const MatrixView& destination) const {
    if (source.data == destination.data) return;
    const int element_size = get_element_size(source.dtype);
    if (element_size == 2) copy_matrix<uint16_t>(source, destination);
    else if (element_size == 4) copy_matrix<uint32_t>(source, destination);
    else copy_matrix<uint64_t>(source, destination);
  }

  // `work` is about the nanoseconds that a matrix kernel takes on one thread.
  int select_matrix_partition_count(int64_t work) const {
    return work < kMinParallelWork ? 1 : select_partition_count(work, get_thread_count());
  }

 private:
  // Calls of less than about 100 microseconds run on one thread. When other processes share the
  // cores, each parallel region can wait milliseconds for the scheduler.
  static constexpr int64_t kMinParallelStageSize = 1 << 14, kMinParallelWork = 100'000;

  int get_stage_thread_count(int64_t size) const {
    return size < kMinParallelStageSize ? 1 : get_thread_count();
  }

  // Not inlined, so that run_stage and run_batch share one copy of the stage.
  template <class Stage>
  __attribute__((noinline)) void execute_stage(const Stage& stage, int thread_count) const {
    Executor executor(context_, thread_count);
    stage(executor);
  }

  template <class T>
  void copy_matrix(const MatrixView& source, const MatrixView& destination) const {
    constexpr int64_t kBlockRows = 64;
    const auto copy_block = [=](int64_t block) {
      const int64_t row = block * kBlockRows;
      copy_strided(get_row_pointer<T>(source, row), source.column_stride, source.row_stride,
                   get_row_pointer<T>(destination, row), destination.column_stride,
                   destination.row_stride, source.column_count,
                   min(kBlockRows, source.row_count - row));
    };
    const int64_t work = source.row_count * source.column_count;
    Executor(context_, select_matrix_partition_count(work) > 1 ? get_thread_count() : 1)
        .parallel_for(ceil_div(source.row_count, kBlockRows), kBlockRows * source.column_count,
                      copy_block);
  }

  LaunchContext context_;
};

}  // namespace survext::SURVEXT_TARGET
