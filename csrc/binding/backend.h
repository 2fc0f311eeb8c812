// Selects the kernels for a device, and runs them with scratch memory from torch.
//
// Python holds one Backend for each device. Each operator's bindings.cpp adds methods to it, which
// read the arguments with `reader`, allocate the outputs, and call entry points through a Launch.
#pragma once

#include <vector>

#include "binding/tensor.h"

namespace survext::binding {

// The namespaces of the kernels. CMake defines SURVEXT_WITH_<TARGET> for each that it compiles.
enum class Target { baseline, avx2, avx512, cuda };

SURVEXT_PYTHON_TYPE(CudaRuntime, "CudaRuntime");

#ifdef SURVEXT_WITH_CUDA_TUNING
constexpr int kCudaCandidateCount = 4;
#else
constexpr int kCudaCandidateCount = 1;
#endif

// Opaque state is stored in int64 tensors.
constexpr int64_t round_up_to_int64(int64_t bytes) { return (bytes + 7) / 8 * 8; }

class Backend {
 public:
  // `cuda_runtime` is None for a CPU device. Target::cuda on a CPU device is the tests' emulator.
  Backend(Target target, TorchDevice device, std::optional<CudaRuntime> cuda_runtime);

  // Returns the target's implementation of an operator that has no CUDA kernel.
  template <class EntryPoints>
  const EntryPoints& get_cpu_entry_points() const {
#ifdef SURVEXT_WITH_AVX512
    if (target == Target::avx512) return avx512::get_entry_points<EntryPoints>();
#endif
#ifdef SURVEXT_WITH_AVX2
    if (target == Target::avx2) return avx2::get_entry_points<EntryPoints>();
#endif
#ifdef SURVEXT_WITH_BASELINE
    if (target == Target::baseline) return baseline::get_entry_points<EntryPoints>();
#endif
    throw py::value_error("this operator has no CUDA kernel");
  }

  template <class EntryPoints>
  const EntryPoints& get_entry_points() const {
#ifdef SURVEXT_WITH_CUDA_TUNING
    if (cuda_candidate_ == 1) return cuda_1::get_entry_points<EntryPoints>();
    if (cuda_candidate_ == 2) return cuda_2::get_entry_points<EntryPoints>();
    if (cuda_candidate_ == 3) return cuda_3::get_entry_points<EntryPoints>();
#endif
#ifdef SURVEXT_WITH_CUDA
    if (target == Target::cuda) return cuda::get_entry_points<EntryPoints>();
#endif
    return get_cpu_entry_points<EntryPoints>();
  }

  // Returns an uninitialized tensor of shape (size,).
  Allocation allocate(int64_t size, Dtype dtype) const;

  // Risk sets and the state of a forward pass are opaque int64 tensors of at least `bytes`.
  Allocation allocate_state(int64_t bytes) const { return allocate((bytes + 7) / 8, Dtype::int64); }
  char* read_state(const char* name, py::handle tensor, int64_t bytes) const {
    return reader.read_array<char>(name, tensor, Dtype::int64, (bytes + 7) / 8);
  }

  // Returns the Status bits of such a tensor. On CUDA this synchronizes.
  int64_t read_status(const Allocation& state) const;

  // `flags` becomes LaunchContext::violation_flags. On CUDA it must be in pinned memory.
  void set_violation_flags(const Tensor& flags);

  // Returns, as Status bits, the flags that kernels have set since the last call, and clears them.
  int64_t take_violations() const;

  const Target target;
  const TorchDevice device;
  const TensorReader reader;
  uint32_t disabled_fast_paths = 0;  // FastPath bits; for tests and benchmarks.

 private:
  friend class Launch;

  const int cuda_candidate_;  // Of backends/cuda/tuning.cuh; 0 on the CPU.
  py::object device_index_, get_current_stream_, exchange_device_, restore_device_;  // CUDA only
  Tensor violation_flags_owner_;
  int32_t* violation_flags_ = nullptr;
};

// Runs entry points on the backend's device and, on CUDA, on torch's current stream. The device is
// current for the lifetime of this object.
class Launch {
 public:
  explicit Launch(const Backend& backend, bool reports_violations = false);
  Launch(const Launch&) = delete;
  ~Launch();

  // Calls entry_point(context, args...) without the GIL. Its scratch memory is released, or reused
  // by the next call. That is safe on CUDA, where torch reuses memory in stream order.
  template <class EntryPoint, class... Args>
  void run(EntryPoint entry_point, const Args&... args) {
    scratch_owners_.clear();
    pool_free_bytes_ = pool_bytes_;
    const py::gil_scoped_release release_gil;
    entry_point(context_, args...);
  }

 private:
#ifdef SURVEXT_SANITIZED  // AddressSanitizer must see the bounds of each allocation.
  static constexpr int64_t kStackPoolBytes = 64;
#else
  static constexpr int64_t kStackPoolBytes = 32 << 10;
#endif

  static void* allocate_scratch(void* launch, int64_t bytes);
  char* allocate_from_torch(int64_t bytes, Tensor& owner) const;

  const Backend& backend_;
  LaunchContext context_{};
  py::object previous_device_;  // Null unless the current device was changed.

  // Allocating a tensor takes as long as a small kernel, so small requests share a pool: the stack
  // on the CPU, and one tensor, allocated on first use, on CUDA.
  char* pool_;
  int64_t pool_bytes_, pool_free_bytes_ = 0;
  Tensor pool_owner_;
  std::vector<Tensor> scratch_owners_;
  alignas(64) char stack_pool_[kStackPoolBytes];
};

using BackendClass = py::class_<Backend>;

BackendClass bind_backend(py::module_& module);

}  // namespace survext::binding
