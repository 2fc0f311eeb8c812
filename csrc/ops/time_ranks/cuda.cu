// Instantiates the time ranks for CUDA. common.h has all of the code.

#include "backends/cuda/device.cuh"
#include "ops/time_ranks/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const TimeRanksEntryPoints& get_entry_points() {
  return kTimeRanksEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
