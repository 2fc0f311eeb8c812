// The grid form's state, and its `plan` phase, which maps the rows and event groups to columns.
//
// At time t a row's log hazard is in the column of the last grid point <= t, or in column 0 before
// the grid. A row's boundary columns are those of its `start` and its `time`. It is at risk for
// only a part of each, so there its hazard is summed over the sorted endpoints, as in the vector
// form. In the interior columns between them it is at risk throughout, so the matrix kernels only
// have to sum columns. The total cost is O(nK + n log K).
//
// A segment is the event groups of one stratum in one column. Only columns with events have one, so
// there are at most n. There are also at most K in a stratum, because the column search is
// monotonic even on an invalid grid. `stratum_index` numbers the strata that have events, from 0.
//
// A grid that is not finite or not strictly increasing sets Status bits, and is searched as if it
// had one point.
#pragma once

#include "algorithms/time_grid.h"
#include "ops/cox/grid/api.h"
#include "ops/cox/group_loss.h"

namespace survext::SURVEXT_TARGET {

struct BoundaryColumns {
  int32_t first, last;  // `first` is -1 without `start`.
};

struct Segment {
  int32_t column, first_group, stratum_index;
};

// A row of a chunk, as the matrix kernels see it. A row that is in no risk set has both boundary
// columns at -1 and, if there are strata, the stratum index that follows the last.
struct GridRow {
  int32_t row;  // Of the outcomes.
  int32_t stratum_index;
  BoundaryColumns boundary_columns;
};

SURVEXT_HOST_DEVICE int64_t get_segment_capacity(const CoxGridArgs& args) {
  return is_present(args.outcomes.strata) ? args.outcomes.row_count : args.column_count;
}

struct CoxGridState {
  struct Header {
    int64_t status, segment_count;
    int32_t column_of_zero, stratum_count;
  };

  CoxState cox;
  Header* header;
  int32_t* group_segments;  // Indexed by event group.
  Segment* segments;        // Ends with a sentinel.
  int32_t* stratum_begin;   // Each stratum's first segment. An empty stratum follows the last.
  GridRow* grid_rows;  // Each chunk's rows, sorted by segment, from the index of its first row.

  CoxGridState(Arena& arena, int64_t row_count, int64_t segment_capacity)
      : cox(arena, row_count),
        header(arena.allocate<Header>(1)),
        group_segments(arena.allocate<int32_t>(row_count)),
        segments(arena.allocate<Segment>(segment_capacity + 1)),
        stratum_begin(arena.allocate<int32_t>(segment_capacity + 2)),
        grid_rows(arena.allocate<GridRow>(row_count)) {}

  // Indexed by row. Valid from `plan` until `finalize` writes the log scales over it.
  SURVEXT_INLINE BoundaryColumns* get_boundary_columns() const {
    return cox.log_scales.reuse_as<BoundaryColumns>(cox.log_scales.size);
  }

  // Returns -1 if the stratum has no event in that column.
  SURVEXT_INLINE int32_t find_segment(int32_t stratum_index, int32_t column) const {
    int32_t low = stratum_begin[stratum_index];
    const int32_t end = stratum_begin[stratum_index + 1];
    if (column < end - low && segments[low + column].column == column) return low + column;
    for (int32_t high = end; low < high;) {
      const int32_t middle = low + (high - low) / 2;
      if (segments[middle].column < column) low = middle + 1;
      else high = middle;
    }
    return low < end && segments[low].column == column ? low : -1;
  }
};

// A chunk's GridRows, divided into the partitions that a matrix kernel processes independently.
struct GridPartitions {
  CoxGridState state;
  GridRow* grid_rows;
  VectorView weights;
  int64_t first_row, row_count, column_count, partition_rows, partition_count;
  bool in_row_order;  // Without strata, grid_rows[i].row == first_row + i.

  GridPartitions(const CoxGridArgs& args, const CoxGridChunk& chunk, const CoxGridState& state,
                 int64_t partition_rows)
      : state(state),
        grid_rows(state.grid_rows + chunk.first_row),
        weights(args.outcomes.weight),
        first_row(chunk.first_row),
        row_count(chunk.log_hz.row_count),
        column_count(args.column_count),
        partition_rows(partition_rows),
        partition_count(ceil_div(row_count, partition_rows)),
        in_row_order(!is_present(args.outcomes.strata)) {}

  // The range of a partition in `grid_rows`.
  SURVEXT_INLINE int64_t get_begin(int64_t partition) const { return partition * partition_rows; }
  SURVEXT_INLINE int64_t get_end(int64_t partition) const {
    return min(get_begin(partition + 1), row_count);
  }

  // Returns -1 for an index outside `grid_rows`.
  SURVEXT_INLINE int32_t get_stratum_index(int64_t index) const {
    return index < 0 || index >= row_count ? -1 : in_row_order ? 0 : grid_rows[index].stratum_index;
  }

  // The row's index in the chunk's matrices.
  SURVEXT_INLINE int32_t get_chunk_row(const GridRow& grid_row) const {
    return grid_row.row - static_cast<int32_t>(first_row);
  }

  SURVEXT_INLINE double get_weight(const GridRow& grid_row) const {
    return is_present(weights) ? read(weights, grid_row.row) : 1;
  }
};

struct SegmentCounts {
  int32_t segments = 0, strata = 0;
};

SURVEXT_INLINE SegmentCounts operator+(SegmentCounts a, SegmentCounts b) {
  return {a.segments + b.segments, a.strata + b.strata};
}

struct BuildGridPlan {
  CoxGridArgs args;
  RiskSets risk_sets;
  CoxGridState state;
  Span<double> grid_scratch;  // One element for each column.

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    if (is_integer(args.eval_time.dtype)) find_boundary_columns<int64_t>(executor);
    else find_boundary_columns<double>(executor);
    build_segments(executor);
    const int64_t boundary_size = 2 * args.outcomes.row_count;
    executor.parallel_for(
        boundary_size + 2 * get_segment_capacity(args),
        [=, boundary_log_hz = args.boundary_log_hz, sums = args.interior_sums](int64_t i) {
          (i < boundary_size ? boundary_log_hz[i] : sums[i - boundary_size]) = 0;
        });
  }

  // Floating-point times and grid points are compared in the narrower of their dtypes, so that the
  // float32 time 0.7 is not before the float64 point 0.7.
  template <class GridT, class Executor>
  SURVEXT_INLINE void find_boundary_columns(Executor& executor) const {
    constexpr int kBatch = Executor::kBatch;
    const Outcomes outcomes = args.outcomes;
    const VectorView eval_time = args.eval_time;
    const bool has_start = is_present(outcomes.start);
    const bool needs_rounding = !is_integer(outcomes.time.dtype) && !is_integer(eval_time.dtype);
    GridT* const points = grid_scratch.reuse_as<GridT>(args.column_count);
    const auto copy_and_check_point = [=](int64_t column) {
      const ExactTime time = read_exact_time(eval_time, column);
      if constexpr (std::is_integral_v<GridT>) points[column] = read_integer(eval_time, column);
      else
        points[column] =
            needs_rounding ? round_to_dtype(outcomes.time.dtype, time.high) : time.high;
      const bool is_increasing = column == 0 || time - read_exact_time(eval_time, column - 1) > 0;
      return StatusUnion{flag_if(!is_finite(time.high), kNonFiniteGrid) |
                         flag_if(!is_increasing, kUnsortedGrid)};
    };
    const int32_t status =
        executor.template reduce<StatusUnion>(args.column_count, copy_and_check_point).bits;
    const TimeGrid<GridT> grid(points, status != 0 ? 1 : args.column_count);

    const auto find_columns = [=](int count, ExactTime(&times)[kBatch],
                                  int32_t (&columns)[kBatch]) {
      for (int i = 0; i < count; ++i) {
        if (!(times[i].high > 0)) times[i] = {0, 0};  // As in the endpoint sort.
        if (needs_rounding) times[i].high = round_to_dtype(eval_time.dtype, times[i].high);
      }
      find_cells<true>(count, [&](int) { return grid; }, [&](int i) { return times[i]; }, columns);
      for (int i = 0; i < count; ++i) columns[i] = max(columns[i], 0);
    };
    BoundaryColumns* const boundary_columns = state.get_boundary_columns();
    executor.parallel_for(ceil_div(outcomes.row_count, kBatch), 8 * kBatch, [=](int64_t batch) {
      const int64_t first_row = batch * kBatch;
      const int count = kBatch == 1 ? 1 : min<int64_t>(kBatch, outcomes.row_count - first_row);
      ExactTime starts[kBatch], times[kBatch];
      int32_t first_columns[kBatch], last_columns[kBatch];
      for (int i = 0; i < count; ++i) {
        const Outcome outcome = read_outcome(outcomes, first_row + i);
        starts[i] = outcome.start, times[i] = outcome.time;
      }
      if (has_start) find_columns(count, starts, first_columns);
      find_columns(count, times, last_columns);
      for (int i = 0; i < count; ++i) {
        boundary_columns[first_row + i] = {has_start ? first_columns[i] : -1, last_columns[i]};
      }
    });
    executor.parallel_for(1, [=, header = state.header](int64_t) {
      ExactTime zeros[kBatch] = {};
      int32_t columns[kBatch];
      find_columns(1, zeros, columns);
      header->column_of_zero = columns[0];
      header->status = status;
    });
  }

  template <class Executor>
  SURVEXT_INLINE void build_segments(Executor& executor) const {
    const RiskSets risk_sets = this->risk_sets;  // Local copies, for the lambdas to capture.
    const CoxGridState state = this->state;
    const BoundaryColumns* const boundary_columns = state.get_boundary_columns();
    const bool has_strata = is_present(args.outcomes.strata);
    const int32_t group_count = risk_sets.header->group_count;
    const auto get_group_column = [=](int64_t group_index) {
      return boundary_columns[risk_sets.get_first_row(group_index)].last;
    };
    const SegmentCounts total = executor.template scan<SegmentCounts>(
        group_count,
        [=](int64_t group_index) {
          const int64_t ahead = min<int64_t>(group_index + kPrefetchDistance, group_count - 1);
          prefetch(boundary_columns + risk_sets.get_first_row(ahead));
          const bool is_new_stratum =
              group_index == 0 || (has_strata && risk_sets.is_first_in_stratum(group_index));
          const bool is_new_segment =
              is_new_stratum || get_group_column(group_index) != get_group_column(group_index - 1);
          return SegmentCounts{is_new_segment, is_new_stratum};
        },
        [=](int64_t group_index, SegmentCounts prefix, SegmentCounts value) {
          const SegmentCounts inclusive = prefix + value;
          state.group_segments[group_index] = inclusive.segments - 1;
          if (value.strata) state.stratum_begin[prefix.strata] = prefix.segments;
          if (!value.segments) return;
          state.segments[prefix.segments] = {get_group_column(group_index),
                                             static_cast<int32_t>(group_index),
                                             inclusive.strata - 1};
        });
    executor.parallel_for(1, [=](int64_t) {
      state.header->segment_count = total.segments;
      state.header->stratum_count = total.strata;
      state.segments[total.segments] = {-1, group_count, total.strata};
      state.stratum_begin[total.strata] = state.stratum_begin[total.strata + 1] = total.segments;
    });
  }
};

}  // namespace survext::SURVEXT_TARGET
