// The grid form's `accumulate` phase, which adds one chunk of rows of log_hz to the summary.
//
// A row's boundary columns are those of its `start` and its `time`, and its interior columns lie
// strictly between them. The two boundary elements are copied to `boundary_log_hz`. Each segment,
// which is the event groups of one stratum in one column, gets in `interior_sums` the sum of
// weight * exp(log_hz) over that stratum's rows for which the column is interior. Every other
// element of log_hz is ignored, and may be NaN.
#pragma once

#include "ops/cox/column_sums.h"
#include "ops/cox/grid/plan.h"

namespace survext::SURVEXT_TARGET {

// Writes the chunk's GridRows and its rows of `boundary_log_hz`.
struct PrepareGridChunk {
  CoxGridArgs args;
  CoxGridChunk chunk;
  RiskSets risk_sets;
  CoxGridState state;
  uint64_t* sort_buffers;  // With strata, two elements for each row of the chunk.

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    write_grid_rows(executor);
    copy_boundary_log_hz(executor);
  }

  template <class Executor>
  SURVEXT_INLINE void write_grid_rows(Executor& executor) const {
    const RiskSets risk_sets = this->risk_sets;  // Local copies, for the lambdas to capture.
    const CoxGridState state = this->state;
    const int64_t first_row = chunk.first_row, row_count = chunk.log_hz.row_count;
    const BoundaryColumns* const boundary_columns = state.get_boundary_columns();
    GridRow* const grid_rows = state.grid_rows + first_row;
    const auto make_grid_row = [=](int64_t row, int32_t stratum_index, bool is_used) {
      return GridRow{static_cast<int32_t>(row), stratum_index,
                     is_used ? boundary_columns[row] : BoundaryColumns{-1, -1}};
    };
    if (!is_present(args.outcomes.strata)) {
      executor.parallel_for(row_count, [=](int64_t i) {
        grid_rows[i] = make_grid_row(first_row + i, 0, !risk_sets.spans[first_row + i].is_empty());
      });
      return;
    }
    // The sort key is the segment of a row's last event group. It brings each stratum together, and
    // within it the rows whose interiors end in the same column. Unused rows take the sentinel.
    const int32_t sentinel = state.header->segment_count;
    uint64_t* const keys = sort_buffers;
    executor.parallel_for(row_count, [=](int64_t i) {
      const RiskSpan span = risk_sets.spans[first_row + i];
      const uint64_t segment =
          span.is_empty() ? sentinel : state.group_segments[(span.exit_slot - 1) >> 1];
      keys[i] = segment << 32 | (first_row + i);
    });
    const uint64_t* const sorted_keys =
        executor.sort(keys, keys + row_count, row_count, 32, max(bit_width(sentinel), 1));
    executor.parallel_for(row_count, [=](int64_t i) {
      const uint32_t row_ahead = sorted_keys[min(i + kPrefetchDistance, row_count - 1)];
      prefetch(boundary_columns + row_ahead);
      const uint32_t row = sorted_keys[i];
      const int32_t segment = sorted_keys[i] >> 32;
      grid_rows[i] = make_grid_row(row, state.segments[segment].stratum_index, segment != sentinel);
    });
  }

  template <class Executor>
  SURVEXT_INLINE void copy_boundary_log_hz(Executor& executor) const {
    const MatrixView log_hz = chunk.log_hz;
    const BoundaryColumns* const boundary_columns = state.get_boundary_columns() + chunk.first_row;
    double* const output = args.boundary_log_hz + 2 * chunk.first_row;
    const auto get_index = [=](int64_t row, bool is_last) {
      const BoundaryColumns columns = boundary_columns[row];
      return get_flat_index(log_hz, row,
                            is_last || columns.first < 0 ? columns.last : columns.first);
    };
    executor.parallel_for(log_hz.row_count, 4, [=](int64_t row) {
      const int64_t row_ahead = min(row + kPrefetchDistance, log_hz.row_count - 1);
      SURVEXT_UNROLL
      for (int is_last = 0; is_last < 2; ++is_last) {
        prefetch(flatten(log_hz), get_index(row_ahead, is_last));
        output[2 * row + is_last] = read(flatten(log_hz), get_index(row, is_last));
      }
    });
  }
};

// api.h declares the array as pairs of doubles.
SURVEXT_HOST_DEVICE LogScaledValue* get_interior_sums(const CoxGridArgs& args) {
  const int64_t capacity = get_segment_capacity(args);
  return Span<double>{args.interior_sums, 2 * capacity}.reuse_as<LogScaledValue>(capacity);
}

// For sum_grid_columns, which sums the interior elements of each (stratum, column) within each
// partition. It adds the sums of a stratum that ends in the partition to `interior_sums`, and
// writes those of the partition's last stratum to `last_stratum_sums`. The sum of a column that has
// no segment is never used.
struct GridSumParams : GridPartitions {
  LogScaledValue* interior_sums;      // Indexed by segment.
  LogScaledValue* last_stratum_sums;  // [column][partition]

  GridSumParams(Arena& arena, const CoxGridArgs& args, const CoxGridChunk& chunk,
                const CoxGridState& state, int64_t partition_rows)
      : GridPartitions(args, chunk, state, partition_rows),
        interior_sums(get_interior_sums(args)),
        last_stratum_sums(arena.allocate<LogScaledValue>(partition_count * column_count)) {}

  // Converts sum * exp(offset) to a standard log scale, so that adding it needs no exponential.
  static SURVEXT_INLINE LogScaledValue to_log_scaled(double sum, double offset) {
    const double log_scale = sum == 0 ? 0 : get_log_scale(offset);
    return {rescale_to({sum, offset}, log_scale), log_scale};
  }
};

// For each stratum that spans several partitions, adds the sums of all but its last partition to
// `interior_sums`.
struct MergeGridPartitions {
  GridSumParams params;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    using Sum = Segmented<LogScaledValue>;
    const GridSumParams params = this->params;
    const auto get_previous_stratum = [=](int64_t partition) {
      return params.get_stratum_index(params.get_begin(partition) - 1);
    };
    executor.template scan<Sum>(
        params.column_count * params.partition_count,
        [=](int64_t i) {
          const int64_t partition = i % params.partition_count;
          const int32_t last_stratum = params.get_stratum_index(params.get_end(partition) - 1);
          return Sum{params.last_stratum_sums[i], last_stratum != get_previous_stratum(partition)};
        },
        [=](int64_t i, const Sum& prefix, const Sum&) {
          const int64_t partition = i % params.partition_count;
          const int32_t stratum_index = params.get_stratum_index(params.get_begin(partition));
          const bool begins_earlier = get_previous_stratum(partition) == stratum_index;
          const bool ends_here =
              params.get_stratum_index(params.get_end(partition)) != stratum_index;
          if (!begins_earlier || !ends_here) return;
          const int32_t segment =
              params.state.find_segment(stratum_index, i / params.partition_count);
          if (segment < 0) return;
          params.interior_sums[segment] = prefix.sum + params.interior_sums[segment];
        });
  }
};

}  // namespace survext::SURVEXT_TARGET
