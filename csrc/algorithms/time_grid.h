// A grid of times: its validity rules, its trapezoid weights, and the search for a time's cell.
//
// A valid grid is finite and strictly increasing. Cell k lies between grid[k] and grid[k + 1], so
// cells -1 and size - 1 are unbounded. On an invalid grid the search still returns a cell in that
// range. GridT is float, double or int64_t.
#pragma once

#include "core/outcomes.h"

namespace survext::SURVEXT_TARGET {

template <class GridT>
struct TimeGrid {
  const GridT* points;
  int64_t stride;
  int32_t size;

  SURVEXT_INLINE TimeGrid(const MatrixView& eval_time, int64_t row)
      : points(get_row_pointer<const GridT>(eval_time, row)),
        stride(eval_time.column_stride),
        size(eval_time.column_count) {}

  SURVEXT_INLINE TimeGrid(const GridT* points, int32_t size)
      : points(points), stride(1), size(size) {}

  SURVEXT_INLINE GridT operator[](int32_t k) const { return points[k * stride]; }
  SURVEXT_INLINE ExactTime get_time(int32_t k) const { return to_exact_time((*this)[k]); }

  // grid[b] - grid[a], rounded once.
  template <class opmath_t>
  SURVEXT_INLINE opmath_t get_distance(int32_t a, int32_t b) const {
    if constexpr (std::is_integral_v<GridT>) {  // Unsigned, because an invalid grid may overflow.
      return static_cast<int64_t>(static_cast<uint64_t>((*this)[b]) - (*this)[a]);
    } else {
      return std::common_type_t<GridT, opmath_t>{(*this)[b]} - (*this)[a];
    }
  }

  // The weight of point k in the trapezoid rule over both adjacent cells, for 0 < k < size - 1.
  template <class opmath_t>
  SURVEXT_INLINE opmath_t get_inner_trapezoid_weight(int32_t k) const {
    return opmath_t{0.5} * get_distance<opmath_t>(k - 1, k + 1);
  }

  // The same for 0 <= k < size - 1. Point 0 also gets all of [0, grid[0]].
  template <class opmath_t>
  SURVEXT_INLINE opmath_t get_trapezoid_weight(int32_t k) const {
    if (k > 0) return get_inner_trapezoid_weight<opmath_t>(k);
    return static_cast<opmath_t>((*this)[0]) + opmath_t{0.5} * get_distance<opmath_t>(0, 1);
  }

  SURVEXT_INLINE bool is_increasing_at(int32_t k) const { return (*this)[k] > (*this)[k - 1]; }

  // Whether the first point exceeds both twice the mean spacing and a tenth of the span, as on a
  // grid of ages or dates.
  SURVEXT_INLINE bool is_far_from_zero() const {
    const double first = (*this)[0], span = static_cast<double>((*this)[size - 1]) - first;
    return size > 1 && first > 2 * (span / (size - 1)) && first > span / 10;
  }

  // The Status bits that the first and last points determine, for a grid that is integrated over.
  SURVEXT_INLINE int64_t check_end_points() const {
    const double first = (*this)[0], last = (*this)[size - 1];
    if (!is_finite(first) || !is_finite(last)) return kNonFiniteGrid;
    return flag_if(first < 0, kNegativeGrid);
  }

  // The same for all the points.
  SURVEXT_INLINE int64_t check_points() const {
    int32_t is_unsorted = 0;
    for (int32_t k = 1; k < size; ++k) is_unsorted |= !is_increasing_at(k);
    return check_end_points() | flag_if(is_unsorted, kUnsortedGrid);
  }
};

// Sets cells[i] to the cell of get_time(i) in get_grid(i), for each i < count. All the grids have
// the same size. Cell k is [grid[k], grid[k + 1]) if kClosedOnLeft, and otherwise
// (grid[k], grid[k + 1]]. The binary searches run in lockstep, so that their loads overlap.
template <bool kClosedOnLeft, int kMaxCount, class GetGrid, class GetTime>
SURVEXT_INLINE void find_cells(int count, GetGrid get_grid, GetTime get_time,
                               int32_t (&cells)[kMaxCount]) {
  const auto search = [&](auto is_past_point) {
    for (int i = 0; i < count; ++i) cells[i] = 0;
    for (int32_t length = get_grid(0).size; length > 1; length -= length >> 1) {
      const int32_t half = length >> 1;
      for (int i = 0; i < count; ++i) {
        cells[i] += half & -static_cast<int32_t>(is_past_point(i, cells[i] + half));
      }
    }
    for (int i = 0; i < count; ++i) cells[i] += is_past_point(i, cells[i]) - 1;
  };
  bool fits_in_double = std::is_floating_point_v<decltype(get_grid(0)[0])>;
  for (int i = 0; i < count; ++i) fits_in_double &= get_time(i).low == 0;
  if (fits_in_double) {
    search([&](int i, int32_t k) {
      return kClosedOnLeft ? get_grid(i)[k] <= get_time(i).high : get_grid(i)[k] < get_time(i).high;
    });
  } else {
    search([&](int i, int32_t k) {
      const double difference = get_grid(i).get_time(k) - get_time(i);
      return kClosedOnLeft ? difference <= 0 : difference < 0;
    });
  }
}

}  // namespace survext::SURVEXT_TARGET
