// A cache of large blocks of CPU memory.
//
// Faulting in fresh pages takes a third of the time of a large CPU call. So a large block is kept
// when the last tensor that views it is destroyed, and is reused, as torch's allocator does on a
// GPU. Releasing a block runs no Python code: Python ignores an exception in a finalizer, so a
// KeyboardInterrupt that arrived there would be lost.
#pragma once

#include "binding/tensor.h"

namespace survext::binding {

constexpr int64_t kMinBlockBytes = int64_t{1} << 22;  // malloc reuses smaller blocks by itself.

// Returns an uninitialized CPU tensor of shape (size,), on a cached block if it is large.
Allocation allocate_cpu_tensor(py::handle device, int64_t size, Dtype dtype);

void bind_block_cache(py::module_& module);

}  // namespace survext::binding
