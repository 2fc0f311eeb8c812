// Finds how many SMs a stream may use. A stream of a green context is limited to a subset of the
// device's SMs, which the device attributes do not show.
#pragma once

#include <cuda_runtime.h>

// Green contexts, and the lookup of driver functions by version, need CUDA 12.5.
#if CUDART_VERSION >= 12050
#include <cuda.h>
#endif

namespace survext::SURVEXT_TARGET {

#if CUDART_VERSION >= 12050

// Returns null if the driver is too old. The module does not link against the driver library, so
// that it imports on a machine without one.
template <class Function>
Function* load_driver_function(const char* name) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, 12040, cudaEnableDefault) != cudaSuccess)
    static_cast<void>(cudaGetLastError());
  return reinterpret_cast<Function*>(function);
}

inline int get_stream_sm_count(cudaStream_t stream, int device_sm_count) {
  static const auto get_context =
      load_driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx");
  static const auto get_resource =
      load_driver_function<decltype(cuGreenCtxGetDevResource)>("cuGreenCtxGetDevResource");
  CUgreenCtx context = nullptr;
  CUdevResource resource{};
  const bool is_limited = get_context && get_resource &&
                          get_context(stream, &context) == CUDA_SUCCESS && context != nullptr &&
                          get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return is_limited ? resource.sm.smCount : device_sm_count;
}

#else

inline int get_stream_sm_count(cudaStream_t, int device_sm_count) { return device_sm_count; }

#endif

}  // namespace survext::SURVEXT_TARGET
