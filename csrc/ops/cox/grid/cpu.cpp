// The CPU matrix kernels of the grid form, for a chunk of log_hz with any strides.
//
// A row's interior columns lie strictly between the columns of its `start` and its `time`. Forward,
// each (stratum, column) gets the sum of weight * exp(log_hz) over the rows for which the column is
// interior. Backward, each interior element gets its term of that sum times a factor of the
// (stratum, column). Each thread processes one partition of the rows, in stratum order, with SIMD
// vectors along the columns. Elements that are not used may be NaN.

#include "backends/cpu/row_tile.h"
#include "ops/cox/column_sums_cpu.h"
#include "ops/cox/grid/common.h"

namespace survext::SURVEXT_TARGET {
namespace {

// Calls `callback(begin, count)` for consecutive ranges of a partition's `grid_rows`. Each range is
// in one stratum and fits in a RowTile.
template <class Fn>
SURVEXT_INLINE void for_each_tile(const GridPartitions& params, int partition, Fn callback) {
  const int64_t end = params.get_end(partition);
  for (int64_t begin = params.get_begin(partition), count; begin < end; begin += count) {
    count = min<int64_t>(kTileRows, end - begin);
    while (params.get_stratum_index(begin + count - 1) != params.get_stratum_index(begin)) --count;
    callback(begin, count);
  }
}

bool is_first_of_stratum(const GridPartitions& params, int partition, int64_t index) {
  return index == params.get_begin(partition) ||
         params.get_stratum_index(index - 1) != params.get_stratum_index(index);
}

template <class T>
SURVEXT_INLINE void prefetch_grid_row(const RowTileBuffer<T>& input, const GridPartitions& params,
                                      int64_t index) {
  const GridRow& grid_row = params.grid_rows[min(index, params.row_count - 1)];
  if (is_present(params.weights)) prefetch(params.weights, grid_row.row);
  input.prefetch_row(params.get_chunk_row(grid_row), grid_row.boundary_columns.first + 1,
                     grid_row.boundary_columns.last);
}

// One row's boundary columns and weight, in every lane. Columns are exact in opmath_t, as K <=
// 2^22.
template <class opmath_t>
struct InteriorColumns {
  Vector<opmath_t> first, last, weight;

  InteriorColumns() = default;
  InteriorColumns(const GridPartitions& params, const GridRow& grid_row)
      : first(splat<opmath_t>(grid_row.boundary_columns.first)),
        last(splat<opmath_t>(grid_row.boundary_columns.last)),
        weight(splat<opmath_t>(params.get_weight(grid_row))) {}

  auto contains(Vector<opmath_t> columns) const { return (first < columns) & (columns < last); }
};

// The running column sums of one stratum. Only the SIMD vectors of columns that contain one of its
// segments are summed, because a small stratum on a wide grid has few.
template <class opmath_t>
struct StratumSums {
  opmath_t* offsets;
  double* sums;
  int32_t* vector_columns;  // The first column of each such vector, in ascending order.
  int32_t vector_count = 0;

  void reset(const CoxGridState& state, int32_t stratum_index) {
    vector_count = 0;
    const int32_t end = state.stratum_begin[stratum_index + 1];
    for (int32_t segment = state.stratum_begin[stratum_index]; segment < end; ++segment) {
      const int32_t column = state.segments[segment].column / kLanes<opmath_t> * kLanes<opmath_t>;
      if (vector_count > 0 && vector_columns[vector_count - 1] == column) continue;
      vector_columns[vector_count++] = column;
      clear_columns(offsets + column, sums + column, kLanes<opmath_t>);
    }
  }

  LogScaledValue get_sum(int32_t column) const {
    return GridSumParams::to_log_scaled(sums[column], offsets[column]);
  }
};

// Adds up to kRowBatch rows. get_row(i) points to the log hazards of grid_rows[i].
template <class T, class opmath_t, class GetRow>
SURVEXT_INLINE void add_row_batch(const GridPartitions& params, const GridRow* grid_rows, int count,
                                  GetRow get_row, const T* tile_end,
                                  const StratumSums<opmath_t>& stratum) {
  const T* log_hz[kRowBatch];
  InteriorColumns<opmath_t> interiors[kRowBatch];
  int32_t begin_column = INT32_MAX, end_column = 0;  // They enclose all the rows' interiors.
  for (int i = 0; i < kRowBatch; ++i) {
    const GridRow grid_row = i < count ? grid_rows[i] : GridRow{grid_rows[0].row, 0, {-1, -1}};
    const BoundaryColumns boundary = grid_row.boundary_columns;
    log_hz[i] = get_row(min(i, count - 1));
    interiors[i] = InteriorColumns<opmath_t>(params, grid_row);
    begin_column = min(begin_column, boundary.last < 0 ? INT32_MAX : boundary.first + 1);
    end_column = max(end_column, boundary.last);
  }
  for (int32_t j = 0; j < stratum.vector_count && stratum.vector_columns[j] < end_column; ++j) {
    const int32_t column = stratum.vector_columns[j];
    if (column + kLanes<opmath_t> <= begin_column) continue;
    const Vector<opmath_t> columns = get_lane_indices<opmath_t>() + static_cast<opmath_t>(column);
    add_to_columns(
        stratum.offsets + column, stratum.sums + column,
        [&](int i) {
          const Vector<opmath_t> elements = load(log_hz[i] + column, tile_end);
          return interiors[i].contains(columns) ? elements : splat<opmath_t>(-kInfinity);
        },
        [&](int i) { return interiors[i].weight; });
  }
}

// `output` holds zeros. A row's last vector overlaps the previous one, to stay inside the row.
template <class T, class opmath_t>
SURVEXT_INLINE void write_interior_gradient(const GridPartitions& params, const GridRow& grid_row,
                                            const opmath_t* factors, const opmath_t* offsets,
                                            const T* log_hz, const T* tile_end, T* output) {
  using V = Vector<opmath_t>;
  const InteriorColumns<opmath_t> interior(params, grid_row);
  const int32_t column_count = params.column_count;
  const BoundaryColumns boundary = grid_row.boundary_columns;
  for (int32_t next = boundary.first + 1; next < boundary.last; next += kLanes<opmath_t>) {
    const int32_t column = max(min(next, column_count - kLanes<opmath_t>), 0);
    const V factor = load(factors + column);
    const V columns = get_lane_indices<opmath_t>() + static_cast<opmath_t>(column);
    const V gradient = interior.weight * factor *
                       math::exp(load(log_hz + column, tile_end) - load(offsets + column));
    store(output + column, output + column_count,
          (interior.contains(columns) & (factor != 0)) ? gradient : V{});
  }
}

}  // namespace

// One partition for each thread.
int64_t select_grid_partition_rows(const Device& device, const MatrixView& matrix) {
  const int partition_count =
      device.select_matrix_partition_count(matrix.row_count * (8 + matrix.column_count / 4));
  return max<int64_t>(ceil_div(matrix.row_count, partition_count), 1);
}

template <class T>
void sum_grid_columns(const Device& device, const MatrixView& log_hz, const GridSumParams& params) {
  using opmath_t = opmath_type<T>;
  const RowTileBuffer<T> input(device, log_hz, params.partition_count);
  const PartitionArrays<opmath_t> offsets(device, params.partition_count, params.column_count);
  const PartitionArrays<double> sums(device, params.partition_count, params.column_count);
  const PartitionArrays<int32_t> columns(device, params.partition_count, params.column_count);
  run_partitions(params.partition_count, device.get_thread_count(), [=](int partition) {
    StratumSums<opmath_t> stratum{offsets[partition], sums[partition], columns[partition]};
    // `last_stratum_sums` reads every column.
    clear_columns(stratum.offsets, stratum.sums, params.column_count);
    for_each_tile(params, partition, [&](int64_t begin, int count) {
      const int32_t stratum_index = params.get_stratum_index(begin);
      if (is_first_of_stratum(params, partition, begin)) stratum.reset(params.state, stratum_index);
      const GridRow* grid_rows = params.grid_rows + begin;
      const RowTile<T> tile = input.gather(partition, count, params.in_row_order, [&](int i) {
        return params.get_chunk_row(grid_rows[i]);
      });
      for (int first = 0; first < count; first += kRowBatch) {
        const int batch_size = min(kRowBatch, count - first);
        for (int i = 0; i < batch_size; ++i) {
          prefetch_grid_row(input, params, begin + first + i + 2 * kRowBatch);
        }
        const auto get_row = [&](int i) {
          return input.get_gathered_row(tile, first + i,
                                        params.get_chunk_row(grid_rows[first + i]));
        };
        add_row_batch(params, grid_rows + first, batch_size, get_row, tile.end, stratum);
      }
      if (begin + count == params.get_end(partition)) {
        for (int64_t column = 0; column < params.column_count; ++column) {
          params.last_stratum_sums[column * params.partition_count + partition] =
              stratum.get_sum(column);
        }
      }
      if (params.get_stratum_index(begin + count) == stratum_index) return;
      const int32_t end = params.state.stratum_begin[stratum_index + 1];
      for (int32_t segment = params.state.stratum_begin[stratum_index]; segment < end; ++segment) {
        LogScaledValue& total = params.interior_sums[segment];
        total = total + stratum.get_sum(params.state.segments[segment].column);
      }
    });
  });
}

template <class T>
void write_grid_gradient(const Device& device, const MatrixView& log_hz,
                         const GridGradientParams& params, const MatrixView& grad) {
  using opmath_t = opmath_type<T>;
  device.advise_huge_pages(grad.data, params.row_count * params.column_count * sizeof(T));
  if (params.state.cox.header->status & kInvalid) return fill_with_nan<T>(grad);
  const RowTileBuffer<T> input(device, log_hz, params.partition_count);
  const RowTileBuffer<T> output(device, grad, params.partition_count);
  const PartitionArrays<opmath_t> all_factors(device, params.partition_count, params.column_count);
  const PartitionArrays<opmath_t> all_offsets(device, params.partition_count, params.column_count);
  run_partitions(params.partition_count, device.get_thread_count(), [=](int partition) {
    opmath_t *const factors = all_factors[partition], *const offsets = all_offsets[partition];
    all_offsets.clear(partition);
    for_each_tile(params, partition, [&](int64_t begin, int count) {
      if (is_first_of_stratum(params, partition, begin)) {
        all_factors.clear(partition);
        const int32_t* range = params.state.stratum_begin + params.get_stratum_index(begin);
        for (int32_t segment = range[0]; segment < range[1]; ++segment) {
          const int32_t column = params.state.segments[segment].column;
          factors[column] = params.segment_gradients[segment].factor;
          offsets[column] = params.segment_gradients[segment].offset;
        }
      }
      const GridRow* grid_rows = params.grid_rows + begin;
      const auto get_row = [&](int i) { return params.get_chunk_row(grid_rows[i]); };
      const RowTile<T> input_tile = input.gather(partition, count, params.in_row_order, get_row);
      const RowTile<T> output_tile = output.get_output_tile(partition, {0, params.row_count});
      for (int i = 0; i < count; ++i) {
        prefetch_grid_row(input, params, begin + i + 16);
        const GridRow grid_row = grid_rows[i];
        const BoundaryColumns boundary = grid_row.boundary_columns;
        T* const gradient = output.get_gathered_row(output_tile, i, get_row(i));
        memset(gradient, 0, params.column_count * sizeof(T));
        write_interior_gradient(params, grid_row, factors, offsets,
                                input.get_gathered_row(input_tile, i, get_row(i)), input_tile.end,
                                gradient);
        if (boundary.first >= 0) {
          gradient[boundary.first] = from_opmath<T>(params.first_boundary_gradient[begin + i]);
        }
        if (boundary.last >= 0) {
          gradient[boundary.last] = from_opmath<T>(params.last_boundary_gradient[begin + i]);
        }
      }
      output.scatter(output_tile, count, params.in_row_order, get_row);
    });
  });
}

template <>
const CoxGridEntryPoints& get_entry_points() {
  return kCoxGridEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
