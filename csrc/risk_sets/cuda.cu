// Instantiates the risk-set builder for CUDA. common.h has all of the code.

#include "backends/cuda/device.cuh"
#include "risk_sets/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const RiskSetsEntryPoints& get_entry_points() {
  return kRiskSetsEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
