// Instantiates the baseline hazard for CUDA. common.h has all of the code.

#include "backends/cuda/device.cuh"
#include "ops/cox/baseline/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const CoxBaselineEntryPoints& get_entry_points() {
  return kCoxBaselineEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
