// The products of api.h, by additions alone, so that a huge value outside a risk set cannot cancel
// those inside it. The result does not depend on the number of threads.
//
// A row is at risk for the groups whose position is after its entry, or without `start` in its
// stratum, and not after its exit. A scan within a block covers the block of each endpoint, and the
// BlockTable covers the blocks between them. A row with both endpoints in one block visits each of
// its groups. The values of a masked row are never read or written.
#pragma once

#include "ops/risk_set_products/blocks.h"

namespace survext::SURVEXT_TARGET {

// A row of a matrix spans several cache lines, so fewer rows than kPrefetchDistance are in flight.
constexpr int kRowPrefetchDistance = 16;
// About the nanoseconds for one block.
constexpr int kBlockCost = 16 * kPositionBlockSize;

struct ListEvents {
  EventListArgs args;
  RiskSets risk_sets;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    executor.parallel_for(args.risk_sets.row_count, [*this](int64_t i) {
      const int64_t event_count = risk_sets.header->event_count;
      if (i == 0) *args.event_count = event_count;
      const RiskSpan span = risk_sets.spans[i];
      args.is_at_risk[i] = (span.exit_slot + 1) / 2 > (span.entry_slot + 1) / 2;
      if (i >= event_count) return;
      args.event_row[i] = risk_sets.events[i].row;
      args.event_group[i] = risk_sets.events[i].group_index;
    });
  }
};

struct SumEvents {
  RiskSetProductArgs args;
  RiskSets risk_sets;
  const int64_t* groups;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    using Tile = ColumnTileFor<Executor>;
    const int64_t event_count = risk_sets.header->event_count;
    const int64_t cost =
        16 * max<int64_t>(2, event_count / max<int64_t>(1, risk_sets.header->group_count));
    for_each_tile(
        executor, args.group_count, args.column_count, cost, [=, *this](int64_t k, Tile tile) {
          typename Tile::Sum sum;
          if (const int64_t group = groups[k];
              group >= 0 && group < risk_sets.header->group_count) {
            const int64_t last_event = risk_sets.get_last_event(group);
            for (int64_t i = risk_sets.groups[group].first_event; i <= last_event; ++i) {
              const int64_t row_ahead =
                  risk_sets.events[min(i + kRowPrefetchDistance, event_count - 1)].row;
              tile.prefetch_row(args.row_values, row_ahead);
              prefetch(args.row_weight + row_ahead);
              const int64_t row = risk_sets.events[i].row;
              tile.add(sum.values, tile.get_row(args.row_values, row), args.row_weight[row]);
            }
          }
          tile.copy(tile.get_row(args.group_values, k), sum.values);
        });
  }
};

// What the two products have in common.
struct ProductViews {
  RiskSetProductArgs args;
  RiskSets risk_sets;
  BlockTable table;

  SURVEXT_INLINE bool has_start() const { return args.risk_sets.has_start; }

  // `group` may be the sentinel.
  SURVEXT_INLINE int32_t get_position(int64_t group) const {
    return risk_sets.groups[group].position;
  }

  // Prefetches the row that a scan in `direction`, 1 or -1, will reach if it reads entries or
  // exits.
  template <class Tile>
  SURVEXT_INLINE void prefetch_row(const Tile& tile, int32_t position, int direction,
                                   bool reads_entries) const {
    const int64_t ahead = position + direction * kRowPrefetchDistance;
    if (ahead < 0 || ahead >= risk_sets.endpoint_count) return;
    if ((risk_sets.get_kind(ahead) == kEntry) != reads_entries) return;
    tile.prefetch_row(args.row_values, risk_sets.get_row(ahead));
    prefetch(args.row_weight + risk_sets.get_row(ahead));
  }

  SURVEXT_INLINE bool is_exit(int32_t position) const {
    return risk_sets.get_kind(position) == kEvent || risk_sets.get_kind(position) == kCensored;
  }
};

struct SumRiskSets : ProductViews {
  template <class Tile>
  SURVEXT_INLINE void add_row(const Tile& tile, double* target, int32_t position) const {
    const int64_t row = risk_sets.get_row(position);
    tile.add(target, tile.get_row(args.row_values, row), args.row_weight[row]);
  }

  // Sets each group to the sum of the rows that exit in its block and entered before the block.
  template <class Tile>
  SURVEXT_INLINE void sum_exits(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    for (int level = 0; level < table.level_count; ++level) {
      tile.clear(table.get_cell(tile, level, block_index));
    }
    typename Tile::Sum sum;
    int32_t group = block.end_group - 1;
    for (int32_t position = block.end - 1; position >= block.begin; --position) {
      prefetch_row(tile, position, -1, false);
      if (!has_start()) {
        if (risk_sets.is_stratum_boundary(position + 1)) tile.clear(sum.values);
        if (is_exit(position)) add_row(tile, sum.values, position);
      } else if (const int32_t paired = risk_sets.paired_positions[position];
                 paired < block.begin) {
        add_row(tile, sum.values, position);
        add_row(tile, table.get_interval_cell(tile, block_index, paired), position);
      }
      if (group >= block.first_group && get_position(group) == position) {
        tile.copy(tile.get_row(args.group_values, group--), sum.values);
      }
    }
    if (!has_start()) tile.copy(table.get_cell(tile, 0, block_index), sum.values);
  }

  // Adds to each group the rows that enter in its block.
  template <class Tile>
  SURVEXT_INLINE void add_entries(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    typename Tile::Sum sum;
    int32_t group = block.first_group;
    for (int32_t position = block.begin; position < block.end; ++position) {
      prefetch_row(tile, position, 1, true);
      const int32_t paired = risk_sets.paired_positions[position];
      if (get_position(group) == position) {
        tile.add(tile.get_row(args.group_values, group++), sum.values);
      } else if (paired >= block.end) {
        add_row(tile, sum.values, position);
        add_row(tile, table.get_interval_cell(tile, block_index, paired), position);
      } else {
        for (int32_t g = group; get_position(g) <= paired; ++g) {
          add_row(tile, tile.get_row(args.group_values, g), position);
        }
      }
    }
  }

  // Adds to each group the rows that have no endpoint in its block.
  template <class Tile>
  SURVEXT_INLINE void add_table(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    typename Tile::Sum sum;
    for (int level = 0; level < table.level_count; ++level) {
      tile.add(sum.values, table.get_cell(tile, level, block_index));
    }
    for (int32_t group = block.first_group; group < block.end_group; ++group) {
      if (has_start() || get_position(group) >= block.last_boundary) {
        tile.add(tile.get_row(args.group_values, group), sum.values);
      }
    }
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    using Tile = ColumnTileFor<Executor>;
    if (args.group_count != risk_sets.header->group_count) return;
    table.locate_blocks(executor, risk_sets);
    for_each_tile(executor, table.block_count, args.column_count, kBlockCost,
                  [*this](int64_t block, Tile tile) {
                    sum_exits(tile, block);
                    if (has_start()) add_entries(tile, block);
                  });
    if (has_start()) {
      table.scan_segments(executor, true);
    } else {
      table.scan_strata(executor, false);
    }
    for_each_tile(executor, table.block_count, args.column_count, kBlockCost / 4,
                  [*this](int64_t block, Tile tile) { add_table(tile, block); });
  }
};

struct AddSpanSums : ProductViews {
  template <class Tile>
  SURVEXT_INLINE void add_to_row(const Tile& tile, int32_t position, const double* values) const {
    const int64_t row = risk_sets.get_row(position);
    tile.add(tile.get_row(args.row_values, row), values, args.row_weight[row]);
  }

  // Sets the block's cells to the sum of its groups; without `start`, those of its last stratum.
  template <class Tile>
  SURVEXT_INLINE void sum_block(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    typename Tile::Sum sum;
    for (int32_t group = block.first_group; group < block.end_group; ++group) {
      if (has_start() || get_position(group) >= block.last_boundary) {
        tile.add(sum.values, tile.get_row(args.group_values, group));
      }
    }
    for (int level = 0; level < table.level_count; ++level) {
      tile.copy(table.get_cell(tile, level, block_index), sum.values);
    }
  }

  // Adds to each row that exits in the block its groups in that block and in the block's segment.
  template <class Tile>
  SURVEXT_INLINE void add_at_exits(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    typename Tile::Sum sum;
    if (!has_start()) tile.copy(sum.values, table.get_cell(tile, 0, block_index));
    int32_t group = block.first_group;
    for (int32_t position = block.begin; position < block.end; ++position) {
      prefetch_row(tile, position, 1, false);
      if (!has_start() && risk_sets.is_stratum_boundary(position)) tile.clear(sum.values);
      if (get_position(group) == position) {
        tile.add(sum.values, tile.get_row(args.group_values, group++));
      }
      if (!has_start()) {
        if (is_exit(position)) add_to_row(tile, position, sum.values);
      } else if (const int32_t paired = risk_sets.paired_positions[position];
                 paired < block.begin) {
        add_to_row(tile, position, sum.values);
        add_to_row(tile, position, table.get_interval_cell(tile, block_index, paired));
      } else {
        for (int32_t g = group - 1; g >= block.first_group && get_position(g) > paired; --g) {
          add_to_row(tile, position, tile.get_row(args.group_values, g));
        }
      }
    }
  }

  // The same for each row that enters in the block and exits in a later one.
  template <class Tile>
  SURVEXT_INLINE void add_at_entries(const Tile& tile, int64_t block_index) const {
    const PositionBlock block = table.blocks[block_index];
    typename Tile::Sum sum;
    int32_t group = block.end_group - 1;
    for (int32_t position = block.end - 1; position >= block.begin; --position) {
      prefetch_row(tile, position, -1, true);
      if (group >= block.first_group && get_position(group) == position) {
        tile.add(sum.values, tile.get_row(args.group_values, group--));
      } else if (const int32_t paired = risk_sets.paired_positions[position]; paired >= block.end) {
        add_to_row(tile, position, sum.values);
        add_to_row(tile, position, table.get_interval_cell(tile, block_index, paired));
      }
    }
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    using Tile = ColumnTileFor<Executor>;
    if (args.group_count != risk_sets.header->group_count) return;
    table.locate_blocks(executor, risk_sets);
    for_each_tile(executor, table.block_count, args.column_count, kBlockCost / 4,
                  [*this](int64_t block, Tile tile) { sum_block(tile, block); });
    if (has_start()) {
      table.scan_segments(executor, false);
    } else {
      table.scan_strata(executor, true);
    }
    for_each_tile(executor, table.block_count, args.column_count, kBlockCost,
                  [*this](int64_t block, Tile tile) { add_at_exits(tile, block); });
    // A separate loop, because a row's entry and exit belong to different items.
    for_each_tile(executor, has_start() ? table.block_count : 0, args.column_count, kBlockCost,
                  [*this](int64_t block, Tile tile) { add_at_entries(tile, block); });
  }
};

inline RiskSets view_risk_sets(const PoisonScope& device, const RiskSetsRef& risk_sets) {
  return view_layout<RiskSets>(device, risk_sets.data, risk_sets.row_count, risk_sets.has_start);
}

template <class Device>
void run_list_events(const LaunchContext& context, const EventListArgs& args) {
  const Device device(context);
  device.run_stage(args.risk_sets.row_count,
                   ListEvents{args, view_risk_sets(device, args.risk_sets)});
}

template <class Device>
void run_sum_events(const LaunchContext& context, const RiskSetProductArgs& args,
                    const int64_t* groups) {
  const Device device(context);
  device.run_stage(args.risk_sets.row_count * args.column_count,
                   SumEvents{args, view_risk_sets(device, args.risk_sets), groups});
}

template <class Device, class Stage>
void run_product(const LaunchContext& context, const RiskSetProductArgs& args) {
  const Device device(context);
  const RiskSets risk_sets = view_risk_sets(device, args.risk_sets);
  const auto table = allocate_workspace<BlockTable>(device, risk_sets.endpoint_count,
                                                    args.column_count, args.risk_sets.has_start);
  const int64_t row_bytes = args.column_count * sizeof(double);
  device.advise_huge_pages(table.cells, table.level_count * table.block_count * row_bytes);
  if (std::is_same_v<Stage, SumRiskSets>) {
    device.advise_huge_pages(args.group_values, args.group_count * row_bytes);
  }
  device.run_stage(risk_sets.endpoint_count * args.column_count, Stage{{args, risk_sets, table}});
}

template <class Device>
constexpr RiskSetProductsEntryPoints kRiskSetProductsEntryPoints{
    run_list_events<Device>, run_product<Device, SumRiskSets>, run_sum_events<Device>,
    run_product<Device, AddSpanSums>};

}  // namespace survext::SURVEXT_TARGET
