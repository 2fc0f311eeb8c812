// Lets another CPU operator build the risk sets of one column at a time, without compiling the
// stages again.
#pragma once

#include "backends/cpu/device.h"
#include "risk_sets/common.h"

namespace survext::SURVEXT_TARGET {

// The result has scratch for Device::get_worker_count(endpoint count, column count) workers.
RiskSetColumns prepare_risk_set_columns(const Device& device, const OutcomeColumns& outcomes);

// Writes `risk_sets`. Calls with different values of `worker` may run concurrently.
void build_column_risk_sets(const Device& device, const RiskSetColumns& columns, int64_t column,
                            int worker, const RiskSets& risk_sets);

}  // namespace survext::SURVEXT_TARGET
