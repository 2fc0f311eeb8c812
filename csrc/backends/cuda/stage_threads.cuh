// The thread groups that can run a stage. A group's `synchronize` is a barrier for all of its
// threads, after which their writes are visible to each other.
#pragma once

#include <cooperative_groups.h>

#include "backends/cuda/tuning.cuh"
#include "backends/cuda/warp.cuh"

namespace survext::SURVEXT_TARGET {

constexpr int kStageThreads = tuning::kStageThreads, kStageWarps = kStageThreads / kWarpSize;

// Either one block, or all the blocks of a cooperative launch. That has at most one block per SM,
// so its blocks are all resident and can wait for each other.
struct CooperativeBlocks {
  uint32_t block_index, block_count;

  SURVEXT_INLINE uint32_t get_thread_index() const {
    return block_index * kStageThreads + threadIdx.x;
  }

  SURVEXT_INLINE uint32_t get_thread_count() const { return block_count * kStageThreads; }

  SURVEXT_INLINE void synchronize() const {
    if (block_count == 1) __syncthreads();
    else cooperative_groups::this_grid().sync();
  }
};

// One warp, for a small problem of a batch. It uses no shared memory.
struct SingleWarp {
  static SURVEXT_INLINE uint32_t get_thread_index() { return get_lane_index(); }
  static SURVEXT_INLINE uint32_t get_thread_count() { return kWarpSize; }
  static SURVEXT_INLINE void synchronize() { __syncwarp(); }
};

}  // namespace survext::SURVEXT_TARGET
