// What the forward pass saves, and the factors that the reduction gives each item's term.
#pragma once

#include "core/loss_reduction.h"
#include "ops/likelihood/models.h"

namespace survext::SURVEXT_TARGET {

// Each array has one element for each item, and padding for the last SIMD vectors. With them, the
// backward pass repeats no search and reads no label other than `weight`.
template <class opmath_t>
struct LikelihoodState {
  static constexpr int64_t kPadding = 32;

  LossHeader* header;
  double* outcome_factors;  // (T,): 1 / the sum of the outcome's weights, if has_outcome_factors.
  int32_t* interior_begin;  // Null without `start`: the interior then begins at column 0.
  int32_t* interior_end;
  opmath_t* derivatives[kBoundaryCount];  // Of the unweighted term. Null for an unused boundary.

  LikelihoodState(Arena& arena, const LikelihoodShape& shape)
      : header(arena.allocate<LossHeader>(1)),
        outcome_factors(arena.allocate<double>(shape.outcome_count)) {
    const int64_t length = shape.item_count + kPadding;
    interior_begin = shape.has_start ? arena.allocate<int32_t>(length).data : nullptr;
    interior_end = arena.allocate<int32_t>(length);
    for (int j = 0; j < kBoundaryCount; ++j) {
      const bool is_used = get_boundary_range(shape.model, shape.has_start).contains(j);
      derivatives[j] = is_used ? arena.allocate<opmath_t>(length).data : nullptr;
    }
  }

  SURVEXT_INLINE InteriorColumns<int32_t> get_columns(int64_t item) const {
    return {interior_begin ? interior_begin[item] : 0, interior_end[item]};
  }

  SURVEXT_INLINE opmath_t get_derivative(int64_t item, int boundary) const {
    return derivatives[boundary] ? derivatives[boundary][item] : 0;
  }
};

// Whether the outcomes' means have different divisors.
SURVEXT_HOST_DEVICE bool has_outcome_factors(const LikelihoodArgs& args) {
  return args.reduction == Reduction::mean && !is_shared(args.outcomes.weight);
}

// The coefficient of an item's term in LossSums::terms, given its `weight`.
SURVEXT_INLINE double scale_weight(const LikelihoodArgs& args, const double* outcome_factors,
                                   ItemIndex index, double weight) {
  return has_outcome_factors(args) ? weight * outcome_factors[index.outcome] : weight;
}

// The gradient of the final objective in an item's unweighted term.
SURVEXT_INLINE double compute_term_gradient(const LikelihoodArgs& args, const LossHeader* header,
                                            const double* outcome_factors,
                                            const MatrixView& grad_output, ItemIndex index) {
  const double weight = is_present(args.outcomes.weight) ? read(args.outcomes.weight, index) : 1;
  return header->term_factor * read(grad_output, index) *
         scale_weight(args, outcome_factors, index, weight);
}

}  // namespace survext::SURVEXT_TARGET
