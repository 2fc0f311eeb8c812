// The CPU matrix kernels of the square form, for an (n, n) log_hz with any strides.
//
// Forward, each column gets the sum of coefficient * exp(log_hz) over the other rows that are at
// risk for its event. Backward, each such element gets its term of that sum times a factor of the
// column. Both go through a few rows at a time, with SIMD vectors along the columns. Elements that
// are not at risk may be NaN.

#include "backends/cpu/row_tile.h"
#include "ops/cox/column_sums_cpu.h"
#include "ops/cox/square/common.h"

namespace survext::SURVEXT_TARGET {
namespace {

template <class opmath_t>
SURVEXT_INLINE SquareRow<Vector<opmath_t>> broadcast_row(const SquareKeys<opmath_t>& keys,
                                                         int64_t row) {
  return {splat<opmath_t>(row), splat(keys.entry_slot[row]), splat(keys.exit_slot[row]),
          splat(keys.weight[row])};
}

template <class opmath_t>
SURVEXT_INLINE SquareColumn<Vector<opmath_t>> load_columns(const SquareKeys<opmath_t>& keys,
                                                           int64_t first_column) {
  return {get_lane_indices<opmath_t>() + static_cast<opmath_t>(first_column),
          load(keys.event_slot + first_column), load(keys.efron_coefficient + first_column)};
}

// kRowBatch rows of a tile. Rows past the end of the matrix are in no risk set, and point to the
// last row's memory.
template <class T>
struct RowBatch {
  using opmath_t = opmath_type<T>;
  using V = Vector<opmath_t>;

  const T* log_hz[kRowBatch];
  const T* tile_end;
  SquareRow<V> rows[kRowBatch];
  V min_entry_slot, max_exit_slot;

  RowBatch(const SquareKeys<opmath_t>& keys, const RowTile<T>& tile, Range tile_rows,
           int64_t first_row)
      : tile_end(tile.end), min_entry_slot(splat<opmath_t>(kInfinity)), max_exit_slot{} {
    for (int i = 0; i < kRowBatch; ++i) {
      log_hz[i] = tile.get_row(min(first_row + i, tile_rows.end - 1) - tile_rows.begin);
      rows[i] = broadcast_row(keys, first_row + i);
      min_entry_slot = min(min_entry_slot, rows[i].entry_slot);
      max_exit_slot = max(max_exit_slot, rows[i].exit_slot);
    }
  }

  // False if no row can be at risk in any of the columns: half of a matrix whose rows are sorted.
  bool intersects(const SquareColumn<V>& columns) const {
    return is_any_set(is_at_risk(SquareRow<V>{{}, min_entry_slot, max_exit_slot, {}}, columns));
  }
};

template <class T, class opmath_t>
SURVEXT_INLINE void add_row_batch(const RowBatch<T>& batch, const SquareKeys<opmath_t>& keys,
                                  int64_t column_count, opmath_t* offsets, double* sums) {
  using V = Vector<opmath_t>;
  for (int64_t column = 0; column < column_count; column += kLanes<opmath_t>) {
    const SquareColumn<V> columns = load_columns(keys, column);
    if (!batch.intersects(columns)) continue;
    add_to_columns(
        offsets + column, sums + column,
        [&](int i) {
          const V elements = load(batch.log_hz[i] + column, batch.tile_end);
          return is_off_diagonal_at_risk(batch.rows[i], columns) ? elements
                                                                 : splat<opmath_t>(-kInfinity);
        },
        [&](int i) { return get_hazard_coefficient(batch.rows[i], columns); });
  }
}

template <class T, class opmath_t>
SURVEXT_INLINE void write_row_gradient(const SquareGradientParams<opmath_t>& params, int64_t row,
                                       int64_t column_count, const T* log_hz, const T* tile_end,
                                       T* output) {
  using V = Vector<opmath_t>;
  const SquareRow<V> row_keys = broadcast_row(params.keys, row);
  const V unused = splat(*params.unused);
  for (int64_t column = 0; column < column_count; column += kLanes<opmath_t>) {
    const SquareColumn<V> columns = load_columns(params.keys, column);
    const V hazard = math::exp(load(log_hz + column, tile_end) - load(params.offset + column));
    const V gradient =
        get_hazard_coefficient(row_keys, columns) * load(params.factor + column) * hazard;
    store(output + column, output + column_count,
          is_at_risk(row_keys, columns) ? gradient : unused);
  }
  output[row] = from_opmath<T>(params.diagonal[row]);  // Overwrites what the loop stored there.
}

}  // namespace

int select_square_partition_count(const Device& device, int64_t row_count) {
  return device.select_matrix_partition_count(row_count * row_count / 4);
}

// Tiles are assigned round-robin, which balances the threads also when the rows are sorted.
template <class T, class opmath_t>
void sum_square_columns(const Device& device, const MatrixView& log_hz,
                        const SquareSumParams<opmath_t>& params) {
  const int64_t size = log_hz.row_count;
  const RowTileBuffer<T> input(device, log_hz, params.partition_count);
  run_partitions(params.partition_count, device.get_thread_count(), [=](int partition) {
    opmath_t* offsets = params.offset + partition * params.partition_stride;
    double* sums = params.sum + partition * params.partition_stride;
    clear_columns(offsets, sums, params.partition_stride);
    for (int64_t index = partition; index * kTileRows < size; index += params.partition_count) {
      const Range rows = get_tile_rows(index, size);
      const RowTile<T> tile = input.read(partition, rows);
      for (int64_t row = rows.begin; row < rows.end; row += kRowBatch) {
        add_row_batch(RowBatch<T>(params.keys, tile, rows, row), params.keys, size, offsets, sums);
      }
    }
  });
}

template <class T, class opmath_t>
void write_square_gradient(const Device& device, const MatrixView& log_hz,
                           const SquareGradientParams<opmath_t>& params, const MatrixView& grad) {
  const int64_t size = log_hz.row_count;
  const int partition_count = select_square_partition_count(device, size);
  const RowTileBuffer<T> input(device, log_hz, partition_count);
  const RowTileBuffer<T> output(device, grad, partition_count);
  device.advise_huge_pages(grad.data, size * size * sizeof(T));
  run_partitions(partition_count, device.get_thread_count(), [=](int partition) {
    const Range tiles = get_partition_range(ceil_div(size, kTileRows), partition, partition_count);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Range rows = get_tile_rows(index, size);
      const RowTile<T> input_tile = input.read(partition, rows);
      const RowTile<T> output_tile = output.get_output_tile(partition, rows);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        write_row_gradient(params, row, size, input_tile.get_row(row - rows.begin), input_tile.end,
                           output_tile.get_row(row - rows.begin));
      }
      output.write_back(output_tile, rows);
    }
  });
}

template <>
const CoxSquareEntryPoints& get_entry_points() {
  return kCoxSquareEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
