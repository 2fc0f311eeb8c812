// The contract between the algorithms and a backend. backends/cpu and backends/cuda implement it.
//
// An entry point is a host function. It constructs a Device from the LaunchContext and runs a
// sequence of stages and matrix kernels on it.
//
// A stage is O(n) work, written once for all backends: a struct of views with the member
// `template <class Executor> void operator()(Executor&) const`. On CUDA a stage is one kernel
// launch in which every thread runs the whole of operator(), so a stage may write memory only in
// the callbacks that it passes to the executor. A matrix kernel reads or writes an (n, K) matrix,
// and is written for each backend, in the operator's cpu.cpp and cuda.cu.
//
// Device:
//   run_stage(size, stage)             Runs a stage whose longest loop has about `size` items.
//   run_batch(size, problem_count, batch)
//       Runs batch.get_stage(problem, worker), of type Batch::Stage, for each of the independent
//       problems. On CUDA this is one launch. Stages with the same `worker` never overlap in time,
//       so they can share scratch memory.
//   get_worker_count(size, problem_count)
//       The number of values that `worker` takes; at most problem_count.
//   allocate_columns(matrix)
//       Returns scratch with the shape of `matrix` and contiguous columns, or `matrix` itself if
//       the device accesses its columns efficiently.
//   copy_columns(source, destination)  Copies between a matrix and its allocate_columns().
//   allocate(bytes)                    Scratch memory; use it through core/workspace.h.
//   advise_huge_pages(memory, bytes)   A hint that fresh memory is about to be filled.
//
// Executor. Each call returns when its writes are visible to all threads, and gives the same bits
// on every run with the same number of threads. `T{}` must be the identity of `+`.
//   parallel_for(n, [cost,] body)
//       Calls body(i) for each i < n, in any order. `cost` is about the nanoseconds for one item.
//   parallel_for_exp(n, get_argument, body), parallel_for_log(n, get_argument, body)
//       Call body(i, exp(get_argument(i))), or the same with log. The CPU uses SIMD for them.
//   reduce<T>(n, load)
//       Returns the sum of load(i); `+` must commute. load(i) runs once, and may write item i.
//   reduce_log<T>(n, get_argument, load)
//       Returns the sum of load(i, log(get_argument(i))). Both callbacks run once for each i.
//   scan<T>(n, load, store[, cost])
//       Calls store(i, sum of the items before i, load(i)), and returns the sum of all items.
//       load(i) may run twice, and store(i) may overwrite item i but no other. `cost` is the time
//       of a load and a store divided by the time of a load.
//   sort(keys, alternate_buffer, n, low_bit, bit_count)
//       Stable sort of uint64 keys on a range of bits. Returns the array that holds the result.
//   get_violation_flags()
//       LaunchContext::violation_flags.
//   kBatch
//       The number of independent items that one thread should process in lockstep.
//   kHasFastPaths
//       True on the CPU, where loops are worth specializing and each thread can have its own table.
//       Only then may a stage call is_enabled(FastPath), or get_partition_count(n), which returns
//       the number of threads that a loop of n items uses.
#pragma once

#include "core/platform.h"

namespace survext::SURVEXT_TARGET {

class Device;

}  // namespace survext::SURVEXT_TARGET
