// Instantiates the time ranks for the CPU. common.h has all of the code.

#include "backends/cpu/device.h"
#include "ops/time_ranks/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const TimeRanksEntryPoints& get_entry_points() {
  return kTimeRanksEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
