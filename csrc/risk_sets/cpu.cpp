// Instantiates the risk-set builder for the CPU. common.h has the algorithms.

#include "risk_sets/cpu.h"

namespace survext::SURVEXT_TARGET {

template <>
const RiskSetsEntryPoints& get_entry_points() {
  return kRiskSetsEntryPoints<Device>;
}

RiskSetColumns prepare_risk_set_columns(const Device& device, const OutcomeColumns& outcomes) {
  return prepare_columns(device, outcomes);
}

void build_column_risk_sets(const Device& device, const RiskSetColumns& columns, int64_t column,
                            int worker, const RiskSets& risk_sets) {
  const int64_t size = risk_sets.endpoint_count;
  const Outcomes outcomes = get_column(columns.outcomes, column);
  const auto scratch = view_layout_at<SortScratch>(columns.scratch, worker, size);
  if (columns.shares_order()) {
    device.run_stage(size, BuildFromSharedOrder{outcomes, risk_sets, scratch, columns.order});
  } else {
    device.run_stage(size, BuildRiskSets{outcomes, risk_sets, scratch});
  }
}

}  // namespace survext::SURVEXT_TARGET
