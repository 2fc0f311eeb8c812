// Instantiates the Fine-Gray steps for the CPU. common.h has all of the code.

#include "backends/cpu/device.h"
#include "ops/cox/fine_gray/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const FineGrayEntryPoints& get_entry_points() {
  return kFineGrayEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
