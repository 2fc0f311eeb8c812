// The CPU's row pass of the survival curves, for a log_hz with any strides.
//
// A thread transposes kGroupItems items at a time, so that each SIMD lane holds one item. The
// cumulative sum then needs no shuffle, and a shared segment needs no gather. Only the segments
// that an item does not share are evaluated lane by lane.

#include "ops/likelihood/column_block_cpu.h"
#include "ops/likelihood/curves/common.h"

namespace survext::SURVEXT_TARGET {
namespace {

constexpr int kGroupItems = 32;

template <class T>
using GroupArray = T[kGroupItems];

using DoubleVector = Vector<double>;
constexpr int kDoubleLanes = kLanes<double>;

// Prefetches one column's share of the group after `items`, if `matrices` is contiguous. The blocks
// of a group are accessed with strides that the hardware prefetcher does not follow.
template <class T>
SURVEXT_INLINE void prefetch_next_group(const OutcomeMatrices& matrices, int64_t outcome_count,
                                        Range items, int64_t column) {
  const MatrixView& matrix = matrices.matrix;
  if (matrix.row_stride != matrix.column_count * outcome_count) return;
  const int64_t first = items.end * matrix.column_count + column * kGroupItems;
  prefetch_bytes(static_cast<const T*>(matrix.data) + first, 0, sizeof(GroupArray<T>));
}

// Step 1 of common.h. The lanes after the last item get the log hazard 0.
template <class opmath_t>
__attribute__((noinline)) void compute_hazards(const CurveArgs& args, Range items,
                                               GroupArray<opmath_t>* hazards) {
  using Batch = VectorBatch<opmath_t, kBatchVectors<opmath_t>>;
  const int64_t column_count = args.log_hz.matrix.column_count;
  const HazardModel model = args.model;
  const int count = get_size(items);
  alignas(64) ColumnBlock<opmath_t> block;
  for (int64_t begin = 0; begin < column_count; begin += kBlockColumns) {
    const Range columns{begin, min(begin + kBlockColumns, column_count)};
    dispatch_element_type<opmath_t>(args.log_hz.matrix.dtype, [&](auto element) {
      copy_column_block<decltype(element), false>(args.log_hz, args.outcome_count, items, columns,
                                                  block);
    });
    for (int k = 0; k < get_size(columns); ++k) {
      if (args.log_hz.matrix.dtype == kRealDtype<opmath_t>) {
        prefetch_next_group<opmath_t>(args.log_hz, args.outcome_count, items, begin + k);
      } else {
        prefetch_next_group<uint16_t>(args.log_hz, args.outcome_count, items, begin + k);
      }
      for (int i = count; i < kGroupItems; ++i) block[k][i] = 0;
      for (int i = 0; i < kGroupItems; i += Batch::kElementCount) {
        store_batch(hazards[begin + k] + i,
                    compute_hazard<opmath_t>(model, Batch::load_from(block[k] + i)));
      }
    }
  }
}

// Writes factor * exp(-integral). The exponential is in float64, so that the rounded curve is as
// accurate as its dtype allows, and does not increase.
template <class opmath_t>
__attribute__((noinline)) void compute_survival(const GroupArray<double>& integrals, double factor,
                                                opmath_t* survival) {
  using Batch = VectorBatch<double, kBatchVectors<double>>;
  for (int i = 0; i < kGroupItems; i += Batch::kElementCount) {
    const Batch values = factor * math::exp(-Batch::load_from(integrals + i));
    SURVEXT_UNROLL
    for (int j = 0; j < kBatchVectors<double>; ++j) {
      store_converted(survival + i + j * kDoubleLanes, values[j]);
    }
  }
}

// The curves of one group of items.
template <class opmath_t, class Time>
class GroupCurves {
 public:
  GroupCurves(const CurveArgs& args, const SharedSegments& shared, Range items,
              GroupArray<opmath_t>* hazards, GroupArray<double>* cumulative)
      : args_(args), shared_(shared), items_(items), hazards_(hazards), cumulative_(cumulative) {
    const bool shares_all = shared.cells && shared.shares_entry;
    for (int i = 0; i < get_size(items) && !shares_all; ++i) {
      rows_[i] = {args, split_item_index(items.begin + i, args.outcome_count).row};
      entry_cells_[i] = time_cells_[i] = rows_[i].get_entry_cell();
    }
  }

  // Step 2 of common.h.
  void accumulate_cells() const {
    const int32_t point_count = args_.grid.column_count;
    if (!shared_.cells) {
      for (int i = 0; i < get_size(items_); ++i) {
        double sum = 0;
        for (int32_t k = 0; k < point_count; ++k) {
          cumulative_[k + 1][i] = sum +=
              rows_[i].make_cell_segment(k).integrate(get_lane(hazards_, i));
        }
      }
      return;
    }
    const bool shares_entry = shared_.shares_entry;
    GroupArray<double> entry_integrals = {};
    for (int i = 0; i < get_size(items_) && !shares_entry; ++i) {
      const int32_t cell = rows_[i].get_entry_cell();
      if (cell == point_count) continue;
      entry_integrals[i] = rows_[i].make_cell_segment(cell).integrate(get_lane(hazards_, i));
    }
    for (int32_t k = 0; k < point_count; ++k) {
      const Segment segment = shared_.cells[k];
      for (int i = 0; i < kGroupItems; i += kDoubleLanes) {
        DoubleVector sum = load(cumulative_[k] + i) + segment.integrate(get_vector(hazards_, i));
        if (!shares_entry) {
          const DoubleVector cell = splat<double>(k), entry_cell = load(entry_cells_ + i);
          sum = cell > entry_cell    ? sum
                : cell == entry_cell ? load(entry_integrals + i)
                                     : DoubleVector{};
        }
        store(cumulative_[k + 1] + i, sum);
      }
    }
  }

  // Step 3 of common.h.
  void write_survival() {
    const int64_t time_count = args_.survival.matrix.column_count;
    const double factor = args_.factor ? *args_.factor : 1;
    alignas(64) ColumnBlock<opmath_t> block;
    alignas(64) GroupArray<double> integrals = {};
    for (int64_t begin = 0; begin < time_count; begin += kBlockColumns) {
      const Range columns{begin, min(begin + kBlockColumns, time_count)};
      for (int64_t t = begin; t < columns.end; ++t) {
        prefetch_next_group<opmath_t>(args_.survival, args_.outcome_count, items_, t);
        const Time time = get_element<Time>(args_.times, t);
        if (shared_.finals) integrate_shared_segment(shared_.finals[t], time, integrals);
        else
          for (int i = 0; i < get_size(items_); ++i) integrals[i] = integrate_item(i, time);
        compute_survival(integrals, factor, block[t - begin]);
      }
      copy_column_block<opmath_t, true>(args_.survival, args_.outcome_count, items_, columns,
                                        block);
    }
  }

 private:
  // These return the accessors that Segment takes, for item i or for the vector from item i on.
  template <class T>
  static SURVEXT_INLINE auto get_lane(const GroupArray<T>* arrays, int i) {
    return [=](int32_t k) -> double { return arrays[k][i]; };
  }

  template <class T>
  static SURVEXT_INLINE auto get_vector(const GroupArray<T>* arrays, int i) {
    return [=](int32_t k) { return load_converted<DoubleVector>(arrays[k] + i); };
  }

  SURVEXT_INLINE double integrate_item(int i, Time time) {
    return rows_[i]
        .make_next_final_segment(time, time_cells_[i])
        .integrate_from_entry(get_lane(hazards_, i), get_lane(cumulative_, i));
  }

  SURVEXT_INLINE void integrate_shared_segment(const Segment segment, Time time,
                                               GroupArray<double>& integrals) {
    const GroupArray<opmath_t>* const hazards = hazards_;
    const GroupArray<double>* const cumulative = cumulative_;
    for (int i = 0; i < kGroupItems; i += kDoubleLanes) {
      store(integrals + i,
            segment.integrate_from_entry(get_vector(hazards, i), get_vector(cumulative, i)));
    }
    if (shared_.shares_entry) return;
    const DoubleVector cell = splat<double>(segment.cell);
    for (int i = 0; i < kGroupItems; i += kDoubleLanes) {
      const DoubleVector entry_cell = load(entry_cells_ + i);
      store(integrals + i, cell > entry_cell ? load(integrals + i) : DoubleVector{});
      if (!is_any_set(cell == entry_cell)) continue;
      for (int j = i; j < min(i + kDoubleLanes, get_size(items_)); ++j) {
        if (entry_cells_[j] == segment.cell) integrals[j] = integrate_item(j, time);
      }
    }
  }

  const CurveArgs& args_;
  const SharedSegments shared_;
  const Range items_;
  const GroupArray<opmath_t>* const hazards_;
  GroupArray<double>* const cumulative_;
  // These three are unused if the rows share both the grid and `entry`.
  GroupArray<RowSegments<Time>> rows_;
  GroupArray<double> entry_cells_ = {};
  GroupArray<int32_t> time_cells_;
};

}  // namespace

template <class opmath_t, class Time>
void write_curves(const Device& device, const CurveArgs& args, const SharedSegments& shared) {
  const int64_t item_count = count_items(args), group_count = ceil_div(item_count, kGroupItems);
  const int64_t column_count = args.log_hz.matrix.column_count,
                point_count = args.grid.column_count;
  const int64_t time_count = args.survival.matrix.column_count;
  const int partition_count = min<int64_t>(
      device.select_matrix_partition_count(item_count * (column_count + time_count)), group_count);
  const PartitionArrays<opmath_t> hazard_arrays(device, partition_count,
                                                (column_count + 1) * kGroupItems);
  const PartitionArrays<double> cumulative_arrays(device, partition_count,
                                                  (point_count + 2) * kGroupItems);
  device.advise_huge_pages(args.survival.matrix.data, item_count * time_count * sizeof(opmath_t));
  run_partitions(partition_count, device.get_thread_count(), [&](int partition) {
    hazard_arrays.clear(partition);
    cumulative_arrays.clear(partition);
    const auto hazards = reinterpret_cast<GroupArray<opmath_t>*>(hazard_arrays[partition]);
    const auto cumulative = reinterpret_cast<GroupArray<double>*>(cumulative_arrays[partition]);
    for (double& bound : cumulative[point_count + 1]) bound = kInfinity;
    const Range groups = get_partition_range(group_count, partition, partition_count);
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      const Range items{group * kGroupItems, min((group + 1) * kGroupItems, item_count)};
      compute_hazards(args, items, hazards);
      GroupCurves<opmath_t, Time> curves(args, shared, items, hazards, cumulative);
      curves.accumulate_cells();
      curves.write_survival();
    }
  });
}

template <>
const CurveEntryPoints& get_entry_points() {
  return kCurveEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
