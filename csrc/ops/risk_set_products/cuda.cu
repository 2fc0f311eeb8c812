// Instantiates the risk-set products for CUDA. common.h has all of the code.

#include "backends/cuda/device.cuh"
#include "ops/risk_set_products/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const RiskSetProductsEntryPoints& get_entry_points() {
  return kRiskSetProductsEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
