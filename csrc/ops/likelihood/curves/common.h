// The formulas of the survival curves in api.h. survext/curves/ has them in plain PyTorch.
//
// Cell k of a grid of P points lies between points k - 1 and k, so cells 0 and P are unbounded. A
// segment is a part of one cell, and its integral is a weighted sum of two columns' hazards. For
// each item, the row pass in cpu.cpp and cuda.cu computes:
//
// 1. hazards[k] for each of the K columns, and hazards[K] = 0 for an empty segment.
// 2. cumulative[k], the integral from `entry` to the start of cell k, for k <= P, and
//    cumulative[P + 1] = infinity. These are float64, and never decrease.
// 3. For each time, the integral to the start of its cell, plus that of its final segment.
#pragma once

#include "core/executor.h"
#include "ops/likelihood/curves/api.h"
#include "ops/likelihood/models.h"

namespace survext::SURVEXT_TARGET {

SURVEXT_HOST_DEVICE int64_t count_items(const CurveArgs& args) {
  return args.log_hz.matrix.row_count * args.outcome_count;
}

// The upper bound gives a survival of 0. Unlike infinity, its product with 0 is not NaN.
template <class opmath_t, class V>
SURVEXT_INLINE V compute_hazard(HazardModel model, V log_hz) {
  if (model == HazardModel::discrete) {
    return Softplus::compute_value<opmath_t>(V{}, min(log_hz, V{} + opmath_t{1e30}));
  }
  return math::exp(min(log_hz, V{} + opmath_t{sizeof(opmath_t) == 4 ? 88 : 700}));
}

struct alignas(16) Segment {
  double left_weight, right_weight;
  int32_t cell, left_column, right_column;

  // get_hazard(k) returns hazards[k] as a double, or as a SIMD vector of items.
  template <class GetHazard>
  SURVEXT_INLINE auto integrate(GetHazard get_hazard) const {
    return left_weight * get_hazard(left_column) + right_weight * get_hazard(right_column);
  }

  // Step 3. Without the bound, rounding could make a curve increase at the end of a cell.
  template <class GetHazard, class GetCumulative>
  SURVEXT_INLINE auto integrate_from_entry(GetHazard get_hazard,
                                           GetCumulative get_cumulative) const {
    return min(get_cumulative(cell) + integrate(get_hazard), get_cumulative(cell + 1));
  }
};

// The segments of one row. Time is double or int64_t.
template <class Time>
class RowSegments {
 public:
  RowSegments() = default;

  SURVEXT_INLINE RowSegments(const CurveArgs& args, int32_t row)
      : points_(get_row_pointer<const Time>(args.grid, row)),
        stride_(args.grid.column_stride),
        point_count_(args.grid.column_count),
        is_linear_(args.model == HazardModel::flexible),
        entry_(get_element<Time>(args.entry, row)),
        origin_(args.is_relative ? entry_ : 0) {
    if (!is_linear_) entry_ = max(entry_, Time{0});  // A step hazard is 0 before time 0.
    entry_cell_ = count_points([this](Time point) { return point <= entry_; });
  }

  // The first cell with a part after `entry`.
  SURVEXT_INLINE int32_t get_entry_cell() const { return entry_cell_; }

  // The same grid with `entry` at its first point, so that each later cell is whole.
  SURVEXT_INLINE RowSegments reset_entry() const {
    RowSegments segments = *this;
    segments.entry_ = point_count_ > 0 ? get_point(0) : 0;
    return segments;
  }

  // The part after `entry` of a cell before the last.
  SURVEXT_INLINE Segment make_cell_segment(int32_t cell) const {
    return make_segment(cell, get_point(cell));
  }

  // The part after `entry` of the cell of an element of CurveArgs::times, up to that time.
  SURVEXT_INLINE Segment make_final_segment(Time time) const {
    const Time end = add(origin_, time);
    return make_segment(count_points([=](Time point) { return point < end; }), end);
  }

  // The same, for times that are often in ascending order. `cell` is that of the previous time,
  // and is updated.
  SURVEXT_INLINE Segment make_next_final_segment(Time time, int32_t& cell) const {
    const Time end = add(origin_, time);
    const auto is_past = [=](int32_t k) { return k < point_count_ && get_point(k) < end; };
    cell += is_past(cell);
    if (is_past(cell) || (cell > 0 && !is_past(cell - 1))) {
      cell = count_points([=](Time point) { return point < end; });
    }
    return make_segment(cell, end);
  }

 private:
  // Integers are unsigned in sums and differences, because invalid times may overflow.
  using Wrapping = std::conditional_t<std::is_integral_v<Time>, uint64_t, Time>;

  static SURVEXT_INLINE Time add(Time a, Time b) { return Wrapping(a) + Wrapping(b); }

  static SURVEXT_INLINE double get_duration(Time begin, Time end) {
    return Time(Wrapping(end) - Wrapping(begin));
  }

  SURVEXT_INLINE Time get_point(int32_t k) const { return points_[k * stride_]; }

  template <class IsPast>
  SURVEXT_INLINE int32_t count_points(IsPast is_past) const {
    int32_t count = 0;  // The result is in [count, count + length).
    for (int32_t length = point_count_ + 1; length > 1; length -= length >> 1) {
      count += length >> 1 & -static_cast<int32_t>(is_past(get_point(count + (length >> 1) - 1)));
    }
    return count;
  }

  SURVEXT_INLINE Segment make_segment(int32_t cell, Time end) const {
    if (!(end > entry_)) return {0, 0, 0, point_count_ + !is_linear_, point_count_ + !is_linear_};
    const Time left = cell > 0 ? get_point(cell - 1) : entry_, begin = max(left, entry_);
    const double duration = get_duration(begin, end);
    if (!is_linear_ || cell == 0 || cell == point_count_) {
      const int32_t column = min(cell, point_count_ - is_linear_);
      return {duration / 2, duration / 2, cell, column, column};
    }
    const Time right = get_point(cell);
    const double scale = duration / (2 * get_duration(left, right));
    return {scale * (get_duration(begin, right) + get_duration(end, right)),
            scale * (get_duration(left, begin) + get_duration(left, end)), cell, cell - 1, cell};
  }

  const Time* points_;
  int64_t stride_;
  int32_t point_count_, entry_cell_;
  bool is_linear_;
  Time entry_, origin_;
};

// The segments that rows share. If `entry` is shared, they are those of every row. Otherwise they
// hold for a row only in the cells after its entry cell.
struct SharedSegments {
  Segment* cells;   // (P,), or null if each row has its own grid.
  Segment* finals;  // (times,), or null if the times' cells depend on the row.
  bool shares_entry;

  // The last cell in which a row has its own segments.
  template <class Time>
  SURVEXT_INLINE int32_t get_last_unshared_cell(const RowSegments<Time>& row) const {
    return shares_entry ? -1 : row.get_entry_cell();
  }
};

template <class Time>
struct BuildSharedSegments {
  CurveArgs args;
  SharedSegments shared;

  SURVEXT_HOST_DEVICE int64_t get_size() const {
    return args.grid.column_count + (shared.finals ? args.survival.matrix.column_count : 0);
  }

  SURVEXT_INLINE void build_segment(int64_t i) const {
    const RowSegments<Time> first_row(args, 0);
    const RowSegments<Time> row = shared.shares_entry ? first_row : first_row.reset_entry();
    const int64_t time_index = i - args.grid.column_count;
    if (time_index < 0) shared.cells[i] = row.make_cell_segment(i);
    else
      shared.finals[time_index] = row.make_final_segment(get_element<Time>(args.times, time_index));
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    executor.parallel_for(get_size(), [this](int64_t i) { build_segment(i); });
  }
};

// The row pass, defined in cpu.cpp and cuda.cu.
template <class opmath_t, class Time>
void write_curves(const Device&, const CurveArgs&, const SharedSegments&);

template <class Device>
void run_survival_curves(const LaunchContext& context, const CurveArgs& args) {
  const Device device(context);
  const int64_t time_count = args.survival.matrix.column_count;
  SharedSegments shared{nullptr, nullptr, args.entry.stride == 0};
  if (args.grid.row_stride == 0) {
    shared.cells = allocate_array<Segment>(device, args.grid.column_count + 1);
    if (shared.shares_entry || !args.is_relative) {
      shared.finals = allocate_array<Segment>(device, time_count);
    }
  }
  const auto run = [&](auto time) {
    using Time = decltype(time);
    const BuildSharedSegments<Time> stage{args, shared};
    if (shared.cells) device.run_stage(stage.get_size(), stage);
    if (args.log_hz.matrix.dtype == Dtype::float64)
      write_curves<double, Time>(device, args, shared);
    else write_curves<float, Time>(device, args, shared);
  };
  if (args.times.dtype == Dtype::int64) run(int64_t{});
  else run(double{});
}

template <class Device>
constexpr CurveEntryPoints kCurveEntryPoints{run_survival_curves<Device>};

}  // namespace survext::SURVEXT_TARGET
