// One pass of a stable least-significant-digit radix sort of uint64 keys, run by all the threads of
// a stage. The pass orders the keys by one digit of at most 8 bits, and keeps equal digits in
// order.
//
// Each block takes a consecutive range of the keys. It builds a histogram of their digits, and
// combines it with the other blocks' histograms to find where its keys go. It then sorts one tile
// at a time in shared memory, so that its writes to global memory are coalesced.
//
// Thread d, for d < kDigitCount, is the owner of digit d, and holds that digit's running position.
#pragma once

#include "backends/cuda/stage_threads.cuh"

namespace survext::SURVEXT_TARGET {

class SortPass {
 public:
  static constexpr int kDigitBits = 8, kDigitCount = 1 << kDigitBits;
  static constexpr int kKeysPerThread = tuning::kSortKeysPerThread;
  static constexpr int kTileSize = kKeysPerThread * kStageThreads;

  struct Shared {
    uint64_t tile[kTileSize];
    // The count of each digit in each warp's part of the tile, then its prefix sum over the warps.
    uint16_t warp_counts[kStageWarps][kDigitCount];
    uint32_t digit_counts[kDigitCount], digit_offsets[kDigitCount];
    uint32_t warp_totals[kDigitCount / kWarpSize];
  };

  SURVEXT_INLINE SortPass(CooperativeBlocks threads, int shift, int bit_count)
      : threads_(threads), shift_(shift), mask_((1u << bit_count) - 1) {}

  // `block_counts` is global scratch of shape (blocks, kDigitCount). One block does not use it.
  SURVEXT_INLINE void operator()(const uint64_t* input, uint64_t* output, uint32_t key_count,
                                 uint32_t* block_counts) const {
    const uint32_t keys_per_block = (key_count + threads_.block_count - 1) / threads_.block_count;
    const uint32_t begin = min(threads_.block_index * keys_per_block, key_count);
    const uint32_t end = min(begin + keys_per_block, key_count);
    uint32_t position = find_first_position(input + begin, end - begin, block_counts);
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kTileSize)
      scatter_tile(input + first, min<uint32_t>(end - first, kTileSize), output, position);
    threads_.synchronize();
  }

 private:
  static SURVEXT_INLINE bool is_digit_owner() { return threadIdx.x < kDigitCount; }
  SURVEXT_INLINE uint32_t get_digit(uint64_t key) const { return key >> shift_ & mask_; }

  // Returns to each digit's owner the sum of the lower digits' values.
  static SURVEXT_INLINE uint32_t scan_digits(uint32_t value) {
    Shared& shared = get_shared_memory<Shared>();
    ScanResult<uint32_t> scan{};
    if (is_digit_owner()) {
      scan = warp_exclusive_scan(value);
      if (get_lane_index() == 0) shared.warp_totals[get_warp_index()] = scan.total;
    }
    __syncthreads();
    for (int warp = 0; warp < get_warp_index() && is_digit_owner(); ++warp)
      scan.exclusive_prefix += shared.warp_totals[warp];
    return scan.exclusive_prefix;
  }

  // Returns to each digit's owner the output position of this block's first key with that digit.
  SURVEXT_INLINE uint32_t find_first_position(const uint64_t* keys, uint32_t key_count,
                                              uint32_t* block_counts) const {
    Shared& shared = get_shared_memory<Shared>();
    if (is_digit_owner()) shared.digit_counts[threadIdx.x] = shared.digit_offsets[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < key_count; first += kTileSize) {
      uint64_t local_keys[kKeysPerThread];
      SURVEXT_UNROLL
      for (int r = 0; r < kKeysPerThread; ++r)
        local_keys[r] = keys[min(first + r * kStageThreads, key_count - 1)];
      SURVEXT_UNROLL
      for (int r = 0; r < kKeysPerThread; ++r) {
        if (first + r * kStageThreads < key_count)
          atomicAdd(shared.digit_counts + get_digit(local_keys[r]), 1u);
      }
    }
    __syncthreads();
    if (threads_.block_count > 1) merge_block_counts(block_counts);
    const int digit = threadIdx.x % kDigitCount;
    return shared.digit_offsets[digit] + scan_digits(shared.digit_counts[digit]);
  }

  // Replaces `digit_counts` by its sum over all blocks, and sets `digit_offsets` to its sum over
  // the preceding blocks. Each thread adds four digits of a subset of the blocks.
  SURVEXT_INLINE void merge_block_counts(uint32_t* block_counts) const {
    Shared& shared = get_shared_memory<Shared>();
    if (is_digit_owner()) {
      block_counts[threads_.block_index * kDigitCount + threadIdx.x] =
          shared.digit_counts[threadIdx.x];
      shared.digit_counts[threadIdx.x] = 0;
    }
    threads_.synchronize();
    constexpr int kThreadsPerHistogram = kDigitCount / 4;
    const int first_digit = threadIdx.x % kThreadsPerHistogram * 4;
    uint32_t totals[4] = {}, prefixes[4] = {};
#pragma unroll 6
    for (uint32_t block = threadIdx.x / kThreadsPerHistogram; block < threads_.block_count;
         block += kStageThreads / kThreadsPerHistogram) {
      const uint4 vector =
          *reinterpret_cast<const uint4*>(block_counts + block * kDigitCount + first_digit);
      const uint32_t counts[] = {vector.x, vector.y, vector.z, vector.w};
      SURVEXT_UNROLL
      for (int j = 0; j < 4; ++j) {
        totals[j] += counts[j];
        prefixes[j] += block < threads_.block_index ? counts[j] : 0;
      }
    }
    SURVEXT_UNROLL
    for (int j = 0; j < 4; ++j) {
      atomicAdd(shared.digit_counts + first_digit + j, totals[j]);
      atomicAdd(shared.digit_offsets + first_digit + j, prefixes[j]);
    }
    __syncthreads();
  }

  // Returns the mask of the lanes that have a key with the same digit. Ballots take a fixed time,
  // whereas __match_any_sync iterates over the distinct values.
  static SURVEXT_INLINE uint32_t match_digit(uint32_t digit, bool has_key) {
    uint32_t matching_lanes = __ballot_sync(kFullMask, has_key);
    SURVEXT_UNROLL
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const bool is_set = digit >> bit & 1;
      const uint32_t set_lanes = __ballot_sync(kFullMask, is_set);
      matching_lanes &= is_set ? set_lanes : ~set_lanes;
    }
    return matching_lanes;
  }

  // Writes a tile's keys to their output positions, and advances each owner's `position`. A warp
  // ranks consecutive keys, 32 in each round, so ranking by warp, round and lane is stable.
  SURVEXT_INLINE void scatter_tile(const uint64_t* input, int key_count, uint64_t* output,
                                   uint32_t& position) const {
    Shared& shared = get_shared_memory<Shared>();
    uint16_t* const warp_counts = shared.warp_counts[get_warp_index()];
    const int round_count = (key_count + kStageThreads - 1) / kStageThreads;
    const int first = get_warp_index() * round_count * kWarpSize + get_lane_index();
    const auto has_key = [&](int r) {
      return r < round_count && first + r * kWarpSize < key_count;
    };
    uint64_t keys[kKeysPerThread];
    uint32_t ranks[kKeysPerThread] = {};  // Among the warp's keys with the same digit.
    SURVEXT_UNROLL
    for (int r = 0; r < kKeysPerThread; ++r)
      keys[r] = has_key(r) ? input[first + r * kWarpSize] : 0;
    for (int digit = get_lane_index(); digit < kDigitCount; digit += kWarpSize)
      warp_counts[digit] = 0;
    SURVEXT_UNROLL
    for (int r = 0; r < kKeysPerThread; ++r) {
      if (r >= round_count) break;
      const uint32_t digit = get_digit(keys[r]), matching_lanes = match_digit(digit, has_key(r));
      const int rank_in_round = __popc(matching_lanes & ((1u << get_lane_index()) - 1));
      __syncwarp();
      ranks[r] = warp_counts[digit] + rank_in_round;
      __syncwarp();
      if (has_key(r) && rank_in_round == 0) warp_counts[digit] = ranks[r] + __popc(matching_lanes);
    }
    __syncthreads();

    uint32_t tile_count = 0;
    if (is_digit_owner()) {
      for (int warp = 0; warp < kStageWarps; ++warp) {
        const uint32_t warp_count = shared.warp_counts[warp][threadIdx.x];
        shared.warp_counts[warp][threadIdx.x] = tile_count;
        tile_count += warp_count;
      }
    }
    // From here, digit_counts holds each digit's first index in the sorted tile, and digit_offsets
    // the distance from an index in the tile to its output position.
    const uint32_t tile_offset = scan_digits(tile_count);
    if (is_digit_owner()) {
      shared.digit_counts[threadIdx.x] = tile_offset;
      shared.digit_offsets[threadIdx.x] = position - tile_offset;
      position += tile_count;
    }
    __syncthreads();
    SURVEXT_UNROLL
    for (int r = 0; r < kKeysPerThread; ++r) {
      const uint32_t digit = get_digit(keys[r]);
      if (has_key(r))
        shared.tile[shared.digit_counts[digit] + warp_counts[digit] + ranks[r]] = keys[r];
    }
    __syncthreads();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < uint32_t(key_count); i += kStageThreads) {
      const uint64_t key = shared.tile[i];
      output[shared.digit_offsets[get_digit(key)] + i] = key;
    }
  }

  CooperativeBlocks threads_;
  int shift_;
  uint32_t mask_;
};

// The whole stable sort for one warp, in O(key_count^2): a key's output position is the number of
// keys that precede it.
SURVEXT_INLINE void sort_by_rank(const uint64_t* input, uint64_t* output, int key_count,
                                 int low_bit, int bit_count) {
  const uint64_t mask = ~uint64_t{0} >> (64 - bit_count) << low_bit;
  for (int i = get_lane_index(); i < key_count; i += kWarpSize) {
    const uint64_t key = input[i], field = key & mask;
    int rank = 0;
    for (int other = 0; other < key_count; ++other) {
      const uint64_t other_field = input[other] & mask;
      rank += other < i ? other_field <= field : other_field < field;
    }
    output[rank] = key;
  }
  __syncwarp();
}

}  // namespace survext::SURVEXT_TARGET
