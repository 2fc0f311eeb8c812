// The CPU's Executor, whose contract is in core/executor.h. Each loop is divided into consecutive
// partitions, one for each thread, and partial sums are combined in partition order.
#pragma once

#include <vector>

#include "backends/cpu/radix_sort.h"
#include "backends/cpu/simd_math.h"

// Asserts that no iteration of the next loop reads what another writes. By itself, GCC vectorizes
// only loops that access a few arrays.
#if defined(__clang__) || defined(SURVEXT_SANITIZED)
#define SURVEXT_INDEPENDENT
#else
#define SURVEXT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace survext::SURVEXT_TARGET {

class Executor {
 public:
  static constexpr int kBatch = 32;
  static constexpr bool kHasFastPaths = true;

  Executor(const LaunchContext& context, int thread_count)
      : thread_count_(thread_count),
        disabled_fast_paths_(context.disabled_fast_paths),
        violation_flags_(context.violation_flags) {}

  bool is_enabled(FastPath path) const { return !(disabled_fast_paths_ & path); }
  int32_t* get_violation_flags() const { return violation_flags_; }
  int get_partition_count(int64_t work) const {
    return select_partition_count(work, thread_count_);
  }

  template <class Body>
  void parallel_for(int64_t count, int64_t cost, Body body) const {
    const int partition_count = get_partition_count(count * cost);
    run_partitions(partition_count, thread_count_, [=](int partition) {
      const Range range = get_partition_range(count, partition, partition_count);
      SURVEXT_INDEPENDENT
      for (int64_t i = range.begin; i < range.end; ++i) body(i);
    });
  }

  template <class Body>
  void parallel_for(int64_t count, Body body) const {
    parallel_for(count, 1, body);
  }

  template <class GetArgument, class Body>
  void parallel_for_exp(int64_t count, GetArgument get_argument, Body body) const {
    parallel_for_mapped(count, get_argument, kExp, body);
  }

  template <class GetArgument, class Body>
  void parallel_for_log(int64_t count, GetArgument get_argument, Body body) const {
    parallel_for_mapped(count, get_argument, kLog, body);
  }

  template <class T, class Load>
  T reduce(int64_t count, Load load) const {
    return reduce_partitions<T>(count, get_partition_count(count), load);
  }

  // Only on the CPU. `cost` is that of parallel_for.
  template <class T, class Load>
  T reduce(int64_t count, int64_t cost, Load load) const {
    return reduce_partitions<T>(count, get_partition_count(count * cost), load);
  }

  template <class T, class GetArgument, class Load>
  T reduce_log(int64_t count, GetArgument get_argument, Load load) const {
    const auto sum_batch = [=](int64_t batch) {
      T sum{};
      map_batch(batch, count, get_argument, kLog,
                [&](int64_t i, double value) { sum = sum + load(i, value); });
      return sum;
    };
    return reduce<T>(ceil_div(count, kMapBatchSize), kMapBatchCost, sum_batch);
  }

  // P threads divide the items into P + 1 chunks. In the first pass one thread scans chunk 0 while
  // the others sum chunks 1 to P - 1. In the second pass they scan chunks 1 to P.
  template <class T, class Load, class Store>
  T scan(int64_t count, Load load, Store store, int cost = 1) const {
    const int partition_count = get_partition_count(count);
    const int64_t first_size = partition_count > 1 ? count / (1 + partition_count * cost) : count;
    const auto get_chunk_range = [=](int chunk) {
      if (chunk == 0) return Range{0, first_size};
      const Range range = get_partition_range(count - first_size, chunk - 1, partition_count);
      return Range{first_size + range.begin, first_size + range.end};
    };
    // sums[k + 1] is first the sum of chunk k, and then the sum of chunks 0 to k.
    PartialSums<T> sums(partition_count + 1);
    const auto scan_chunk = [=, sums = sums.data()](int chunk) {
      return scan_range(get_chunk_range(chunk), sums[chunk].value, load, store);
    };
    run_partitions(partition_count, thread_count_, [=, sums = sums.data()](int chunk) {
      sums[chunk + 1].value =
          chunk == 0 ? scan_chunk(0) : scan_range(get_chunk_range(chunk), T{}, load, NoStore{});
    });
    if (partition_count == 1) return sums[1].value;
    for (int k = 2; k <= partition_count; ++k) sums[k].value = sums[k - 1].value + sums[k].value;
    T total;
    run_partitions(partition_count, thread_count_, [=, total = &total](int partition) {
      const T inclusive_sum = scan_chunk(partition + 1);
      if (partition == partition_count - 1) *total = inclusive_sum;
    });
    return total;
  }

  uint64_t* sort(uint64_t* keys, uint64_t* alternate_buffer, int64_t count, int low_bit,
                 int bit_count) const {
    return radix_sort(keys, alternate_buffer, count, low_bit, bit_count, thread_count_);
  }

 private:
  static constexpr int kMapBatchSize = 256, kMapBatchCost = 4 * kMapBatchSize;
  static constexpr auto kExp = [](Vector<double> x) { return math::exp(x); };
  static constexpr auto kLog = [](Vector<double> x) { return math::log(x); };

  // The wrapper puts the std::vector's code in this target's namespace even if T is a built-in
  // type, so that the linker cannot share it between instruction sets.
  template <class T>
  struct PartialSum {
    T value{};
  };

  // An array that is on the stack for a serial loop, which can be shorter than a call of malloc.
  template <class T>
  class PartialSums {
   public:
    explicit PartialSums(int count) : on_heap_(count > 2 ? count : 0) {}
    PartialSum<T>* data() { return on_heap_.empty() ? on_stack_ : on_heap_.data(); }
    PartialSum<T>& operator[](int index) { return data()[index]; }

   private:
    PartialSum<T> on_stack_[2];
    std::vector<PartialSum<T>> on_heap_;
  };

  struct NoStore {
    template <class T>
    void operator()(int64_t, const T&, const T&) const {}
  };

  template <class T, class Load>
  T reduce_partitions(int64_t count, int partition_count, Load load) const {
    PartialSums<T> sums(partition_count);
    run_partitions(partition_count, thread_count_, [=, sums = sums.data()](int partition) {
      sums[partition].value =
          scan_range(get_partition_range(count, partition, partition_count), T{}, load, NoStore{});
    });
    T total{};
    for (int k = 0; k < partition_count; ++k) total = total + sums[k].value;
    return total;
  }

  // Returns `carry` plus the sum of the range. Each block is also summed from 0, and the carry
  // advances by that sum. The rounding error then grows with the block size plus the number of
  // blocks, and not with their product.
  template <class T, class Load, class Store>
  static T scan_range(Range range, T carry, const Load& load, const Store& store) {
    constexpr int64_t kItemsPerBlock = 2048;
    for (int64_t begin = range.begin; begin < range.end; begin += kItemsPerBlock) {
      [[maybe_unused]] T block_sum{}, prefix = carry;
      const int64_t end = min(begin + kItemsPerBlock, range.end);
      if constexpr (std::is_same_v<Store, NoStore>) {
        SURVEXT_INDEPENDENT
        for (int64_t i = begin; i < end; ++i) block_sum = block_sum + load(i);
      } else {
        for (int64_t i = begin; i < end; ++i) {
          const T value = load(i);
          block_sum = block_sum + value;
          store(i, prefix, value);
          prefix = prefix + value;
        }
      }
      carry = carry + block_sum;
    }
    return carry;
  }

  // Calls body(i, map(get_argument(i))) for the items of one batch. `map` takes SIMD vectors.
  template <class GetArgument, class Map, class Body>
  static void map_batch(int64_t batch, int64_t count, const GetArgument& get_argument, Map map,
                        const Body& body) {
    alignas(64) double values[kMapBatchSize];
    const int64_t first = batch * kMapBatchSize;
    const int size = min<int64_t>(kMapBatchSize, count - first);
    for (int i = 0; i < size; ++i) values[i] = get_argument(first + i);
    for (int i = size; i % kLanes<double> != 0; ++i) values[i] = 1;
    for (int i = 0; i < size; i += kLanes<double>) store(values + i, map(load(values + i)));
    for (int i = 0; i < size; ++i) body(first + i, values[i]);
  }

  template <class GetArgument, class Map, class Body>
  void parallel_for_mapped(int64_t count, GetArgument get_argument, Map map, Body body) const {
    parallel_for(ceil_div(count, kMapBatchSize), kMapBatchCost,
                 [=](int64_t batch) { map_batch(batch, count, get_argument, map, body); });
  }

  int thread_count_;
  uint32_t disabled_fast_paths_;
  int32_t* violation_flags_;
};

}  // namespace survext::SURVEXT_TARGET
