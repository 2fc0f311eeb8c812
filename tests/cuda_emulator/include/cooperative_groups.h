#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct grid_group {
  void sync() const { emulator::wait_at_barrier(emulator::Barrier::grid); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
