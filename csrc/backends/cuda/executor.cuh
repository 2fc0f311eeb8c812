// The Executor of core/executor.h, for the threads of one CUDA kernel.
//
// A whole stage is one launch, because small batches are bound by the number of launches. Every
// thread constructs an Executor and makes the same calls, each of which ends in a barrier. Values
// are added in an order that depends only on the item count and the thread group's size.
#pragma once

#include "backends/cuda/radix_sort.cuh"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

union StageSharedMemory {
  ValueStorage warp_values[kStageWarps];
  SortPass::Shared sort;
};

// Global memory through which CooperativeBlocks exchange values. A single block needs none.
struct BlockExchange {
  ValueStorage* block_totals = nullptr;  // (2, blocks)
  uint32_t* digit_counts = nullptr;      // (blocks, digits)

  BlockExchange() = default;
  BlockExchange(Arena& arena, int block_count)
      : block_totals(arena.allocate<ValueStorage>(2 * block_count)),
        digit_counts(arena.allocate<uint32_t>(block_count * SortPass::kDigitCount)) {}
};

// ThreadGroup is CooperativeBlocks or SingleWarp.
template <class ThreadGroup>
class Executor {
 public:
  static constexpr int kBatch = 1;
  static constexpr bool kHasFastPaths = false;

  SURVEXT_INLINE Executor(ThreadGroup threads, const BlockExchange& exchange,
                          int32_t* violation_flags)
      : threads_(threads), exchange_(exchange), violation_flags_(violation_flags) {}

  static SURVEXT_INLINE bool is_enabled(FastPath) { return false; }
  SURVEXT_INLINE int32_t* get_violation_flags() const { return violation_flags_; }

  template <class Body>
  SURVEXT_INLINE void parallel_for(int64_t count, Body body) {
    if (count == 0) return;
    run_grid_stride_loop(count, body);
    threads_.synchronize();
  }

  template <class Body>
  SURVEXT_INLINE void parallel_for(int64_t count, int64_t /* cost */, Body body) {
    parallel_for(count, body);
  }

  template <class GetArgument, class Body>
  SURVEXT_INLINE void parallel_for_exp(int64_t count, GetArgument get_argument, Body body) {
    parallel_for(count, [&](int64_t i) { body(i, exp(get_argument(i))); });
  }

  template <class GetArgument, class Body>
  SURVEXT_INLINE void parallel_for_log(int64_t count, GetArgument get_argument, Body body) {
    parallel_for(count, [&](int64_t i) { body(i, log(get_argument(i))); });
  }

  template <class T, class Load>
  SURVEXT_INLINE T reduce(int64_t count, Load load) {
    T sum{};
    run_grid_stride_loop(count, [&](int64_t i) { sum = sum + load(i); });
    sum = warp_reduce(sum);
    if constexpr (kIsOneWarp) threads_.synchronize();
    else sum = scan_warps(sum).total;
    return sum;
  }

  template <class T, class GetArgument, class Load>
  SURVEXT_INLINE T reduce_log(int64_t count, GetArgument get_argument, Load load) {
    return reduce<T>(count, [&](int64_t i) { return load(i, log(get_argument(i))); });
  }

  // Each warp takes a consecutive range of the items. Pass 0 sums the range, and pass 1 scans it
  // from the sum of the preceding ranges. A lane takes kItems consecutive items at a time, so that
  // their loads overlap and one warp scan serves them all. A thread group of one warp skips pass 0.
  template <class T, class Load, class Store>
  SURVEXT_INLINE T scan(int64_t count, Load load, Store store, int /* cost */ = 1) {
    constexpr int kItems = tuning::kScanItemsPerThread / (sizeof(T) > 24 ? 2 : 1);
    constexpr int kTileSize = kItems * kWarpSize;
    const uint32_t item_count = count, thread_count = threads_.get_thread_count();
    const uint32_t items_per_warp =
        (item_count + kItems * thread_count - 1) / (kItems * thread_count) * kTileSize;
    const uint32_t begin = threads_.get_thread_index() / kWarpSize * items_per_warp;
    ScanResult<T> carry{};
#pragma unroll 1
    for (int pass = kIsOneWarp; pass < 2; ++pass) {
#pragma unroll 1
      for (uint32_t tile = begin; tile < min(begin + items_per_warp, item_count);
           tile += kTileSize) {
        const uint32_t first = tile + kItems * get_lane_index();
        T values[kItems], lane_sum{};
        SURVEXT_UNROLL
        for (int j = 0; j < kItems; ++j) values[j] = first + j < item_count ? load(first + j) : T{};
        SURVEXT_UNROLL
        for (int j = 0; j < kItems; ++j) lane_sum = j == 0 ? values[0] : lane_sum + values[j];
        const ScanResult<T> lanes = warp_exclusive_scan(lane_sum);
        T exclusive_prefix = carry.exclusive_prefix + lanes.exclusive_prefix;
        carry.exclusive_prefix = carry.exclusive_prefix + lanes.total;
        if (pass == 0) continue;
        SURVEXT_UNROLL
        for (int j = 0; j < kItems; ++j) {
          if (first + j < item_count) store(first + j, exclusive_prefix, values[j]);
          exclusive_prefix = exclusive_prefix + values[j];
        }
      }
      if constexpr (kIsOneWarp) carry.total = carry.exclusive_prefix;
      else if (pass == 0) carry = scan_warps(carry.exclusive_prefix);
    }
    threads_.synchronize();
    return carry.total;
  }

  SURVEXT_INLINE uint64_t* sort(uint64_t* keys, uint64_t* alternate_buffer, int64_t count,
                                int low_bit, int bit_count) {
    if constexpr (kIsOneWarp) {
      sort_by_rank(keys, alternate_buffer, count, low_bit, bit_count);
      return alternate_buffer;
    } else {
      constexpr int kDigitBits = SortPass::kDigitBits;
#pragma unroll 1
      for (int shift = low_bit; shift < low_bit + bit_count; shift += kDigitBits) {
        const SortPass pass(threads_, shift, min(kDigitBits, low_bit + bit_count - shift));
        pass(keys, alternate_buffer, count, exchange_.digit_counts);
        uint64_t* const sorted_keys = alternate_buffer;
        alternate_buffer = keys;
        keys = sorted_keys;
      }
      return keys;
    }
  }

 private:
  static constexpr bool kIsOneWarp = std::is_same_v<ThreadGroup, SingleWarp>;

  template <class Body>
  SURVEXT_INLINE void run_grid_stride_loop(int64_t count, const Body& body) const {
#pragma unroll tuning::kStageLoopUnroll
    for (int64_t i = threads_.get_thread_index(); i < count; i += threads_.get_thread_count())
      body(i);
  }

  // Scans one value per warp across all blocks. It is also a barrier for the stage.
  template <class T>
  SURVEXT_INLINE ScanResult<T> scan_warps(const T& warp_value) {
    const uint32_t block_index = threads_.block_index, block_count = threads_.block_count;
    const ScanResult<T> block =
        block_exclusive_scan(warp_value, get_shared_memory<StageSharedMemory>().warp_values);
    if (block_count == 1) return block;
    // Double buffering: a block may write its next total before the others have read this one.
    ValueStorage* block_totals = exchange_.block_totals + (buffer_index_ ^= 1) * block_count;
    if (threadIdx.x == 0) block_totals[block_index].as<T>() = block.total;
    threads_.synchronize();
    const uint32_t blocks_per_lane = (block_count + kWarpSize - 1) / kWarpSize;
    const uint32_t begin = get_lane_index() * blocks_per_lane;
    T prefix_in_lane{}, lane_sum{};
    for (uint32_t b = begin; b < min(begin + blocks_per_lane, block_count); ++b) {
      if (b == block_index) prefix_in_lane = lane_sum;
      lane_sum = lane_sum + block_totals[b].as<T>();
    }
    const ScanResult<T> lanes = warp_exclusive_scan(lane_sum);
    const T block_prefix =
        shuffle(lanes.exclusive_prefix + prefix_in_lane, block_index / blocks_per_lane);
    return {block_prefix + block.exclusive_prefix, lanes.total};
  }

  ThreadGroup threads_;
  BlockExchange exchange_;
  int32_t* violation_flags_;
  int buffer_index_ = 0;
};

}  // namespace survext::SURVEXT_TARGET
