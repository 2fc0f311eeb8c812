// Instantiates the baseline hazard for the CPU. common.h has all of the code.

#include "backends/cpu/device.h"
#include "ops/cox/baseline/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const CoxBaselineEntryPoints& get_entry_points() {
  return kCoxBaselineEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
