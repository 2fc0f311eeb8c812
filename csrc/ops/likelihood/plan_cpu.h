// Fills a tile with the plans of its items.
//
// If a tile's labels are valid, and they and the grid are exact in float or in double, the plans
// are made in SIMD vectors of that type. Comparisons are then exact, and each difference of times
// is rounded once. Any other tile goes item by item through read_item, which finds its violations.
#pragma once

#include "ops/likelihood/column_block_cpu.h"

namespace survext::SURVEXT_TARGET {

// Returns LikelihoodArgs::grid, or a view with Dtype::none if Real cannot hold its points. A shared
// grid is copied to Real, with its first point once more before it and its last twice more after
// it.
template <class Real>
MatrixView convert_grid(const Device& device, const LikelihoodArgs& args) {
  if (has_per_row_grids(args)) {
    return sizeof(Real) == 8 || args.grid.dtype == kRealDtype<Real> ? args.grid : MatrixView{};
  }
  const int32_t size = args.grid.column_count;
  Real* const points = allocate_array<Real>(device, size + 3) + 1;
  const RowGrid grid{args.grid, 0};
  for (int32_t k = 0; k < size; ++k) {
    const ExactTime time = grid.get_time(k);
    points[k] = time.high;
    const bool is_exact = points[k] == time.high && time.low == 0;
    if (!is_exact || grid.check_point(args.model, k) != 0) return {};
  }
  points[-1] = size > 0 ? points[0] : 0;
  points[size] = points[size + 1] = points[size - 1];
  return {points, args.grid.row_count, size, 0, 1, kRealDtype<Real>};
}

// RowGrid::Location for a vector of times.
template <class Real>
struct LocationVector {
  IndexVector<Real> cell;
  Vector<Real> points[4];

  SURVEXT_INLINE Vector<Real> get_point(int offset) const { return points[offset + 1]; }
};

// Locates the times of a tile in the result of convert_grid.
template <class Real, bool kClosedOnLeft>
class TileLocator {
 public:
  // `grid_block` holds the tile's per-row grids, or is null.
  SURVEXT_INLINE TileLocator(const MatrixView& grids, const TileArray<Real>* grid_block,
                             Range items, const Real* times)
      : grids_(grids), grid_block_(grid_block), items_(items), times_(times) {}

  // A short shared grid or a grid_block is scanned by `locate`. Any other is searched here.
  SURVEXT_INLINE void prepare() {
    if (!is_scanned()) search(grids_, items_, times_, cells_);
  }

  // Returns the locations of the items from position i on.
  SURVEXT_INLINE LocationVector<Real> locate(int i) const {
    LocationVector<Real> location;
    const int32_t size = grids_.column_count;
    if (!is_scanned()) {
      location.cell = load_converted<IndexVector<Real>>(cells_ + i);
      SURVEXT_UNROLL
      for (int j = 0; j < 4; ++j) {
        location.points[j] = gather_points(i, j - 1, std::make_index_sequence<kLanes<Real>>());
      }
      return location;
    }
    if (grid_block_) {
      return scan_points(
          i, [&](int32_t k) { return load(grid_block_[min(max(k, 0), size - 1)] + i); });
    }
    const Real* const points = static_cast<const Real*>(grids_.data);
    return scan_points(i, [=](int32_t k) { return splat(points[k]); });
  }

 private:
  static constexpr int32_t kMaxScannedPoints = 16;
  // Up to this size, comparing vectors of times with every point is faster than a binary search.
  static constexpr int32_t kMaxCountedPoints = 48 * kLanes<Real>;

  SURVEXT_INLINE bool is_scanned() const {
    return grid_block_ || (grids_.row_stride == 0 && grids_.column_count <= kMaxScannedPoints);
  }

  // get_points(k) returns point k of each lane's grid, or the nearest point that exists.
  template <class GetPoints>
  SURVEXT_INLINE LocationVector<Real> scan_points(int i, GetPoints get_points) const {
    const Vector<Real> time = load(times_ + i);
    LocationVector<Real> location;
    location.cell = IndexVector<Real>{} - 1;
    SURVEXT_UNROLL
    for (int j = 0; j < 4; ++j) location.points[j] = get_points(j == 3);
    for (int32_t k = 0, size = grids_.column_count; k < size; ++k) {
      const auto is_past_point = is_past(time, get_points(k));
      location.cell -= is_past_point;
      SURVEXT_UNROLL
      for (int j = 0; j < 4; ++j) {
        location.points[j] = is_past_point ? get_points(k + j - 1) : location.points[j];
      }
    }
    return location;
  }

  // The row of position i. Padding uses the last item's grid.
  static SURVEXT_INLINE int32_t get_row(Range items, int i) {
    return min(items.begin + i, items.end - 1);
  }

  static SURVEXT_INLINE void count_earlier_points(const MatrixView& grids, int count,
                                                  const Real* times, TileArray<int32_t>& cells) {
    using Batch = VectorBatch<Real, kBatchVectors<Real>>;
    const Real* const points = static_cast<const Real*>(grids.data);
    for (int i = 0; i < count; i += Batch::kElementCount) {
      const Batch time = Batch::load_from(times + i);
      IndexVector<Real> counts[kBatchVectors<Real>] = {};
      for (int32_t k = 0; k < grids.column_count; ++k) {
        SURVEXT_UNROLL
        for (int j = 0; j < kBatchVectors<Real>; ++j)
          counts[j] -= is_past(time[j], splat(points[k]));
      }
      for (int j = 0; j < kBatchVectors<Real>; ++j) {
        store_converted(cells + i + j * kLanes<Real>, counts[j] - 1);
      }
    }
  }

  // -1 in each lane whose time is in a cell after `point`.
  static SURVEXT_INLINE IndexVector<Real> is_past(Vector<Real> time, Vector<Real> point) {
    return kClosedOnLeft ? point <= time : point < time;
  }

  __attribute__((noinline)) static void search(const MatrixView grids, Range items,
                                               const Real* times, TileArray<int32_t>& cells) {
    const auto get_time = [=](int i) { return ExactTime{times[i], 0}; };
    const int count = get_padded_size(items);
    if (grids.row_stride == 0 && grids.column_count <= kMaxCountedPoints) {
      count_earlier_points(grids, count, times, cells);
    } else if (grids.row_stride == 0) {
      const TimeGrid<Real> grid(static_cast<const Real*>(grids.data), grids.column_count);
      find_cells<kClosedOnLeft>(count, [=](int) { return grid; }, get_time, cells);
    } else {
      RowGrid{grids, 0}.visit([&](auto grid) {
        const auto get_grid = [=](int i) { return decltype(grid)(grids, get_row(items, i)); };
        find_cells<kClosedOnLeft>(count, get_grid, get_time, cells);
      });
    }
  }

  template <size_t... kLane>
  SURVEXT_INLINE Vector<Real> gather_points(int i, int offset,
                                            std::index_sequence<kLane...>) const {
    if (grids_.row_stride == 0) {
      const Real* const points = static_cast<const Real*>(grids_.data);
      return Vector<Real>{points[max(cells_[i + kLane] + offset, -1)]...};
    }
    return gather_row_points(grids_, items_, i, offset, cells_ + i);
  }

  __attribute__((noinline, pure)) static Vector<Real> gather_row_points(const MatrixView& grids,
                                                                        Range items, int i,
                                                                        int offset,
                                                                        const int32_t* cells) {
    return RowGrid{grids, 0}.visit([&](auto first_grid) {
      Vector<Real> points{};
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        const decltype(first_grid) grid(grids, get_row(items, i + lane));
        points[lane] = grid[min(max(cells[lane] + offset, 0), grid.size - 1)];
      }
      return points;
    });
  }

  const MatrixView grids_;
  const TileArray<Real>* const grid_block_;
  const Range items_;
  const Real* const times_;
  TileArray<int32_t> cells_;
};

// The labels of a tile. A masked item is replaced by a censored one of zero duration.
template <class Real>
struct alignas(64) TileLabels {
  TileArray<Real> event, time, start;

  // Returns whether the labels are exact in Real and valid. `weights` are the tile's.
  __attribute__((noinline)) bool read(const LikelihoodArgs& args, Range items,
                                      const double* weights) {
    const OutcomeColumns& outcomes = args.outcomes;
    const auto read_labels = [&](const MatrixView& labels, Real* output) {
      return read_tile_labels(labels, outcomes.column_count, items, output);
    };
    const bool has_start = is_present(outcomes.start);
    if (!read_labels(outcomes.time, time) || !read_labels(outcomes.event, event) ||
        (has_start && !read_labels(outcomes.start, start))) {
      return false;
    }
    const int count = get_size(items), padded_count = get_padded_size(items);
    const Real empty_time = args.model == HazardModel::discrete ? -1 : 0;
    for (int i = count; i < padded_count; ++i) event[i] = start[i] = 0, time[i] = empty_time;
    if (is_present(outcomes.weight) && !mask_items(weights, padded_count, has_start, empty_time)) {
      return false;
    }
    if (outcomes.has_cause_codes && !select_causes(items, outcomes.column_count)) return false;
    return are_valid(args, padded_count);
  }

 private:
  using V = Vector<Real>;

  // Returns whether the weights are valid.
  bool mask_items(const double* weights, int count, bool has_start, Real empty_time) {
    IndexVector<double> is_invalid{}, is_masked{};
    for (int i = 0; i < count; i += kLanes<double>) {
      const Vector<double> weight = load(weights + i);
      is_invalid |= ~((weight >= 0) & (weight < kInfinity));
      is_masked |= weight == 0;
    }
    if (is_any_set(is_masked)) {
      for (int i = 0; i < count; ++i) {
        event[i] = weights[i] == 0 ? 0 : event[i];
        time[i] = weights[i] == 0 ? empty_time : time[i];
        if (has_start) start[i] = weights[i] == 0 ? 0 : start[i];
      }
    }
    return !is_any_set(is_invalid);
  }

  // Replaces each cause code by whether it is the item's own. Returns whether the codes are valid.
  bool select_causes(Range items, int64_t cause_count) {
    bool is_valid = true;
    for_each_row_segment(items, cause_count, [&](int i, ItemIndex index, int length) {
      const double code = event[i];
      is_valid &= is_integer_between(code, 0, cause_count);
      for (int j = 0; j < length; ++j) event[i + j] = code == index.outcome + j + 1;
    });
    return is_valid;
  }

  // The rules of read_item, without the reason for a violation.
  bool are_valid(const LikelihoodArgs& args, int count) const {
    constexpr Real kRealInfinity = kInfinity;
    // Adding this rounds a smaller number to an integer. Larger indices take the general path.
    constexpr Real kRoundingConstant = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
    const Real column_count = min<int64_t>(args.log_hz.matrix.column_count, 1 << 22);
    const auto is_index = [](V x, V min_value, V max_value) {
      return (x >= min_value) & (x <= max_value) & (x + kRoundingConstant - kRoundingConstant == x);
    };
    const bool has_start = is_present(args.outcomes.start);
    const bool is_discrete = args.model == HazardModel::discrete;
    IndexVector<Real> is_valid = V{} == 0;
    for (int i = 0; i < count; i += kLanes<Real>) {
      const V code = load(event + i), end = load(time + i);
      const auto is_event = code == 1;
      is_valid &= is_event | (code == 0);
      is_valid &= is_discrete ? is_index(end, code - 1, splat(column_count - 1))
                              : (end >= 0) & (end < kRealInfinity);
      if (!has_start) continue;
      const V begin = load(start + i);
      is_valid &= is_discrete
                      ? is_index(begin, V{}, is_event ? end : splat(column_count))
                      : (begin > -kRealInfinity) & ((begin < end) | ((begin == end) & ~is_event));
    }
    return !is_any_set(~is_valid);
  }
};

template <class opmath_t>
class TilePlanner {
 public:
  TilePlanner(const Device& device, const LikelihoodArgs& args) : args_(args) {
    if (is_present(args.time_upper)) return;
    if (std::is_same_v<opmath_t, float>) float_grid_ = convert_grid<float>(device, args);
    double_grid_ = convert_grid<double>(device, args);
  }

  // Requires tile.weights. Returns the Status bits of the tile's labels and per-row grids.
  template <class Model>
  int64_t plan(ItemTile<opmath_t>& tile) const {
    if constexpr (std::is_same_v<opmath_t, float>) {
      if (try_vectors<Model, float>(float_grid_, tile)) return 0;
    }
    return try_vectors<Model, double>(double_grid_, tile) ? 0 : plan_each_item<Model>(tile);
  }

 private:
  // `store` is called as store(address, value).
  template <class Model, class Plan, class Store>
  static SURVEXT_INLINE void store_plan(const Plan& plan, bool has_start, int i,
                                        ItemTile<opmath_t>& tile, Store store) {
    if (has_start) store(tile.interior_begin + i, plan.columns.begin);
    store(tile.interior_end + i, plan.columns.end);
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      if (!get_boundary_range(Model::kModel, has_start).contains(j)) continue;
      store(tile.integral_weights[j] + i, plan.weights.integral[j]);
      if (j >= 2) store(tile.event_weights[j - 2] + i, plan.weights.event[j - 2]);
    }
  }

  template <class Model, class Real>
  __attribute__((noinline)) bool try_vectors(const MatrixView& grids,
                                             ItemTile<opmath_t>& tile) const {
    using V = Vector<Real>;
    constexpr bool kHasGrid = Model::kModel != HazardModel::discrete;
    TileLabels<Real> labels;
    const Range items = tile.items;
    if (!is_present(grids) || !labels.read(args_, items, tile.weights)) return false;
    alignas(64) ColumnBlock<Real> block;
    const TileArray<Real>* grid_block = nullptr;
    if (Model::kModel == HazardModel::flexible && grids.row_stride != 0) {
      if (grids.dtype == kRealDtype<Real> && grids.column_count <= kBlockColumns) {
        load_grid_block(grids, items, block);
        grid_block = block;
      }
      if (!(grid_block ? is_grid_block_valid(block, grids.column_count, items)
                       : are_grids_valid(grids, items)))
        return false;
    }

    const bool has_start = is_present(args_.outcomes.start);
    const int32_t point_count = grids.column_count;
    TileLocator<Real, false> time_locator(grids, grid_block, items, labels.time);
    TileLocator<Real, true> start_locator(grids, grid_block, items, labels.start);
    if (kHasGrid) time_locator.prepare();
    if (kHasGrid && has_start) start_locator.prepare();
    dispatch_has_start(has_start, [&](auto has_start) {
      for (int i = 0, count = get_padded_size(items); i < count; i += kLanes<Real>) {
        const Labels<V, V> values{has_start ? load(labels.start + i) : V{}, load(labels.time + i),
                                  load(labels.event + i), has_start};
        LocationVector<Real> at_time{}, at_start{};
        if constexpr (kHasGrid) {
          at_time = time_locator.locate(i);
          if (has_start) at_start = start_locator.locate(i);
        } else {
          at_time.cell = to_indices<Real>(values.time);
          at_start.cell = to_indices<Real>(values.start);
        }
        store_plan<Model>(Model::make_plan(values, at_time, at_start, point_count), has_start, i,
                          tile, [](auto* address, auto value) { store_converted(address, value); });
      }
    });
    return true;
  }

  template <class Real>
  static SURVEXT_INLINE IndexVector<Real> to_indices(Vector<Real> x) {
    return __builtin_convertvector(__builtin_convertvector(x, Vector<int32_t, kLanes<Real>>),
                                   IndexVector<Real>);
  }

  // Whether the grids of `rows` are valid, and exact in double.
  __attribute__((noinline)) static bool are_grids_valid(const MatrixView& grids, Range rows) {
    return RowGrid{grids, 0}.visit([&](auto first_grid) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const decltype(first_grid) grid(grids, row);
        if (grid.check_points() != 0 || static_cast<double>(grid[grid.size - 1]) >= 0x1p53)
          return false;
      }
      return true;
    });
  }

  // The same for the result of load_grid_block.
  template <class Real>
  static bool is_grid_block_valid(const ColumnBlock<Real>& block, int32_t size, Range rows) {
    IndexVector<Real> is_valid = Vector<Real>{} == 0;
    for (int i = 0, count = get_padded_size(rows); i < count; i += kLanes<Real>) {
      is_valid &= (load(block[0] + i) >= 0) & (load(block[size - 1] + i) < Real{0x1p53});
      for (int32_t k = 1; k < size; ++k) is_valid &= load(block[k] + i) > load(block[k - 1] + i);
    }
    return !is_any_set(~is_valid);
  }

  template <class Model>
  __attribute__((noinline)) int64_t plan_each_item(ItemTile<opmath_t>& tile) const {
    const LikelihoodArgs args = args_;  // No store can alias a local copy.
    int64_t status = 0;
    for (int i = 0; i < get_padded_size(tile.items); ++i) {
      const ItemIndex index = split_item_index(tile.items.begin + i, args.outcomes.column_count);
      const Item item = i < get_size(tile.items) ? read_item(args, Model::kModel, index) : Item{};
      status |= item.outcome.status;
      if (Model::kModel == HazardModel::flexible && has_per_row_grids(args) && item.is_active) {
        status |=
            RowGrid{args.grid, index.row}.visit([](auto grid) { return grid.check_points(); });
      }
      store_plan<Model>(make_item_plan<Model>(args, index.row, item),
                        is_present(args.outcomes.start), i, tile,
                        [](auto* address, auto value) { *address = value; });
    }
    return status;
  }

  const LikelihoodArgs& args_;
  MatrixView float_grid_{}, double_grid_{};
};

}  // namespace survext::SURVEXT_TARGET
