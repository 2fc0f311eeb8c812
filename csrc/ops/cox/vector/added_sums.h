// Adds CoxVectorArgs::added_sums to the sums over the risk sets.
#pragma once

#include "ops/cox/risk_set_sums.h"
#include "ops/cox/vector/api.h"

namespace survext::SURVEXT_TARGET {

// Follows store_group_sums for every group.
template <class Executor>
SURVEXT_INLINE void add_to_group_sums(Executor& executor, const CoxVectorArgs& args,
                                      const RiskSets& risk_sets, const CoxState& state) {
  const auto* const added_sums = static_cast<const LogScaledValue*>(args.added_sums);
  if (!added_sums) return;
  executor.parallel_for(risk_sets.header->group_count, [=](int64_t group_index) {
    const GroupSums sums = load_group_sums(state, group_index);
    const double log_scale = state.log_scales[group_index];
    const LogScaledValue added = added_sums[group_index];
    store_group_sums(state, group_index, LogScaledValue{sums.risk_set_sum, log_scale} + added,
                     LogScaledValue{sums.non_event_sum, log_scale} + added);
  });
}

}  // namespace survext::SURVEXT_TARGET
