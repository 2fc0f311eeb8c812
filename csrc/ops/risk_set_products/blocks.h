// The division of a product into work items, and the table of partial sums that joins them.
//
// An item is a block of consecutive positions and a tile of columns. A CPU thread takes a wide
// tile, so that it gathers each row once. A CUDA thread takes one column, so that a warp's loads
// coalesce.
#pragma once

#include "ops/risk_set_products/api.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

constexpr int kPositionBlockBits = 8, kPositionBlockSize = 1 << kPositionBlockBits;

// Columns [first, first + width) of contiguous matrices with `stride` columns.
template <int kMaxWidth>
struct ColumnTile {
  int64_t first, stride;
  int width;

  // A row of the tile that a thread accumulates.
  struct Sum {
    double values[kMaxWidth] = {};
  };

  SURVEXT_HOST_DEVICE static int64_t get_count(int64_t column_count) {
    return ceil_div(column_count, kMaxWidth);
  }

  SURVEXT_INLINE ColumnTile(int64_t tile_index, int64_t column_count)
      : first(tile_index * kMaxWidth),
        stride(column_count),
        width(kMaxWidth == 1 ? 1 : min<int64_t>(kMaxWidth, column_count - first)) {}

  SURVEXT_INLINE double* get_row(double* matrix, int64_t row) const {
    return matrix + row * stride + first;
  }

  SURVEXT_INLINE void prefetch_row(double* matrix, int64_t row) const {
    const double* values = get_row(matrix, row);
    for (int i = 0; i < width; i += 8) prefetch(values + i);
    prefetch(values + width - 1);
  }

  SURVEXT_INLINE void clear(double* target) const {
    for (int i = 0; i < width; ++i) target[i] = 0;
  }

  SURVEXT_INLINE void copy(double* __restrict__ target, const double* source) const {
    for (int i = 0; i < width; ++i) target[i] = source[i];
  }

  SURVEXT_INLINE void add(double* __restrict__ target, const double* source,
                          double factor = 1) const {
    for (int i = 0; i < width; ++i) target[i] += factor * source[i];
  }

  // Sets `cell` to `total`, and adds its previous value to `total`: a step of an exclusive scan.
  SURVEXT_INLINE void exchange_and_add(double* __restrict__ total, double* cell) const {
    for (int i = 0; i < width; ++i) {
      const double value = cell[i];
      cell[i] = total[i];
      total[i] += value;
    }
  }
};

template <class Executor>
using ColumnTileFor = ColumnTile<Executor::kHasFastPaths ? 64 : 1>;

// Calls body(index, tile) for each index < count and each tile. `cost` is for one index.
template <class Executor, class Body>
SURVEXT_INLINE void for_each_tile(Executor& executor, int64_t count, int64_t column_count,
                                  int64_t cost, Body body) {
  using Tile = ColumnTileFor<Executor>;
  const int64_t tile_count = Tile::get_count(column_count);
  executor.parallel_for(count * tile_count, cost, [=](int64_t item) {
    body(item / tile_count, Tile(item % tile_count, column_count));
  });
}

// The positions [begin, end), and the groups [first_group, end_group) whose position is among them.
struct PositionBlock {
  int32_t begin, end, first_group, end_group;
  // The last stratum boundary in (begin, end], or `begin` if there is none.
  int32_t last_boundary;
};

// With `start`, `cells` is a disjoint sparse table over the blocks, as in disjoint_sparse_table.h,
// with a matrix row for each cell. Two blocks meet at the level of the highest bit in which their
// indices differ. There, a segment is 2^level aligned blocks, and the blocks between the two are a
// suffix of an even segment and a prefix of the next. Without `start`, there is one level.
struct BlockTable {
  int64_t block_count, column_count;
  int level_count;
  PositionBlock* blocks;
  double* cells;

  BlockTable(Arena& arena, int64_t endpoint_count, int64_t columns, bool has_start)
      : block_count(ceil_div(endpoint_count, kPositionBlockSize)),
        column_count(columns),
        level_count(1) {
    while (has_start && (int64_t{1} << level_count) < block_count) ++level_count;
    blocks = arena.allocate<PositionBlock>(block_count);
    cells = arena.allocate<double>(level_count * block_count * column_count);
  }

  template <class Tile>
  SURVEXT_INLINE double* get_cell(const Tile& tile, int level, int64_t block) const {
    return tile.get_row(cells, level * block_count + block);
  }

  // The cell of `block` for an interval whose other endpoint is in another block.
  template <class Tile>
  SURVEXT_INLINE double* get_interval_cell(const Tile& tile, int64_t block,
                                           int32_t paired_position) const {
    return get_cell(tile, bit_width(block ^ (paired_position >> kPositionBlockBits)) - 1, block);
  }

  template <class Executor>
  SURVEXT_INLINE void locate_blocks(Executor& executor, const RiskSets& risk_sets) const {
    executor.parallel_for(block_count, kPositionBlockSize, [=, blocks = blocks](int64_t block) {
      const auto count_groups_before = [&](int32_t position) {
        int32_t low = 0, high = risk_sets.header->group_count;
        while (low < high) {
          const int32_t middle = low + (high - low) / 2;
          if (risk_sets.groups[middle].position < position) {
            low = middle + 1;
          } else {
            high = middle;
          }
        }
        return low;
      };
      const int32_t begin = block * kPositionBlockSize;
      const int32_t end = min<int64_t>(begin + kPositionBlockSize, risk_sets.endpoint_count);
      int32_t boundary = end;
      while (boundary > begin && !risk_sets.is_stratum_boundary(boundary)) --boundary;
      blocks[block] = {begin, end, count_groups_before(begin), count_groups_before(end), boundary};
    });
  }

  // With `start`: an exclusive scan of each segment, toward or away from the point at which an even
  // segment meets the next.
  template <class Executor>
  SURVEXT_INLINE void scan_segments(Executor& executor, bool is_toward_middle) const {
    using Tile = ColumnTileFor<Executor>;
    const BlockTable table = *this;
    for_each_tile(executor, level_count * block_count, column_count, 16, [=](int64_t i, Tile tile) {
      const int level = i / table.block_count;
      const int64_t first = i % table.block_count, size = int64_t{1} << level;
      if (first & (size - 1)) return;
      const int64_t count = min(size, table.block_count - first);
      const bool is_ascending = ((first & size) == 0) == is_toward_middle;
      typename Tile::Sum total;
      for (int64_t k = 0; k < count; ++k) {
        const int64_t block = first + (is_ascending ? k : count - 1 - k);
        tile.exchange_and_add(total.values, table.get_cell(tile, level, block));
      }
    });
  }

  // Without `start`: an exclusive scan of the blocks, which restarts at each block that contains a
  // stratum boundary.
  template <class Executor>
  SURVEXT_INLINE void scan_strata(Executor& executor, bool is_ascending) const {
    using Tile = ColumnTileFor<Executor>;
    const BlockTable table = *this;
    for_each_tile(executor, 1, column_count, 16 * block_count, [=](int64_t, Tile tile) {
      typename Tile::Sum total;
      for (int64_t k = 0; k < table.block_count; ++k) {
        const int64_t block = is_ascending ? k : table.block_count - 1 - k;
        double* cell = table.get_cell(tile, 0, block);
        if (table.blocks[block].last_boundary == table.blocks[block].begin) {
          tile.exchange_and_add(total.values, cell);
        } else {
          const typename Tile::Sum previous_total = total;
          tile.copy(total.values, cell);
          tile.copy(cell, previous_total.values);
        }
      }
    });
  }
};

}  // namespace survext::SURVEXT_TARGET
