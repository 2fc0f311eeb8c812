// Instantiates the Fine-Gray steps for CUDA. common.h has all of the code.

#include "backends/cuda/device.cuh"
#include "ops/cox/fine_gray/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const FineGrayEntryPoints& get_entry_points() {
  return kFineGrayEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
