// The areas under many weighted ROC curves, with one sort by score and one scan for each curve.
//
// area = the sum over the cases of weight * (the weight of the controls with a lower score + half
// the weight of those with a tied score). Sorted scores are tied when each adjacent difference is
// within the tolerance. The area is NaN if a case or a control has a NaN score or, where all the
// curves share one column of scores, if any row has. api.h has the shapes.
//
// This file has each row's weight in a curve. stages.h computes the areas in parallel over the
// rows, and cpu.cpp in a single pass for each curve.
#pragma once

#include "core/math.h"
#include "ops/roc/api.h"

namespace survext::SURVEXT_TARGET {

class CurveWeights {
 public:
  SURVEXT_INLINE CurveWeights(const RocArgs& args, int64_t curve_index)
      : rows_(args.rows),
        curve_(args.curves[curve_index]),
        survivor_scale_(args.survivor_scales ? args.survivor_scales[curve_index] : 1) {}

  // Positive for a case, negative for a control, and otherwise 0. It assumes `has_entered(row)`.
  SURVEXT_INLINE double get_signed_weight(int64_t row) const {
    const double rank = rows_.time_ranks[row], exit_weight = rows_.exit_weights[row];
    const double if_exited =
        select_or_zero((rank >= curve_.first_case_rank) | (exit_weight < 0), exit_weight);
    const double if_survivor = -survivor_scale_ * rows_.survivor_weights[row];
    return rank >= curve_.first_survivor_rank ? if_survivor : if_exited;
  }

  SURVEXT_INLINE bool has_entered(int64_t row) const {
    return rows_.entry_indices == nullptr || rows_.entry_indices[row] <= curve_.last_entry_index;
  }

 private:
  RocRows rows_;
  RocCurve curve_;
  double survivor_scale_;
};

}  // namespace survext::SURVEXT_TARGET
