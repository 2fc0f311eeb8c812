// Divides work into partitions, and runs them on OpenMP threads. A result depends on the number of
// partitions, and never on the order in which the threads run.
#pragma once

#include "backends/cpu/openmp.h"
#include "core/math.h"

namespace survext::SURVEXT_TARGET {

constexpr int kMaxPartitions = 256;

// `work` is about the nanoseconds on one thread. A partition must be worth waking a thread for.
inline int select_partition_count(int64_t work, int thread_count) {
  constexpr int64_t kMinWorkPerPartition = 8192;
  return max<int64_t>(1,
                      min<int64_t>(work / kMinWorkPerPartition, min(thread_count, kMaxPartitions)));
}

// Each partition runs its own copy of `body`, with everything inlined. The compiler then knows that
// no store can change what the body captured, and keeps it in registers.
template <class Body>
#ifndef SURVEXT_SANITIZED
__attribute__((noinline, flatten))
#endif
void run_partition(const Body& shared_body, int partition) {
  const Body body = shared_body;
  body(partition);
}

// Calls body(partition) for each partition. The parallel region always has `thread_count` threads,
// as torch's do, because libgomp terminates the threads that a smaller region does not use.
template <class Body>
void run_partitions(int partition_count, int thread_count, const Body& body) {
  if (partition_count == 1) return run_partition(body, 0);
  const auto task = [](const void* shared_body, int partition) {
    run_partition(*static_cast<const Body*>(shared_body), partition);
  };
  run_openmp_tasks(partition_count, thread_count, task, &body);
}

}  // namespace survext::SURVEXT_TARGET
