// Instantiates the risk-set products for the CPU. common.h has all of the code.

#include "backends/cpu/device.h"
#include "ops/risk_set_products/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const RiskSetProductsEntryPoints& get_entry_points() {
  return kRiskSetProductsEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
