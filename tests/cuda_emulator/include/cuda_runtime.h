// The subset of CUDA that the CUDA backend uses, for the host compiler. runtime.cpp runs the
// threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>

#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class Barrier { warp, block, grid, exit };

void wait_at_barrier(Barrier kind);
// Synchronizes the warp, and returns the `value` of each of its 32 lanes.
const uint32_t* exchange(unsigned mask, uint32_t value);
bool launch(unsigned block_count, unsigned thread_count, size_t shared_bytes, bool cooperative,
            const std::function<void()>& thread);
int get_sm_count();

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at_barrier(emulator::Barrier::block); }
inline void __syncwarp() { emulator::wait_at_barrier(emulator::Barrier::warp); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }

inline uint32_t __shfl_sync(unsigned mask, uint32_t value, int lane) {
  return emulator::exchange(mask, value)[lane % 32];
}

inline uint32_t __ballot_sync(unsigned mask, bool vote) {
  const uint32_t* votes = emulator::exchange(mask, vote);
  uint32_t lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

inline uint32_t atomicAdd(uint32_t* address, uint32_t value) { return (*address += value) - value; }

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorCooperativeLaunchTooLarge,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct Stream*;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::get_sm_count();
  return cudaSuccess;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), unsigned block_count, unsigned thread_count,
                             void** arguments, size_t shared_bytes, cudaStream_t,
                             bool cooperative = false) {
  static_assert(sizeof(Argument) <= 4096);
  const bool valid = emulator::launch(block_count, thread_count, shared_bytes, cooperative,
                                      [=] { kernel(*static_cast<Argument*>(arguments[0])); });
  return valid ? cudaSuccess : cudaErrorInvalidConfiguration;
}

template <class Argument>
cudaError_t cudaLaunchCooperativeKernel(void (*kernel)(Argument), unsigned block_count,
                                        unsigned thread_count, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  // Emulates a context that has fewer SMs than the device reports.
  const char* sm_limit = std::getenv("SURVEXT_EMULATOR_SM_LIMIT");
  if (sm_limit && block_count > std::strtoul(sm_limit, nullptr, 10))
    return cudaErrorCooperativeLaunchTooLarge;
  return cudaLaunchKernel(kernel, block_count, thread_count, arguments, shared_bytes, stream, true);
}
