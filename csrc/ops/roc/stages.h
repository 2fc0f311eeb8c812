// The ROC areas of common.h as a batch of stages, which is one launch on CUDA.
//
// A tie group is a maximal range of ranks with tied scores. For each curve, a scan over the ranks
// stores the weights of the cases and of the controls below each tie group. A row's placement value
// is the mean of the other role's weights below its tie group and below the next one.
#pragma once

#include "algorithms/score_sort.h"
#include "core/batch.h"
#include "ops/roc/common.h"

namespace survext::SURVEXT_TARGET {

struct RoleWeights {
  double cases = 0, controls = 0;
};

SURVEXT_INLINE RoleWeights operator+(RoleWeights a, RoleWeights b) {
  return {a.cases + b.cases, a.controls + b.controls};
}

// The row of one rank, and its tie group. The groups are numbered from 0.
struct alignas(8) RankedRow {
  uint32_t row, tagged_group;  // 2 * group + 1 for the first rank of a group, and else 2 * group.

  SURVEXT_INLINE uint32_t get_group() const { return tagged_group >> 1; }
  SURVEXT_INLINE bool is_group_head() const { return tagged_group & 1; }
};

// Computes the curves first_curve, first_curve + curve_stride, and so on.
struct ComputeRocCurves {
  struct Scratch {
    uint64_t *keys, *alternate_buffer;
    double* values;              // The scores by rank, and then the signed weights by row.
    RoleWeights* lower_weights;  // For each tie group, and then the totals.

    SURVEXT_HOST_DEVICE Scratch(Arena& arena, int64_t row_count)
        : keys(arena.allocate<uint64_t>(row_count)),
          alternate_buffer(arena.allocate<uint64_t>(row_count)),
          values(arena.allocate<double>(row_count)),
          lower_weights(arena.allocate<RoleWeights>(row_count + 1)) {}
  };

  struct Ranking {
    const RankedRow* rows;  // (n,). The rows with a NaN score come last, and have no tie group.
    int32_t score_count;    // The number of scores that are not NaN.
  };

  RocArgs args;
  Scratch scratch;
  int32_t first_curve, curve_stride;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    Ranking ranking{};
    for (int64_t index = first_curve; index < args.curve_count; index += curve_stride) {
      const int32_t column = args.curves[index].column;
      trap_unless(column >= 0 && column < args.score.column_count);
      if (index == first_curve || args.score.column_count > 1) {
        ranking = rank_rows(executor, get_column(args.score, column));
      }
      compute_curve(executor, ranking, index);
    }
  }

  template <class Executor>
  SURVEXT_INLINE Ranking rank_rows(Executor& executor, const VectorView scores) const {
    const int64_t row_count = args.score.row_count;
    const SortedScores sorted =
        sort_by_score(executor, scores, row_count, scratch.keys, scratch.alternate_buffer);
    double* const sorted_scores = scratch.values;
    executor.parallel_for(
        row_count, [=](int64_t rank) { sorted_scores[rank] = read(scores, sorted.get_row(rank)); });
    RankedRow* const rows = reinterpret_cast<RankedRow*>(sorted.free_buffer);
    executor.template scan<uint32_t>(
        row_count,
        [=, tolerance = args.tolerance](int64_t rank) -> uint32_t {
          return rank == 0 ||
                 exceeds_tolerance(sorted_scores[rank - 1], sorted_scores[rank], tolerance);
        },
        [=](int64_t rank, uint32_t head_count, uint32_t is_head) {
          const uint32_t row = sorted.get_row(rank), group = head_count + is_head - 1;
          rows[rank] = {row, 2 * group + is_head};
        });
    return {rows, sorted.count};
  }

  template <class Executor>
  SURVEXT_INLINE void compute_curve(Executor& executor, const Ranking ranking,
                                    int64_t curve_index) const {
    const int64_t row_count = args.score.row_count;
    double* const weights = scratch.values;
    RoleWeights* const lower_weights = scratch.lower_weights;
    executor.parallel_for(row_count, [=, curve = CurveWeights(args, curve_index)](int64_t row) {
      weights[row] = select_or_zero(curve.has_entered(row), curve.get_signed_weight(row));
    });

    const RoleWeights totals = executor.template scan<RoleWeights>(
        ranking.score_count,
        [=](int64_t rank) {
          const double weight = weights[ranking.rows[rank].row];
          return RoleWeights{select_or_zero(weight > 0, weight),
                             select_or_zero(weight < 0, -weight)};
        },
        [=](int64_t rank, RoleWeights prefix, RoleWeights value) {
          const RankedRow ranked = ranking.rows[rank];
          if (ranked.is_group_head()) lower_weights[ranked.get_group()] = prefix;
          if (rank + 1 == ranking.score_count)
            lower_weights[ranked.get_group() + 1] = prefix + value;
        });

    double* const placements =
        args.placements ? args.placements + curve_index * row_count : nullptr;
    const bool is_sort_shared = args.score.column_count == 1;
    const double area = executor.template reduce<double>(row_count, [=](int64_t rank) {
      const RankedRow ranked = ranking.rows[rank];
      const double weight = weights[ranked.row];
      if (rank >= ranking.score_count) {
        if (placements) placements[ranked.row] = 0;
        return is_sort_shared || weight != 0 ? kNaN : 0.0;
      }
      const RoleWeights sum =
          lower_weights[ranked.get_group()] + lower_weights[ranked.get_group() + 1];
      const double placement = (weight < 0 ? sum.cases : sum.controls) / 2;
      if (placements) placements[ranked.row] = placement;
      return select_or_zero(weight > 0, weight * placement);
    });
    executor.parallel_for(1, [=, sums = args.sums + curve_index](int64_t) {
      *sums = {area, totals.cases, totals.controls};
    });
  }
};

// Each problem is a partition of the curves, so that it sorts a shared column only once.
struct RocBatch {
  using Stage = ComputeRocCurves;

  RocArgs args;
  BlockArray scratch;  // One for each worker.
  int32_t partition_count;

  SURVEXT_INLINE Stage get_stage(int32_t partition, int32_t worker) const {
    return {args, view_layout_at<Stage::Scratch>(scratch, worker, args.score.row_count), partition,
            partition_count};
  }
};

template <class Device>
void run_roc_stages(const LaunchContext& context, const RocArgs& args) {
  // A worker has 40 bytes of scratch for each row. This limits several workers to 160 MiB in all.
  constexpr int64_t kMaxScratchRows = 1 << 22;
  if (args.curve_count == 0) return;
  const Device device(context);
  const int64_t row_count = args.score.row_count;
  const int64_t max_worker_count = max<int64_t>(1, kMaxScratchRows / max<int64_t>(1, row_count));
  const int worker_count =
      device.get_worker_count(row_count, min(args.curve_count, max_worker_count));
  const BlockArray scratch =
      allocate_layouts<ComputeRocCurves::Scratch>(device, worker_count, row_count);
  device.run_batch(row_count, worker_count, RocBatch{args, scratch, worker_count});
}

}  // namespace survext::SURVEXT_TARGET
