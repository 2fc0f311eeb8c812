// Instantiates the ROC areas for CUDA. stages.h has all of the code.

#include "backends/cuda/device.cuh"
#include "ops/roc/stages.h"

namespace survext::SURVEXT_TARGET {

template <>
const RocEntryPoints& get_entry_points() {
  static constexpr RocEntryPoints kEntryPoints{run_roc_stages<Device>};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
