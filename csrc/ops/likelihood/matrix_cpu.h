// The part of the CPU's row pass that reads log_hz and writes its gradient, in two arrangements.
//
// AlongRows puts consecutive columns of one item in a SIMD vector, and skips the columns that the
// item does not use. AcrossItems puts one column of consecutive items in a vector, and masks them.
// It suits narrow matrices, which would leave most lanes empty, and many outcomes.
#pragma once

#include "ops/likelihood/column_block_cpu.h"

namespace survext::SURVEXT_TARGET {

// The virtual functions keep the rest of the pass from being compiled for each dtype of log_hz.
template <class opmath_t>
class MatrixPass {
 public:
  // Writes the sums over the interiors to tile.terms, and log_hz to tile.boundary_values. The value
  // of a boundary column that does not exist is arbitrary.
  virtual void sum_interiors(int partition, ItemTile<opmath_t>& tile) const = 0;

  // Writes all of the items' gradient, from tile.factors and tile.boundary_values.
  virtual void write_gradients(int partition, const ItemTile<opmath_t>& tile) const = 0;

 protected:
  ~MatrixPass() = default;
};

// The weights of the interior columns: those of a shared grid, or of each partition's current row.
template <class opmath_t>
class InteriorWeights {
 public:
  InteriorWeights(const Device& device, const LikelihoodArgs& args, int partition_count)
      : args_(args),
        array_count_(has_per_row_grids(args) ? partition_count : 1),
        arrays_(device, array_count_, args.log_hz.matrix.column_count + kTilePadding) {
    for (int i = 0; i < array_count_; ++i) arrays_.clear(i);
    const int32_t end_column = args.log_hz.matrix.column_count - 1;
    if (args.model == HazardModel::discrete) {
      for (int32_t k = 0; k < end_column; ++k) arrays_[0][k] = 1;
    } else if (args.model == HazardModel::piecewise) {
      fill<HazardModel::piecewise>(0, end_column, arrays_[0]);
    } else if (!has_per_row_grids(args)) {
      fill<HazardModel::flexible>(0, end_column, arrays_[0]);
    }
  }

  const opmath_t* get_shared() const { return arrays_[0]; }

  // The weights of the columns before `end_column` are valid until the partition's next call.
  const opmath_t* select_row(int partition, int32_t row, int32_t end_column) const {
    if (!has_per_row_grids(args_)) return get_shared();
    fill<HazardModel::flexible>(row, end_column, arrays_[partition]);
    return arrays_[partition];
  }

  // Writes the weights of a tile's per-row grids, which have at most kBlockColumns points.
  __attribute__((noinline)) void fill_block(Range rows, ColumnBlock<opmath_t>& weights) const {
    RowGrid{args_.grid, 0}.visit([&](auto first_grid) {
      using Grid = decltype(first_grid);
      alignas(64) ColumnBlock<std::conditional_t<sizeof(first_grid[0]) == 4, float, double>> points;
      load_grid_block(args_.grid, rows, points);
      const MatrixView grids{points, kTileItems, first_grid.size, 1, kTileItems, args_.grid.dtype};
      const auto fill_column = [&, count = get_padded_size(rows)](int32_t k) {
        for (int i = 0; i < count; ++i) {
          weights[k][i] = Grid(grids, i).template get_trapezoid_weight<opmath_t>(k);
        }
      };
      for (int32_t k = 0; k + 1 < first_grid.size; ++k) fill_column(k);
    });
  }

 private:
  template <HazardModel kModel>
  __attribute__((noinline)) void fill(int32_t row, int32_t end_column,
                                      opmath_t* __restrict weights) const {
    RowGrid{args_.grid, row}.visit([=](auto grid) {
      if (end_column > 0) weights[0] = compute_interior_weight<opmath_t>(kModel, grid, 0);
      for (int32_t k = 1; k < end_column; ++k) {
        weights[k] = compute_interior_weight<opmath_t>(kModel, grid, k);
      }
    });
  }

  const LikelihoodArgs& args_;
  int array_count_;
  PartitionArrays<opmath_t> arrays_;
};

// For a single outcome.
template <class T, class Interior, class opmath_t = opmath_type<T>>
class AlongRows final : public MatrixPass<opmath_t> {
 public:
  // The forward pass gives a `grad` of 0 rows.
  AlongRows(const Device& device, const MatrixView& log_hz, const MatrixView& grad,
            const InteriorWeights<opmath_t>& weights, int partition_count)
      : log_hz_(log_hz),
        input_(device, log_hz, partition_count),
        output_(device, grad, partition_count),
        weights_(weights),
        column_count_(log_hz.column_count),
        rows_per_step_(log_hz.column_stride == 1 && (grad.row_count == 0 || grad.column_stride == 1)
                           ? kTileItems
                           : kTileRows) {}

  void sum_interiors(int partition, ItemTile<opmath_t>& tile) const override {
    const int32_t last_column = column_count_ - 1;
    for_each_row_tile(tile, [&](Range rows, int first_position) {
      const RowTile<T> input = input_.read(partition, rows);
      for (int r = 0; r < get_size(rows); ++r) {
        const int i = first_position + r;
        prefetch_item(tile, i + kRowsAhead);
        const InteriorColumns<int32_t> columns = tile.get_columns(i);
        const T* const log_hz = input.get_row(r);
        const opmath_t* const weights = weights_.select_row(partition, rows.begin + r, columns.end);
        tile.terms[i] = sum_interior(log_hz, input.end, weights, columns);
        for (int j = tile.boundaries.begin; j < tile.boundaries.end; ++j) {
          const int32_t column = min(max(columns.get_boundary_column(j), 0), last_column);
          tile.boundary_values[j][i] = to_opmath(log_hz[column]);
        }
      }
    });
  }

  void write_gradients(int partition, const ItemTile<opmath_t>& tile) const override {
    for_each_row_tile(tile, [&](Range rows, int first_position) {
      const RowTile<T> input = input_.read(partition, rows);
      const RowTile<T> output = output_.get_output_tile(partition, rows);
      for (int r = 0; r < get_size(rows); ++r) {
        const int i = first_position + r;
        prefetch_item(tile, i + kRowsAhead);
        const InteriorColumns<int32_t> columns = tile.get_columns(i);
        const T* const log_hz = input.get_row(r);
        T* const gradient = output.get_row(r);
        const opmath_t* const weights = weights_.select_row(partition, rows.begin + r, columns.end);
        const opmath_t factor = tile.factors[i];
        // Clearing each row here, and not the whole tile first, overlaps the cache misses with exp.
        for (int32_t k = 0, end = column_count_; k < end; k += Batch::kElementCount) {
          store_batch(gradient + k, output.end, Batch{});
        }
        for (int32_t k = columns.begin; k < columns.end; k += Batch::kElementCount) {
          const Batch values =
              Interior::compute_derivative(factor * Batch::load_from(weights + k),
                                           load_columns(log_hz + k, columns.end - k, input.end));
          store_batch(gradient + k, output.end, keep_first(values, columns.end - k));
        }
        for (int j = tile.boundaries.begin; j < tile.boundaries.end; ++j) {
          const int32_t column = columns.get_boundary_column(j);
          if (column < 0 || column >= column_count_) continue;
          gradient[column] = from_opmath<T>(tile.boundary_values[j][i]);
        }
      }
      output_.write_back(output, rows);
    });
  }

 private:
  using V = Vector<opmath_t>;
  using Batch = VectorBatch<opmath_t, 2>;  // A longer one would add unused columns to each row.
  static constexpr int kRowsAhead = 16, kLaneCount = kLanes<opmath_t>;

  // Loads a batch of which only `count` elements matter. If the second vector has none of
  // them, it repeats the first, so that it touches no further cache line.
  static SURVEXT_INLINE Batch load_columns(const T* address, int32_t count, const T* tile_end) {
    if (!SURVEXT_LIKELY(tile_end - address >= Batch::kElementCount)) {
      return Batch::load_from(address, tile_end);
    }
    const T* const second = address + (count > kLaneCount) * kLaneCount;
    return Batch::generate([=](int j) { return load(j == 0 ? address : second); });
  }

  // Returns `x` with 0 from element `count` on.
  static SURVEXT_INLINE Batch keep_first(const Batch& x, int32_t count) {
    using Index = IndexVector<opmath_t>;
    const Index lanes = __builtin_convertvector(get_lane_indices<opmath_t>(), Index);
    return Batch::generate([&](int j) { return lanes + j * kLaneCount < count ? x[j] : V{}; });
  }

  static SURVEXT_INLINE double sum_interior(const T* log_hz, const T* tile_end,
                                            const opmath_t* weights,
                                            InteriorColumns<int32_t> columns) {
    constexpr int32_t kChunkSize = 32 * Batch::kElementCount;  // A longer float sum loses accuracy.
    double total = 0;
    for (int32_t k = columns.begin; k < columns.end;) {
      V sum{};
      const int32_t chunk_end = min(k + kChunkSize, columns.end);
      for (; k < chunk_end; k += Batch::kElementCount) {
        const Batch value = Interior::template compute_value<opmath_t>(
            Batch::load_from(weights + k), load_columns(log_hz + k, columns.end - k, tile_end));
        sum += keep_first(value, columns.end - k).add_vectors();
      }
      total += sum_lanes<opmath_t>(sum);
    }
    return total;
  }

  // The hardware prefetcher does not follow reads that stop at a different column in each row. The
  // loop has the same length for every row, so that its branch is predicted.
  SURVEXT_INLINE void prefetch_item(const ItemTile<opmath_t>& tile, int i) const {
    if (i >= get_size(tile.items) || log_hz_.column_stride != 1) return;
    constexpr int32_t kLineElements = 64 / sizeof(T);
    const T* const row = get_row_pointer<T>(log_hz_, tile.items.begin + i);
    const int32_t first = max(tile.interior_begin[i] - 2, 0),
                  last = max(tile.interior_end[i] + 1, 0);
    const int32_t end = first + min(column_count_ + kLineElements, 16 * kLineElements);
#pragma GCC unroll 1
    for (int32_t k = first; k < end; k += kLineElements) prefetch(row + min(k, last));
  }

  // Calls callback(rows, the position of rows.begin in `tile`).
  template <class Fn>
  SURVEXT_INLINE void for_each_row_tile(const ItemTile<opmath_t>& tile, Fn callback) const {
    for (int i = 0; i < kRowsAhead; ++i) prefetch_item(tile, i);
    for (int64_t row = tile.items.begin; row < tile.items.end; row += rows_per_step_) {
      callback(Range{row, min(row + rows_per_step_, tile.items.end)}, row - tile.items.begin);
    }
  }

  MatrixView log_hz_;
  RowTileBuffer<T> input_, output_;
  const InteriorWeights<opmath_t>& weights_;
  int32_t column_count_;
  int rows_per_step_;  // Only rows that are copied are limited to the capacity of a RowTileBuffer.
};

// Per-row grids must have at most kBlockColumns points.
template <class opmath_t, class Interior>
class AcrossItems final : public MatrixPass<opmath_t> {
 public:
  template <class T>
  AcrossItems(T, const LikelihoodArgs& args, const OutcomeMatrices& grad,
              const InteriorWeights<opmath_t>& weights)
      : log_hz_(args.log_hz),
        grad_(grad),
        outcome_count_(args.outcomes.column_count),
        weights_(weights),
        has_per_row_grids_(has_per_row_grids(args)),
        log_hz_prefetcher_(args.log_hz, outcome_count_),
        grad_prefetcher_(grad, outcome_count_),
        grid_prefetcher_({args.grid, 0}, 1),
        load_block_(copy_column_block<T, false>),
        store_block_(copy_column_block<T, true>) {}

  void sum_interiors(int, ItemTile<opmath_t>& tile) const override {
    const int count = get_padded_size(tile.items);
    const bool has_several_blocks = log_hz_.matrix.column_count > kBlockColumns;
    TileArray<double> totals;  // A long float sum would lose accuracy.
    if (has_several_blocks) memset(totals, 0, sizeof(totals));
    const TileWeights weights(*this, tile.items);
    for_each_block(tile, [&](Range columns, int interior_width, ColumnBlock<opmath_t>& block) {
      for (int i = 0; i < count; i += Batch::kElementCount) {
        prefetch_next_tile(tile.items.begin + i);
        const BatchInteriors interiors(tile, i);
        Batch sum{};
        for (int k = 0; k < interior_width; ++k) {
          const Batch value = Interior::template compute_value<opmath_t>(
              weights.load(columns.begin + k, i), Batch::load_from(block[k] + i));
          sum = sum + interiors.keep(value, columns.begin + k);
        }
        store_batch(tile.terms + i, sum);
        for (int j = tile.boundaries.begin; j < tile.boundaries.end; ++j) {
          const BoundarySelector selector(interiors, j, columns.begin);
          Batch value = Batch::load_from(tile.boundary_values[j] + i);
          Index column{};
          for (int k = 0; k < get_size(columns); ++k, column += 1) {
            value = selector.select(column, Batch::load_from(block[k] + i), value);
          }
          store_batch(tile.boundary_values[j] + i, value);
        }
      }
      for (int i = 0; i < count && has_several_blocks; ++i) totals[i] += tile.terms[i];
    });
    for (int i = 0; i < count && has_several_blocks; ++i) tile.terms[i] = totals[i];
  }

  void write_gradients(int, const ItemTile<opmath_t>& tile) const override {
    const int count = get_padded_size(tile.items);
    const TileWeights weights(*this, tile.items);
    for_each_block(tile, [&](Range columns, int interior_width, ColumnBlock<opmath_t>& block) {
      for (int i = 0; i < count; i += Batch::kElementCount) {
        prefetch_next_tile(tile.items.begin + i);
        const BatchInteriors interiors(tile, i);
        for (int k = 0; k < interior_width; ++k) {
          const Batch gradient = Interior::compute_derivative(
              weights.load(columns.begin + k, i) * Batch::load_from(tile.factors + i),
              Batch::load_from(block[k] + i));
          store_batch(block[k] + i, interiors.keep(gradient, columns.begin + k));
        }
        if (interior_width < get_size(columns)) store_batch(block[interior_width] + i, Batch{});
        for (int j = tile.boundaries.begin; j < tile.boundaries.end; ++j) {
          const BoundarySelector selector(interiors, j, columns.begin);
          const Batch value = Batch::load_from(tile.boundary_values[j] + i);
          Index column{};
          for (int k = 0; k < get_size(columns); ++k, column += 1) {
            store_batch(block[k] + i,
                        selector.select(column, value, Batch::load_from(block[k] + i)));
          }
        }
      }
      store_block_(grad_, outcome_count_, tile.items, columns, block);
    });
  }

 private:
  using V = Vector<opmath_t>;
  using Index = IndexVector<opmath_t>;
  using CopyBlock = void (*)(const OutcomeMatrices&, int64_t, Range, Range, ColumnBlock<opmath_t>&);

  static constexpr int kLaneCount = kLanes<opmath_t>;
  static constexpr int kVectorCount = kBatchVectors<opmath_t>;
  using Batch = VectorBatch<opmath_t, kVectorCount>;

  // The interior weights of a tile's items.
  class TileWeights {
   public:
    SURVEXT_INLINE TileWeights(const AcrossItems& pass, Range items)
        : shared_(Interior::kHasWeights && pass.has_per_row_grids_ ? nullptr
                                                                   : pass.weights_.get_shared()) {
      if (!shared_) pass.weights_.fill_block(items, per_row_);
    }

    SURVEXT_INLINE Batch load(int32_t column, int i) const {
      return !Interior::kHasWeights || shared_ ? Batch(shared_[column])
                                               : Batch::load_from(per_row_[column] + i);
    }

   private:
    const opmath_t* const shared_;
    alignas(64) ColumnBlock<opmath_t> per_row_;
  };

  SURVEXT_INLINE void prefetch_next_tile(int64_t first_item) const {
    log_hz_prefetcher_.prefetch_items(first_item, Batch::kElementCount);
    grad_prefetcher_.prefetch_items(first_item, Batch::kElementCount);
    if (has_per_row_grids_) grid_prefetcher_.prefetch_items(first_item, Batch::kElementCount);
  }

  // The interiors of a batch of items, from position i on.
  class BatchInteriors {
   public:
    SURVEXT_INLINE BatchInteriors(const ItemTile<opmath_t>& tile, int i)
        : begin_(tile.interior_begin + i),
          end_(tile.interior_end + i),
          has_start_(tile.interior_begin != tile.zeros) {}

    SURVEXT_INLINE Index get_boundary_columns(int boundary, int vector) const {
      const Index bound =
          load_converted<Index>((boundary < 2 ? begin_ : end_) + vector * kLaneCount);
      return InteriorColumns<Index>{bound, bound}.get_boundary_column(boundary);
    }

    // Returns `x` with 0 for each item whose interior lacks `column`.
    SURVEXT_INLINE Batch keep(const Batch& x, int32_t column) const {
      const auto is_before = [=](const int32_t* bounds, int j) {
        return column < load_converted<Index>(bounds + j * kLaneCount);
      };
      const Batch before_end =
          Batch::generate([&](int j) { return is_before(end_, j) ? x[j] : V{}; });
      if (!has_start_) return before_end;
      return Batch::generate([&](int j) { return is_before(begin_, j) ? V{} : before_end[j]; });
    }

   private:
    const int32_t *begin_, *end_;
    bool has_start_;
  };

  // The column of one boundary, for a batch of items, counted from `first_column`.
  class BoundarySelector {
   public:
    SURVEXT_INLINE BoundarySelector(const BatchInteriors& interiors, int boundary,
                                    int32_t first_column) {
      SURVEXT_UNROLL
      for (int j = 0; j < kVectorCount; ++j) {
        columns_[j] = interiors.get_boundary_columns(boundary, j) - first_column;
      }
    }

    SURVEXT_INLINE Batch select(Index column, const Batch& if_equal, const Batch& other) const {
      return Batch::generate([&](int j) { return columns_[j] == column ? if_equal[j] : other[j]; });
    }

   private:
    Index columns_[kVectorCount];
  };

  // Calls callback(columns, how many of them can be interior, their log hazards).
  template <class Fn>
  SURVEXT_INLINE void for_each_block(const ItemTile<opmath_t>& tile, Fn callback) const {
    alignas(64) ColumnBlock<opmath_t> block;
    const int64_t column_count = log_hz_.matrix.column_count;
    const int count = get_size(tile.items), padding = get_padded_size(tile.items) - count;
    for (int64_t begin = 0; begin < column_count; begin += kBlockColumns) {
      const Range columns{begin, min(begin + kBlockColumns, column_count)};
      load_block_(log_hz_, outcome_count_, tile.items, columns, block);
      for (int k = 0; padding > 0 && k < get_size(columns); ++k) {
        memset(block[k] + count, 0, padding * sizeof(opmath_t));
      }
      callback(columns, min(columns.end, column_count - 1) - begin, block);
    }
  }

  OutcomeMatrices log_hz_, grad_;
  int64_t outcome_count_;
  const InteriorWeights<opmath_t>& weights_;
  bool has_per_row_grids_;
  NextTilePrefetcher log_hz_prefetcher_, grad_prefetcher_, grid_prefetcher_;
  CopyBlock load_block_, store_block_;
};

}  // namespace survext::SURVEXT_TARGET
