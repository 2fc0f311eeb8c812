// Instantiates the vector form for the CPU. The headers have all of the code.

#include "backends/cpu/device.h"
#include "ops/cox/vector/fused_columns.h"

namespace survext::SURVEXT_TARGET {

template <>
const CoxVectorEntryPoints& get_entry_points() {
  return kCoxVectorEntryPoints<Device>;
}

template <>
const CoxFusedColumnsEntryPoints& get_entry_points() {
  static constexpr CoxFusedColumnsEntryPoints kEntryPoints{run_fused_columns_forward,
                                                           run_fused_columns_backward};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
