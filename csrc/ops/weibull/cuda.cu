// The Weibull loss's row pass on CUDA: one thread for each row.

#include "backends/cuda/device.cuh"
#include "ops/weibull/common.h"

namespace survext::SURVEXT_TARGET {

struct WeibullRowPass {
  template <class opmath_t, class Executor>
  static SURVEXT_INLINE LossSums run(Executor& executor, const WeibullArgs& args,
                                     const WeibullState<opmath_t>& state, const VectorView& loss) {
    return executor.template reduce<LossSums>(args.outcomes.row_count, [&](int64_t row) {
      opmath_t fields[kWeibullFieldCount] = {};
      LossSums sums = describe_weibull_row<opmath_t>(
          args, row, [&](int field, double value) { fields[field] = value; });
      const WeibullTerm<opmath_t> term = WeibullFormula<opmath_t, opmath_t>::compute_term(
          args, math::exp(fields[kLogShape]), [&](int field) { return fields[field]; });
      state.scale_derivatives[row] = term.scale_derivative;
      state.shape_derivatives[row] = term.shape_derivative;
      sums.terms = sums.weight * term.value;
      if (args.reduction == Reduction::none) write(loss, row, sums.terms);
      return sums;
    });
  }
};

template <>
const WeibullEntryPoints& get_entry_points() {
  return kWeibullEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
