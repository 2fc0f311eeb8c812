// A disjoint sparse table: range sums and range updates in O(1) each, by additions alone.
//
// Prefix sums would need a subtraction, in which a huge hazard outside the range would cancel the
// digits of the hazards inside it. This table instead stores two partial sums for any range.
//
// Two indices a < b have a level: the highest bit in which they differ. At that level they lie in
// adjacent aligned intervals of 2^level indices. The indices strictly between them are those after
// a in its interval and those before b in its interval, and cell (level, index) stands for one such
// side. Odd-numbered intervals are stored in reverse, so in memory a cell always stands for the
// cells that follow it in its interval.
//
// The table has O(m log m) cells for m indices. interval_sums.h applies it to blocks of elements,
// which keeps the memory linear. `Hazard` is LogScaledValue, PlainValue or double.
#pragma once

#include "algorithms/segmented_scan.h"
#include "core/math.h"

namespace survext::SURVEXT_TARGET {

template <class Hazard>
class DisjointSparseTable {
 public:
  // `cells` has get_cell_count() elements.
  SURVEXT_HOST_DEVICE DisjointSparseTable(Hazard* cells, int64_t index_count)
      : cells_(cells),
        index_count_(index_count),
        level_count_(bit_width(max<int64_t>(index_count, 1) - 1)) {}

  SURVEXT_INLINE int64_t get_index_count() const { return index_count_; }
  SURVEXT_INLINE int get_level_count() const { return level_count_; }

  SURVEXT_HOST_DEVICE int64_t get_cell_count() const {
    return int64_t{level_count_} << level_count_;
  }

  SURVEXT_INLINE Hazard& get_cell(int level, int64_t index) const {
    const int64_t reversal_mask = (index >> level & 1) * ((int64_t{1} << level) - 1);
    return cells_[(int64_t{level} << level_count_) + (index ^ reversal_mask)];
  }

  // The cell for `index`'s side of the range strictly between `index` and `other_index`.
  SURVEXT_INLINE Hazard& get_partial_sum(int64_t index, int64_t other_index) const {
    return get_cell(bit_width(index ^ other_index) - 1, index);
  }

  // Level 0 is skipped, because its intervals have no other index.
  SURVEXT_INLINE Hazard sum_levels(int64_t index) const {
    Hazard total{};
    for (int level = 1; level < level_count_; ++level) total = total + get_cell(level, index);
    return total;
  }

  template <class Executor>
  SURVEXT_INLINE void clear(Executor& executor) const {
    executor.parallel_for(get_cell_count(), [cells = cells_](int64_t i) { cells[i] = {}; });
  }

  // For range sums. Before: every cell of an index holds its value. After: the sum strictly between
  // a and b is get_partial_sum(a, b) + get_partial_sum(b, a).
  template <class Executor>
  SURVEXT_INLINE void build_partial_sums(Executor& executor) const {
    scan_intervals</*kForward=*/false>(executor);
  }

  // For range updates. Before: each update was added to the two partial sums of its range. After:
  // sum_levels(index) is the sum of the updates whose range strictly contains `index`.
  template <class Executor>
  SURVEXT_INLINE void propagate_updates(Executor& executor) const {
    scan_intervals</*kForward=*/true>(executor);
  }

 private:
  // Replaces each cell by the sum of the cells before it, or after it, in its interval.
  template <bool kForward, class Executor>
  SURVEXT_INLINE void scan_intervals(Executor& executor) const {
    const DisjointSparseTable table = *this;
    const auto get_offset = [=](int64_t i) {
      return kForward ? i : table.get_cell_count() - 1 - i;
    };
    segmented_exclusive_scan<Hazard>(
        executor, get_cell_count(),
        [=](int64_t i) {
          const int64_t interval_length = int64_t{1} << (get_offset(i) >> table.level_count_);
          return Segmented<Hazard>{table.cells_[get_offset(i)], (i & (interval_length - 1)) == 0};
        },
        [=](int64_t i, Hazard prefix, Hazard) { table.cells_[get_offset(i)] = prefix; });
  }

  Hazard* cells_;
  int64_t index_count_;
  int level_count_;
};

// The table for half-open ranges [begin, end) of a short sequence. Element i has index i + 1, so a
// range is the indices strictly between `begin` and `end + 1`. One table serves either `add` and
// `propagate_updates`, or `build` and `sum`.
template <class Hazard>
class RangeTable {
 public:
  SURVEXT_INLINE RangeTable(Hazard* cells, int64_t length)
      : length_(length), table_(cells, length + 2) {}

  SURVEXT_INLINE int64_t get_cell_count() const { return table_.get_cell_count(); }

  // Adds `value` to each element of the range, which may be empty. The cells must start as zeros.
  SURVEXT_INLINE void add(int32_t begin, int32_t end, Hazard value) const {
    table_.get_partial_sum(begin, end + 1) = table_.get_partial_sum(begin, end + 1) + value;
    table_.get_partial_sum(end + 1, begin) = table_.get_partial_sum(end + 1, begin) + value;
  }

  // Calls `store(i, sum)` for each element, with the sum of the values that `add` gave it.
  template <class Executor, class Store>
  SURVEXT_INLINE void propagate_updates(Executor& executor, Store store) const {
    table_.propagate_updates(executor);
    executor.parallel_for(length_, table_.get_level_count(),
                          [=, table = table_](int64_t i) { store(i, table.sum_levels(i + 1)); });
  }

  template <class Executor, class GetValue>
  SURVEXT_INLINE void build(Executor& executor, GetValue get_value) const {
    table_.clear(executor);
    executor.parallel_for(length_, table_.get_level_count(), [=, table = table_](int64_t i) {
      for (int level = 0; level < table.get_level_count(); ++level) {
        table.get_cell(level, i + 1) = get_value(i);
      }
    });
    table_.build_partial_sums(executor);
  }

  // The sum of get_value(i) over the range, which may be empty.
  SURVEXT_INLINE Hazard sum(int32_t begin, int32_t end) const {
    return table_.get_partial_sum(begin, end + 1) + table_.get_partial_sum(end + 1, begin);
  }

 private:
  int64_t length_;
  DisjointSparseTable<Hazard> table_;
};

}  // namespace survext::SURVEXT_TARGET
