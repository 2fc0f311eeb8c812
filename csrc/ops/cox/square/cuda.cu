// The CUDA matrix kernels of the square form, for an (n, n) `log_hz` with any strides.
//
// Forward, column k gets the sum of coefficient * exp(log_hz[i][k]) over the rows i != k that are
// at risk at the event of row k, separately for each partition of the rows. The coefficient is the
// row's weight, times Efron's coefficient if the row is in the same event group. Backward, each
// such element gets its term of that sum times a factor of the column. Other elements may be NaN.

#include "backends/cuda/gradient_writer.cuh"
#include "backends/cuda/tile.cuh"
#include "ops/cox/column_sums.cuh"
#include "ops/cox/square/common.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t>
struct alignas(16) RowKeys : SquareRow<opmath_t> {};

template <class opmath_t>
SURVEXT_INLINE RowKeys<opmath_t> load_row_keys(const SquareKeys<opmath_t>& keys, int32_t i) {
  return {{static_cast<opmath_t>(i), keys.entry_slot[i], keys.exit_slot[i], keys.weight[i]}};
}

template <class opmath_t>
SURVEXT_INLINE SquareColumn<opmath_t> load_column_keys(const SquareKeys<opmath_t>& keys,
                                                       int32_t k) {
  return {static_cast<opmath_t>(k), keys.event_slot[k], keys.efron_coefficient[k]};
}

// A thread sums four columns over its rows of each tile. Indices past the end of the matrix are
// clamped to n, where the padding of the keys is never at risk.
template <class T, class Tiling>
struct SumSquareColumns {
  using opmath_t = opmath_type<T>;
  static constexpr int kMinBlocksPerSm =
      get_min_blocks_per_sm(sizeof(T) == 8 || Tiling::kThreadsPerColumn == kWarpSize);
  static constexpr int kCachedRows = 512;

  union Shared {
    RowKeys<opmath_t> rows[kCachedRows];  // (tile, fragment row, thread row)
    LogScaledValue sums[Tiling::kThreadsPerColumn][Tiling::kColumnCount];
  };

  MatrixView log_hz;
  SquareSumParams<opmath_t> params;
  Tiling tiling;

  SURVEXT_INLINE void operator()() const {
    const int32_t n = log_hz.row_count;
    Shared& shared = get_shared_memory<Shared>();
    SquareColumn<opmath_t> columns[kFragmentSize];
    ColumnSum<opmath_t> sums[kFragmentSize];
    SURVEXT_UNROLL
    for (int c = 0; c < kFragmentSize; ++c)
      columns[c] = load_column_keys(params.keys,
                                    min(tiling.get_first_column() + Tiling::get_tile_column(c), n));

    for (int32_t first_row = tiling.get_row_begin(); first_row < tiling.get_row_end();
         first_row += kCachedRows) {
#pragma unroll 1
      for (int i = threadIdx.x; i < kCachedRows; i += kBlockThreads) {
        const int tile_row = Tiling::get_tile_row(i % Tiling::kThreadsPerColumn,
                                                  i / Tiling::kThreadsPerColumn % kFragmentSize);
        shared.rows[i] =
            load_row_keys(params.keys, min(first_row + i - i % Tiling::kRowCount + tile_row, n));
      }
      __syncthreads();
      const int count = min(+kCachedRows, tiling.get_row_end() - first_row);
#pragma unroll 1
      for (int i = 0; i < count; i += Tiling::kRowCount)
        add_tile(first_row + i, shared.rows + i + Tiling::get_thread_row(), columns, sums);
      __syncthreads();
    }

    SURVEXT_UNROLL
    for (int c = 0; c < kFragmentSize; ++c)
      shared.sums[Tiling::get_thread_row()][Tiling::get_tile_column(c)] = {sums[c].sum,
                                                                           sums[c].offset};
    __syncthreads();
    const int32_t k = tiling.get_first_column() + threadIdx.x;
    if (threadIdx.x >= Tiling::kColumnCount || k >= n) return;
    LogScaledValue total;
#pragma unroll 1
    for (int t = 0; t < Tiling::kThreadsPerColumn; ++t) total = total + shared.sums[t][threadIdx.x];
    params.offset[tiling.get_partition() * params.partition_stride + k] = total.log_scale;
    params.sum[tiling.get_partition() * params.partition_stride + k] = total.mantissa;
  }

  SURVEXT_INLINE void add_tile(int32_t first, const RowKeys<opmath_t>* cached_rows,
                               const SquareColumn<opmath_t> (&columns)[kFragmentSize],
                               ColumnSum<opmath_t> (&sums)[kFragmentSize]) const {
    RowKeys<opmath_t> rows[kFragmentSize];
    SURVEXT_UNROLL
    for (int r = 0; r < kFragmentSize; ++r) rows[r] = cached_rows[r * Tiling::kThreadsPerColumn];
    const auto is_summed = [&](int r, int c) -> bool {
      return is_off_diagonal_at_risk(rows[r], columns[c]);
    };
    const auto eta = tiling.template load_fragment<T>(log_hz, first, is_summed);
    SURVEXT_UNROLL
    for (int c = 0; c < kFragmentSize; ++c) {
      sums[c].template add<kFragmentSize>(
          [&](int r) { return is_summed(r, c) ? eta(r, c) : static_cast<opmath_t>(-kInfinity); },
          [&](int r) { return get_hazard_coefficient(rows[r], columns[c]); });
    }
  }
};

int select_square_partition_count(const Device& device, int64_t row_count) {
  return max<int64_t>(
      1, min<int64_t>(row_count / 128, min(device.get_sm_count(), tuning::kSquareMaxPartitions)));
}

template <class T, class opmath_t>
void sum_square_columns(const Device& device, const MatrixView& log_hz,
                        const SquareSumParams<opmath_t>& params) {
  dispatch_tiling<T>(log_hz, params.partition_count, [&](auto tiling) {
    using Kernel = SumSquareColumns<T, decltype(tiling)>;
    device.launch(tiling.get_block_count(), sizeof(typename Kernel::Shared),
                  Kernel{log_hz, params, tiling});
  });
}

template <class opmath_t>
struct SquareGradientOp {
  static constexpr bool kPermutesRows = false, kReadsGlobalMemory = false;
  using RowData = RowKeys<opmath_t>;

  struct alignas(8) ColumnData : SquareColumn<opmath_t> {
    opmath_t offset, factor, diagonal;
  };

  SquareGradientParams<opmath_t> params;

  SURVEXT_INLINE opmath_t load_unused_gradient() const { return *params.unused; }
  SURVEXT_INLINE RowData load_row(int32_t i) const { return load_row_keys(params.keys, i); }

  SURVEXT_INLINE ColumnData load_column(int32_t k) const {
    return {load_column_keys(params.keys, k), params.offset[k], params.factor[k],
            params.diagonal[k]};
  }

  static SURVEXT_INLINE bool needs_log_hz(const RowData& row, const ColumnData& column) {
    return is_off_diagonal_at_risk(row, column);
  }

  SURVEXT_INLINE opmath_t compute(const RowData& row, const ColumnData& column, opmath_t eta,
                                  opmath_t unused_gradient) const {
    const opmath_t at_risk_gradient = get_hazard_coefficient(row, column) * column.factor *
                                      compute_relative_hazard(eta, column.offset);
    return row.index == column.index   ? column.diagonal
           : needs_log_hz(row, column) ? at_risk_gradient
                                       : unused_gradient;
  }
};

template <class T, class opmath_t>
void write_square_gradient(const Device& device, const MatrixView& log_hz,
                           const SquareGradientParams<opmath_t>& params, const MatrixView& grad) {
  write_gradient<T>(device, log_hz, SquareGradientOp<opmath_t>{params}, grad);
}

template <>
const CoxSquareEntryPoints& get_entry_points() {
  return kCoxSquareEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
