// The CUDA matrix kernels of the grid form, for an (n, K) `log_hz` with any strides.
//
// A row's interior columns lie strictly between the columns of its `start` and its `time`. Forward,
// each (stratum, column) gets the sum of weight * exp(log_hz) over the rows for which the column is
// interior. Backward, each interior element gets its term of that sum times a factor of the
// (stratum, column), and the two boundary elements get precomputed values. Other elements may be
// NaN.

#include "backends/cuda/gradient_writer.cuh"
#include "ops/cox/column_sums.cuh"
#include "ops/cox/grid/common.h"

namespace survext::SURVEXT_TARGET {

// The number of columns that one thread sums.
constexpr int kColumnsPerThread = 4;

SURVEXT_INLINE bool is_interior(BoundaryColumns boundary_columns, int32_t k) {
  return (boundary_columns.first < k) & (k < boundary_columns.last);
}

// A thread sums four columns over one partition of the rows, independently of all other threads.
// Its columns are `threads_per_row` apart, so that the loads of a warp are coalesced.
template <class T>
struct SumGridColumns {
  using opmath_t = opmath_type<T>;
  static constexpr int kMinBlocksPerSm = get_min_blocks_per_sm(sizeof(T) == 8);
  static constexpr int kBatch = tuning::kGridRowsInFlight;

  MatrixView log_hz;
  GridSumParams params;
  int32_t threads_per_row;
  int64_t column_stride;  // In elements, between two consecutive columns of one thread.

  SURVEXT_INLINE void operator()() const {
    const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
    const int32_t partition = thread / threads_per_row,
                  first_column = thread - int64_t{partition} * threads_per_row;
    if (partition >= params.partition_count) return;
    const int32_t end = params.get_end(partition);
    for (int32_t q = params.get_begin(partition); q < end;) {
      const int32_t stratum_index = params.get_stratum_index(q);
      ColumnSum<opmath_t> sums[kColumnsPerThread];
#pragma unroll 1
      for (; q + kBatch <= end && params.get_stratum_index(q + kBatch - 1) == stratum_index;
           q += kBatch)
        add_rows<kBatch>(q, first_column, sums);
#pragma unroll 1
      for (; q < end && params.get_stratum_index(q) == stratum_index; ++q)
        add_rows<1>(q, first_column, sums);

      SURVEXT_UNROLL
      for (int j = 0; j < kColumnsPerThread; ++j) {
        const int32_t k = first_column + j * threads_per_row;
        if (k >= params.column_count) break;
        const LogScaledValue total = GridSumParams::to_log_scaled(sums[j].sum, sums[j].offset);
        if (q == end) params.last_stratum_sums[k * params.partition_count + partition] = total;
        const int32_t s = params.get_stratum_index(q) != stratum_index
                              ? params.state.find_segment(stratum_index, k)
                              : -1;
        if (s >= 0) params.interior_sums[s] = params.interior_sums[s] + total;
      }
    }
  }

  template <int kRowCount>
  SURVEXT_INLINE void add_rows(int32_t q, int32_t first_column,
                               ColumnSum<opmath_t> (&sums)[kColumnsPerThread]) const {
    const GridRow* const grid_rows = params.grid_rows + q;
    prefetch_l1(params.grid_rows +
                min<int64_t>(q + 4 * kBatch + first_column % kBatch, params.row_count - 1));
    const T log_zero = from_opmath<T>(static_cast<opmath_t>(-kInfinity));
    T eta[kRowCount][kColumnsPerThread];
    opmath_t weight[kRowCount];
    SURVEXT_UNROLL
    for (int r = 0; r < kRowCount; ++r) {
      const GridRow grid_row = grid_rows[r];
      const T* address = get_row_pointer<T>(log_hz, params.get_chunk_row(grid_row)) +
                         first_column * log_hz.column_stride;
      weight[r] = params.get_weight(grid_row);
      SURVEXT_UNROLL
      for (int j = 0; j < kColumnsPerThread; ++j) {
        eta[r][j] = log_zero;
        if (is_interior(grid_row.boundary_columns, first_column + j * threads_per_row))
          eta[r][j] = *address;
        advance(address, column_stride);
      }
    }
    SURVEXT_UNROLL
    for (int j = 0; j < kColumnsPerThread; ++j) {
      sums[j].template add<kRowCount>([&](int r) { return to_opmath(eta[r][j]); },
                                      [&](int r) { return weight[r]; });
    }
  }
};

// As many partitions as can be resident at once, since more would only leave more sums to merge.
int64_t select_grid_partition_rows(const Device& device, const MatrixView& matrix) {
  const int64_t thread_count =
      get_min_blocks_per_sm(matrix.dtype == Dtype::float64) * kBlockThreads * device.get_sm_count();
  const int64_t partition_count =
      max<int64_t>(1, thread_count / ceil_div(matrix.column_count, kColumnsPerThread));
  return ceil_div(max<int64_t>(32, ceil_div(matrix.row_count, partition_count)), 4) * 4;
}

template <class T>
void sum_grid_columns(const Device& device, const MatrixView& log_hz, const GridSumParams& params) {
  using Kernel = SumGridColumns<T>;
  const int32_t threads_per_row = ceil_div(params.column_count, kColumnsPerThread);
  device.launch(ceil_div(params.partition_count * threads_per_row, kBlockThreads), 0,
                Kernel{log_hz, params, threads_per_row, threads_per_row * log_hz.column_stride});
}

// With kStrata the rows are processed in stratum order, so that a thread can cache the factor of
// each of its columns and seldom has to look it up again.
template <class opmath_t, bool kStrata>
struct GridGradientOp {
  static constexpr bool kPermutesRows = kStrata, kReadsGlobalMemory = false;

  struct alignas(16) RowData {
    BoundaryColumns boundary_columns;
    opmath_t first_boundary_gradient, last_boundary_gradient, weight;
    int32_t index, stratum_index;
  };

  struct alignas(16) ColumnData {
    int32_t index, stratum_index;
    opmath_t factor, offset;
  };

  GridGradientParams params;

  SURVEXT_INLINE opmath_t load_unused_gradient() const {
    return get_unused_gradient(params.state.cox.header);
  }

  SURVEXT_INLINE RowData load_row(int32_t q) const {
    const GridRow grid_row = params.grid_rows[q];
    return {grid_row.boundary_columns,
            opmath_t(grid_row.boundary_columns.first < 0 ? 0 : params.first_boundary_gradient[q]),
            opmath_t(params.last_boundary_gradient[q]),
            opmath_t(params.get_weight(grid_row)),
            params.get_chunk_row(grid_row),
            grid_row.stratum_index};
  }

  SURVEXT_INLINE ColumnData load_column(int32_t k) const {
    return kStrata ? ColumnData{k, -1, 0, 0} : load_stratum_column(0, k);
  }

  SURVEXT_INLINE ColumnData load_stratum_column(int32_t stratum_index, int32_t k) const {
    const int32_t s = params.state.find_segment(stratum_index, k);
    if (s < 0) return {k, stratum_index, 0, 0};
    return {k, stratum_index, opmath_t(params.segment_gradients[s].factor),
            opmath_t(params.segment_gradients[s].offset)};
  }

  static SURVEXT_INLINE bool needs_log_hz(const RowData& row, const ColumnData& column) {
    return is_interior(row.boundary_columns, column.index);
  }

  SURVEXT_INLINE opmath_t compute(const RowData& row, ColumnData& column, opmath_t eta,
                                  opmath_t unused_gradient) const {
    if (kStrata && column.stratum_index != row.stratum_index)
      column = load_stratum_column(row.stratum_index, column.index);
    const opmath_t interior =
        row.weight * column.factor * compute_relative_hazard(eta, column.offset);
    opmath_t value = needs_log_hz(row, column) & (column.factor != 0) ? interior : unused_gradient;
    if (column.index == row.boundary_columns.first) value = row.first_boundary_gradient;
    return column.index == row.boundary_columns.last ? row.last_boundary_gradient : value;
  }
};

template <class T>
void write_grid_gradient(const Device& device, const MatrixView& log_hz,
                         const GridGradientParams& params, const MatrixView& grad) {
  if (params.in_row_order)
    write_gradient<T>(device, log_hz, GridGradientOp<opmath_type<T>, false>{params}, grad);
  else write_gradient<T>(device, log_hz, GridGradientOp<opmath_type<T>, true>{params}, grad);
}

template <>
const CoxGridEntryPoints& get_entry_points() {
  return kCoxGridEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
