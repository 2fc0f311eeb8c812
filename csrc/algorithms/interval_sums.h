// Sums over intervals of a long sequence, by additions alone, so that a huge value outside an
// interval cannot cancel the values inside it. The Cox loss needs them for rows with `start`.
//
// The sequence is divided into blocks of 32 elements. The parts of an interval in its first and
// last blocks are summed directly, and the blocks between them through a DisjointSparseTable. The
// results do not depend on the order in which threads run.
#pragma once

#include "algorithms/disjoint_sparse_table.h"
#include "algorithms/log_scaled.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

constexpr int kBlockBits = 5, kBlockSize = 1 << kBlockBits;

// The scratch that the classes below need for a sequence of `length` elements.
SURVEXT_HOST_DEVICE int64_t get_block_table_cell_count(int64_t length) {
  return DisjointSparseTable<double>(nullptr, ceil_div(length, kBlockSize)).get_cell_count();
}

template <class Hazard>
SURVEXT_INLINE DisjointSparseTable<Hazard> view_block_table(Span<LogScaledValue> cells,
                                                            int64_t length) {
  return {cells.reuse_as<Hazard>(get_block_table_cell_count(length)), ceil_div(length, kBlockSize)};
}

// Stabbing queries: the sum of the values of all the intervals that contain a point.
//
// Position p of the sequence is an endpoint of one interval. The interval's other endpoint is
// paired_positions[p], and its value is stored at both. An endpoint paired with itself is ignored.
template <class Hazard>
class IntervalStabbingSums {
 public:
  template <class Executor>
  SURVEXT_INLINE IntervalStabbingSums(Executor& executor, int64_t length,
                                      const int32_t* paired_positions, const Hazard* values,
                                      Span<LogScaledValue> cells)
      : length_(length),
        paired_positions_(paired_positions),
        values_(values),
        table_(view_block_table<Hazard>(cells, length)) {
    const DisjointSparseTable<Hazard> table = table_;
    table.clear(executor);
    // Each block updates only its own cells, so no atomics are needed.
    executor.parallel_for(table.get_index_count(), kBlockSize, [=](int64_t block) {
      for (int64_t p = block * kBlockSize; p < min((block + 1) * kBlockSize, length); ++p) {
        const int64_t paired_block = paired_positions[p] >> kBlockBits;
        if (paired_block == block) continue;
        Hazard& partial_sum = table.get_partial_sum(block, paired_block);
        partial_sum = partial_sum + values[p];
      }
    });
    table.propagate_updates(executor);
    // Level 0 is otherwise unused. It caches the sum of the intervals that cover each block.
    executor.parallel_for(
        table.get_level_count() > 0 ? table.get_index_count() : 0, table.get_level_count(),
        [=](int64_t block) { table.get_cell(0, block) = table.sum_levels(block); });
  }

  // The sum over the intervals with one endpoint <= `position` and the other > `position`.
  SURVEXT_INLINE Hazard sum_after(int32_t position) const {
    const int32_t block = position >> kBlockBits, begin = block << kBlockBits;
    const auto get_contribution = [&](int32_t p) {
      // An interval with both endpoints in this block is counted at its first endpoint.
      const bool contains = ((p <= position) & (paired_positions_[p] > position)) |
                            ((p > position) & (paired_positions_[p] < begin));
      return select_or_zero(contains, values_[p]);
    };
    Hazard sum = table_.get_level_count() > 0 ? table_.get_cell(0, block) : Hazard{};
    if (kIsLogScaled<Hazard> || begin + kBlockSize > length_) {
      for (int32_t p = begin; p < min<int64_t>(begin + kBlockSize, length_); ++p) {
        sum = sum + get_contribution(p);
      }
      return sum;
    }
    Hazard partial_sums[kBlockSize];  // A tree reduction, which the compiler vectorizes.
    for (int i = 0; i < kBlockSize; ++i) partial_sums[i] = get_contribution(begin + i);
    SURVEXT_UNROLL
    for (int half = kBlockSize / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) partial_sums[i] = partial_sums[i] + partial_sums[i + half];
    }
    return sum + partial_sums[0];
  }

 private:
  int64_t length_;
  const int32_t* paired_positions_;
  const Hazard* values_;
  DisjointSparseTable<Hazard> table_;
};

// For one element: the sum of the earlier elements of its block, and the sum of the others.
template <class Hazard>
struct InBlockSums {
  Hazard prefix, suffix;
};

// Range queries: the sum of get_value(i) over any range of [0, length).
template <class Hazard, class GetValue>
class RangeSums {
 public:
  // `in_block_sums` and `cells` are scratch for length + 1 elements.
  template <class Executor>
  SURVEXT_INLINE RangeSums(Executor& executor, int64_t length, GetValue get_value,
                           InBlockSums<Hazard>* in_block_sums, Span<LogScaledValue> cells)
      : get_value_(get_value),
        in_block_sums_(in_block_sums),
        table_(view_block_table<Hazard>(cells, length + 1)) {
    const DisjointSparseTable<Hazard> table = table_;
    table.clear(executor);
    executor.parallel_for(table.get_index_count(), kBlockSize, [=](int64_t block) {
      const int64_t begin = block * kBlockSize, end = min(begin + kBlockSize, length);
      Hazard prefix, suffix;
      for (int64_t i = begin; i < end; ++i) {
        in_block_sums[i].prefix = prefix;
        prefix = prefix + get_value(i);
      }
      if (end < begin + kBlockSize) in_block_sums[end].prefix = prefix;
      for (int64_t i = end - 1; i >= begin; --i) {
        in_block_sums[i].suffix = suffix = suffix + get_value(i);
      }
      for (int level = 0; level < table.get_level_count(); ++level) {
        table.get_cell(level, block) = suffix;
      }
    });
    table.build_partial_sums(executor);
  }

  SURVEXT_INLINE Hazard sum(int32_t begin, int32_t end) const {
    const int32_t first_block = begin >> kBlockBits, last_block = end >> kBlockBits;
    if (first_block != last_block) {
      return (in_block_sums_[begin].suffix + table_.get_partial_sum(first_block, last_block)) +
             (table_.get_partial_sum(last_block, first_block) + in_block_sums_[end].prefix);
    }
    Hazard total;
    for (int32_t i = begin; i < end; ++i) total = total + get_value_(i);
    return total;
  }

  SURVEXT_INLINE void prefetch_sum(int32_t begin, int32_t end) const {
    prefetch(in_block_sums_ + begin);
    prefetch(in_block_sums_ + end);
    const int32_t first_block = begin >> kBlockBits, last_block = end >> kBlockBits;
    if (first_block == last_block) return;
    prefetch(&table_.get_partial_sum(first_block, last_block));
    prefetch(&table_.get_partial_sum(last_block, first_block));
  }

 private:
  GetValue get_value_;
  InBlockSums<Hazard>* in_block_sums_;
  DisjointSparseTable<Hazard> table_;
};

}  // namespace survext::SURVEXT_TARGET
