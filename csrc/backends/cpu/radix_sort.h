// A stable radix sort of uint64 keys on the bits [low_bit, low_bit + bit_count), for fewer than
// 2^32 keys. The sort functions return whichever of `keys` and `alternate_buffer` holds the result.
//
// Scattering keys through main memory dominates the cost. So a large array is partitioned once by
// its most significant digit, and each bucket is then sorted in cache by an LSD radix sort.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "backends/cpu/parallel.h"

namespace survext::SURVEXT_TARGET {

constexpr int kMaxDigitBits = 11;       // The buckets' write positions then stay in the cache.
constexpr int kMaxSinglePassBits = 14;  // A slower pass, but faster than two passes.
constexpr int64_t kKeysInCache = 1 << 15;

// Four cache lines separate the partitions' histograms. False sharing makes a pass 6 times slower.
inline int get_digit_histogram_stride(int digit_bits) { return (1 << digit_bits) + 64; }

// One stable pass. `histograms` is scratch for each partition's counts. Afterwards, the last
// partition's histogram holds the end of each bucket in `output`.
inline void scatter_by_digit(const uint64_t* input, uint64_t* output, int64_t count, int shift,
                             int digit_bits, uint32_t* histograms, int partition_count,
                             int thread_count) {
  const int bucket_count = 1 << digit_bits, stride = get_digit_histogram_stride(digit_bits);
  const auto get_digit = [=](uint64_t key) { return key >> shift & (bucket_count - 1); };
  run_partitions(partition_count, thread_count, [=](int partition) {
    uint32_t* counts = histograms + partition * stride;
    const Range range = get_partition_range(count, partition, partition_count);
    memset(counts, 0, bucket_count * sizeof(uint32_t));
    for (int64_t i = range.begin; i < range.end; ++i) ++counts[get_digit(input[i])];
  });
  const auto convert_to_positions = [=](int histogram_count) {
    for (uint32_t bucket = 0, position = 0; bucket < uint32_t(bucket_count); ++bucket) {
      for (int partition = 0; partition < histogram_count; ++partition) {
        position += std::exchange(histograms[partition * stride + bucket], position);
      }
    }
  };
  // The constant lets the compiler remove the inner loop.
  partition_count == 1 ? convert_to_positions(1) : convert_to_positions(partition_count);
  run_partitions(partition_count, thread_count, [=](int partition) {
    uint32_t* next_positions = histograms + partition * stride;
    const Range range = get_partition_range(count, partition, partition_count);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const uint64_t key = input[i];
      const uint32_t position = next_positions[get_digit(key)]++;
      output[position] = key;
      if (count > kKeysInCache) prefetch(output + min<int64_t>(position + 8, count - 1));
    }
  });
}

constexpr int kRankSortIndexBits = 6, kMaxRankSortCount = 1 << kRankSortIndexBits;

// Writes each key at the index that is the number of lower keys. These count^2 comparisons
// vectorize and have no branches, so they beat several radix passes over a short array.
inline void sort_by_rank(const uint64_t* keys, uint64_t* output, int count, int low_bit,
                         int bit_count) {
  alignas(64) int64_t fields[kMaxRankSortCount];  // The index makes them distinct, and stable.
  const uint64_t mask = (uint64_t{1} << bit_count) - 1;
  for (int i = 0; i < count; ++i) fields[i] = (keys[i] >> low_bit & mask) << kRankSortIndexBits | i;
  constexpr int kGroupSize = 16;  // Keys whose ranks stay in registers.
  std::fill(fields + count, fields + ceil_div(count, kGroupSize) * kGroupSize, 0);
  for (int first = 0; first < count; first += kGroupSize) {
    int64_t ranks[kGroupSize] = {};
    for (int other = 0; other < count; ++other) {
      for (int i = 0; i < kGroupSize; ++i) ranks[i] += fields[other] < fields[first + i];
    }
    for (int i = 0; i < min(kGroupSize, count - first); ++i) output[ranks[i]] = keys[first + i];
  }
}

// Least significant digit first, on one thread.
inline uint64_t* lsd_radix_sort(uint64_t* keys, uint64_t* alternate_buffer, int64_t count,
                                int low_bit, int bit_count) {
  if (count < 2) return keys;
  if (count <= kMaxRankSortCount && bit_count > 8 && bit_count + kRankSortIndexBits < 64) {
    sort_by_rank(keys, alternate_buffer, count, low_bit, bit_count);
    return alternate_buffer;
  }
  const int max_digit_bits = min(kMaxDigitBits, max(bit_width(count) - 1, 4));
  const int digit_bits = ceil_div(bit_count, ceil_div(bit_count, max_digit_bits));
  const int end_bit = low_bit + bit_count;
  uint32_t histogram[1 << kMaxDigitBits];
  for (int shift = low_bit; shift < end_bit; shift += digit_bits) {
    scatter_by_digit(keys, alternate_buffer, count, shift, min(digit_bits, end_bit - shift),
                     histogram, 1, 1);
    std::swap(keys, alternate_buffer);
  }
  return keys;
}

inline uint64_t* radix_sort(uint64_t* keys, uint64_t* alternate_buffer, int64_t count, int low_bit,
                            int bit_count, int thread_count) {
  if (count <= kKeysInCache) {
    return lsd_radix_sort(keys, alternate_buffer, count, low_bit, bit_count);
  }
  const int partition_count = select_partition_count(count, thread_count);
  // A single wide pass is faster only if each partition has about 8 keys for each bucket.
  const bool is_single_pass =
      bit_count <= min(kMaxSinglePassBits, bit_width(count / partition_count) - 4);
  const int digit_bits =
      is_single_pass ? bit_count : min(min(bit_count, kMaxDigitBits), bit_width(count) - 7);
  const int remaining_bits = bit_count - digit_bits;
  const int stride = get_digit_histogram_stride(digit_bits);
  const std::unique_ptr<uint32_t[]> histograms(new uint32_t[partition_count * stride]);
  scatter_by_digit(keys, alternate_buffer, count, low_bit + remaining_bits, digit_bits,
                   histograms.get(), partition_count, thread_count);
  if (remaining_bits == 0) return alternate_buffer;

  // Sorts the small, or the large, buckets that begin in `range`. A large bucket does not fit in
  // the cache, so all the threads partition it again.
  const uint32_t* bucket_ends = histograms.get() + (partition_count - 1) * stride;
  const auto sort_buckets = [=](Range range, bool is_large) {
    for (int64_t bucket = 0, begin = 0; bucket < 1 << digit_bits; begin = bucket_ends[bucket++]) {
      const int64_t size = bucket_ends[bucket] - begin;
      if (begin < range.begin || begin >= range.end) continue;
      if ((size > 2 * kKeysInCache) != is_large) continue;
      uint64_t *const data = alternate_buffer + begin, *const buffer = keys + begin;
      const uint64_t* sorted =
          is_large ? radix_sort(data, buffer, size, low_bit, remaining_bits, thread_count)
                   : lsd_radix_sort(data, buffer, size, low_bit, remaining_bits);
      if (sorted != data) std::copy_n(sorted, size, data);
    }
  };
  run_partitions(partition_count, thread_count, [=](int partition) {
    sort_buckets(get_partition_range(count, partition, partition_count), false);
  });
  sort_buckets({0, count}, true);
  return alternate_buffer;
}

}  // namespace survext::SURVEXT_TARGET
