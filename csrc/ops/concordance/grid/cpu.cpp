// Instantiates the pair counts of (n, K) scores for the CPU. common.h has all of the code.

#include "backends/cpu/device.h"
#include "ops/concordance/grid/common.h"

namespace survext::SURVEXT_TARGET {

template <>
const ConcordanceGridEntryPoints& get_entry_points() {
  return kConcordanceGridEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
