// Reads and validates the labels and the grid of one item, of any dtypes.
#pragma once

#include "algorithms/interval_censoring.h"
#include "algorithms/time_grid.h"
#include "core/batch.h"
#include "ops/likelihood/api.h"

namespace survext::SURVEXT_TARGET {

struct ItemIndex {
  int32_t row, outcome;
};

SURVEXT_HOST_DEVICE int64_t count_items(const LikelihoodArgs& args) {
  return args.outcomes.row_count * args.outcomes.column_count;
}

SURVEXT_INLINE ItemIndex split_item_index(int64_t item, int64_t outcome_count) {
  if (outcome_count == 1) return {static_cast<int32_t>(item), 0};
  return {static_cast<int32_t>(item / outcome_count), static_cast<int32_t>(item % outcome_count)};
}

// The index of the item's column 0 in flatten(matrices.matrix).
SURVEXT_INLINE int64_t get_item_offset(const OutcomeMatrices& matrices, ItemIndex index) {
  return index.row * matrices.matrix.row_stride + index.outcome * matrices.outcome_stride;
}

SURVEXT_INLINE double read(const MatrixView& labels, ItemIndex index) {
  return read(flatten(labels), get_flat_index(labels, index.row, index.outcome));
}

SURVEXT_INLINE bool is_integer_between(double value, double min_value, double max_value) {
  return value >= min_value && value <= max_value && value == static_cast<int32_t>(value);
}

struct Item {
  Outcome outcome;  // `event` is true only for an event whose time is exact.
  ExactTime time_upper;
  bool is_active;             // Whether the item is valid, is not masked, and may have a term.
  bool is_interval_censored;  // Whether it is active, with an event in a finite (time, time_upper].
};

SURVEXT_INLINE Item read_item(const LikelihoodArgs& args, HazardModel model, ItemIndex index) {
  Item item{read_outcome(get_column(args.outcomes, index.outcome), index.row), {}, false, false};
  Outcome& outcome = item.outcome;
  if (outcome.weight == 0) return item;
  if (model == HazardModel::discrete) {
    const double column_count = args.log_hz.matrix.column_count;
    const double first = outcome.start.high, last = outcome.time.high;
    const bool is_first_valid = is_integer_between(first, 0, outcome.event ? last : column_count);
    outcome.status &= kInvalidWeight | kInvalidEvent;
    outcome.status |= !is_integer_between(last, outcome.event ? 0 : -1, column_count - 1)
                          ? int32_t{kInvalidInterval}
                          : flag_if(!is_first_valid, kInvalidFirstInterval);
    item.is_active = outcome.status == 0;
    return item;
  }
  if (args.outcomes.has_cause_codes) {
    const double code = read(args.outcomes.event, index);
    const bool is_empty = is_present(args.outcomes.start) && outcome.time - outcome.start == 0;
    outcome.event = code == index.outcome + 1;
    outcome.status &= ~(kInvalidEvent | kEventAtStart);
    outcome.status |=
        flag_if(!is_integer_between(code, 0, args.outcomes.column_count), kInvalidCause) |
        flag_if(is_empty && outcome.event, kEventAtStart);
  }
  bool is_inexact = false;
  if (is_present(args.time_upper)) {
    item.time_upper = read_exact_time(get_column(args.time_upper, index.outcome), index.row);
    is_inexact = apply_time_upper(outcome, item.time_upper);
  }
  item.is_active = is_active(outcome);
  item.is_interval_censored = item.is_active && is_inexact && item.time_upper.high < kInfinity;
  outcome.event &= !is_inexact;
  return item;
}

// The weight of column k in an item's integral, if k is an interior column.
template <class opmath_t, class GridT>
SURVEXT_INLINE opmath_t compute_interior_weight(HazardModel model, const TimeGrid<GridT>& grid,
                                                int32_t k) {
  if (model == HazardModel::flexible) return grid.template get_trapezoid_weight<opmath_t>(k);
  return k == 0 ? static_cast<opmath_t>(grid[0]) : grid.template get_distance<opmath_t>(k - 1, k);
}

// One row of LikelihoodArgs::grid, whose dtype is tested at each access. Templating the row pass on
// that dtype would triple its compile time.
struct RowGrid {
  const MatrixView& grids;
  int32_t row;

  // A time's cell, as algorithms/time_grid.h defines it.
  struct Location {
    const RowGrid& grid;
    int32_t cell;

    // Point cell + offset, or the nearest point that exists.
    SURVEXT_INLINE ExactTime get_point(int offset) const {
      if (grid.get_size() == 0) return {0, 0};
      return grid.get_time(min(max(cell + offset, 0), grid.get_size() - 1));
    }
  };

  SURVEXT_INLINE int32_t get_size() const { return grids.column_count; }

  // Returns callback(TimeGrid<GridT>).
  template <class Fn>
  SURVEXT_INLINE auto visit(Fn callback) const {
    if (grids.dtype == Dtype::float32) return callback(TimeGrid<float>(grids, row));
    if (grids.dtype == Dtype::float64) return callback(TimeGrid<double>(grids, row));
    return callback(TimeGrid<int64_t>(grids, row));
  }

  SURVEXT_INLINE ExactTime get_time(int32_t k) const {
    return visit([k](auto grid) { return grid.get_time(k); });
  }

  template <class opmath_t>
  SURVEXT_INLINE opmath_t get_interior_weight(HazardModel model, int32_t k) const {
    return visit([=](auto grid) { return compute_interior_weight<opmath_t>(model, grid, k); });
  }

  template <bool kClosedOnLeft>
  SURVEXT_INLINE Location locate(ExactTime time) const {
    int32_t cell = -1;  // The result is in [cell, cell + length).
    for (int32_t length = get_size() + 1; length > 1; length -= length >> 1) {
      const double difference = get_time(cell + (length >> 1)) - time;
      const bool is_past_point = kClosedOnLeft ? difference <= 0 : difference < 0;
      cell += length >> 1 & -static_cast<int32_t>(is_past_point);
    }
    return {*this, cell};
  }

  // The Status bits that point k determines, given the previous one.
  SURVEXT_INLINE int64_t check_point(HazardModel model, int32_t k) const {
    const int64_t status = visit([k](auto grid) -> int64_t {
      return k == 0 ? grid.check_end_points() : flag_if(!grid.is_increasing_at(k), kUnsortedGrid);
    });
    if (model == HazardModel::flexible) return status;
    return flag_if(status != 0 || get_time(k).high == 0, kInvalidCuts);
  }
};

SURVEXT_HOST_DEVICE bool has_per_row_grids(const LikelihoodArgs& args) {
  return args.grid.row_stride != 0;
}

}  // namespace survext::SURVEXT_TARGET
