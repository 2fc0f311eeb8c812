// Every constant of the CUDA kernels that affects speed and not correctness.
//
// A normal build uses candidate 0. A build with SURVEXT_CUDA_TUNING=ON compiles the kernels once
// for each candidate, and the environment variable SURVEXT_CUDA_CANDIDATE then selects one at run
// time. bench/gpu_suite.py times each kernel under each candidate.
#pragma once

#ifndef SURVEXT_CUDA_CANDIDATE
#define SURVEXT_CUDA_CANDIDATE 0
#endif

namespace survext::SURVEXT_TARGET::tuning {

constexpr int select(int value_0, int value_1, int value_2, int value_3) {
  const int values[] = {value_0, value_1, value_2, value_3};
  return values[SURVEXT_CUDA_CANDIDATE];
}

// Stages. With 512 threads per block a thread may use 128 registers, and with 1024 it may use 64.
constexpr int kStageThreads = select(512, 1024, 512, 1024);
constexpr int kMaxSingleBlockSize = select(2048, 8192, 4096, 1024);  // In items.
constexpr int kMaxSingleWarpSize = select(256, 128, 512, 64);        // For a problem of a batch.
constexpr int kScanItemsPerThread = select(4, 2, 8, 4);
constexpr int kSortKeysPerThread = select(8, 3, 6, 2);  // The tile must fit in shared memory.
constexpr int kStageLoopUnroll = select(1, 1, 4, 2);

// Matrix kernels. With 256 threads per block, 2, 3 and 4 blocks per SM allow 128, 80 and 64
// registers per thread. "In flight" counts the loads that a thread issues before it uses the first.
constexpr int kMinBlocksPerSm = select(3, 4, 2, 4);
constexpr int kGradientElementsInFlight = select(16, 8, 32, 16);
constexpr int kGradientBlocksPerSm = select(16, 32, 8, 16);  // In the launch grid.
constexpr int kSquareMaxPartitions = select(32, 64, 16, 32);
constexpr int kGridRowsInFlight = select(4, 2, 8, 4);
constexpr int kLikelihoodVectorsInFlight = select(4, 2, 8, 4);
constexpr int kLikelihoodVectorsPerLane = select(4, 2, 8, 2);  // Sets the threads per row.
constexpr int kLikelihoodBlocksPerSm = select(24, 48, 8, 24);  // In the launch grid.
constexpr int kCurveColumnsPerLane = select(8, 4, 16, 2);      // Sets the threads per row.

}  // namespace survext::SURVEXT_TARGET::tuning
