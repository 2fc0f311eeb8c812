#include "binding/backend.h"

#include <algorithm>
#include <cstdlib>

#include "binding/block_cache.h"

namespace survext::binding {
namespace {

// Returns the compiled CPU targets that this processor can run, the fastest last.
std::vector<Target> get_cpu_targets() {
  std::vector<Target> targets;
#ifdef SURVEXT_WITH_BASELINE
  targets.push_back(Target::baseline);
#endif
#if defined(SURVEXT_WITH_AVX2) || defined(SURVEXT_WITH_AVX512)
  // Every processor with these three also has F16C and LZCNT.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
#endif
#ifdef SURVEXT_WITH_AVX2
  if (has_avx2) targets.push_back(Target::avx2);
#endif
#ifdef SURVEXT_WITH_AVX512
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    targets.push_back(Target::avx512);
  }
#endif
  return targets;
}

// Whether the kernels of `target` can run here, and can address the memory of a `device_type`.
bool is_available(Target target, const std::string& device_type) {
  if (target == Target::cuda) {
#if defined(SURVEXT_SANITIZED)
    return device_type == "cpu";
#elif defined(SURVEXT_WITH_CUDA)
    return device_type == "cuda";
#endif
  }
  const std::vector<Target> targets = get_cpu_targets();
  return device_type == "cpu" && std::count(targets.begin(), targets.end(), target) > 0;
}

// With torch's caching allocator disabled there is no pool, so that compute-sanitizer sees the
// bounds of each allocation.
int64_t get_cuda_pool_bytes() {
  static const int64_t bytes = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") ? 0 : 512 << 10;
  return bytes;
}

int read_cuda_candidate() {
  const char* const value = std::getenv("SURVEXT_CUDA_CANDIDATE");
  const int candidate = value ? std::atoi(value) : 0;
  if (candidate < 0 || candidate >= kCudaCandidateCount) {
    throw_error("SURVEXT_CUDA_CANDIDATE must be from 0 to {} in this build; got {}",
                kCudaCandidateCount - 1, candidate);
  }
  return candidate;
}

}  // namespace

Backend::Backend(Target target, TorchDevice device, std::optional<CudaRuntime> cuda_runtime)
    : target(target),
      device(device),
      reader(device),
      cuda_candidate_(target == Target::cuda ? read_cuda_candidate() : 0) {
  if (!is_available(target, device.attr("type").cast<std::string>())) {
    throw_error("{} is not available on {} in this build", target, device);
  }
  if (cuda_runtime) {
    device_index_ = reader.is_cpu() ? py::object(py::int_(0)) : device.attr("index");
    get_current_stream_ = cuda_runtime->attr("get_current_stream");
    exchange_device_ = cuda_runtime->attr("exchange_device");
    restore_device_ = cuda_runtime->attr("restore_device");
  } else if (!reader.is_cpu()) {
    throw_error("cuda_runtime is required on {}", device);
  }
}

Allocation Backend::allocate(int64_t size, Dtype dtype) const {
  return reader.is_cpu() ? allocate_cpu_tensor(device, size, dtype)
                         : allocate_tensor(device, size, dtype);
}

int64_t Backend::read_status(const Allocation& state) const {
  if (reader.is_cpu()) return *static_cast<const int64_t*>(state.data);
  return to_int64(state.tensor[py::int_(0)].attr("item")());
}

void Backend::set_violation_flags(const Tensor& flags) {
  const TensorReader cpu_reader(py::module_::import("torch").attr("device")("cpu"));
  violation_flags_ = cpu_reader.read_array<int32_t>("flags", flags, Dtype::int32, kStatusBitCount);
  violation_flags_owner_ = flags;
}

int64_t Backend::take_violations() const {
  volatile int32_t* const flags = violation_flags_;  // A GPU may be writing them.
  int64_t status = 0;
  for (int bit = 0; flags != nullptr && bit < kStatusBitCount; ++bit) {
    if (flags[bit] == 0) continue;
    flags[bit] = 0;
    status |= int64_t{1} << bit;
  }
  return status;
}

Launch::Launch(const Backend& backend, bool reports_violations)
    : backend_(backend),
      pool_(backend.reader.is_cpu() ? stack_pool_ : nullptr),
      pool_bytes_(backend.reader.is_cpu() ? kStackPoolBytes : get_cuda_pool_bytes()) {
  const bool is_cuda = backend.target == Target::cuda;
  context_.device_kind = is_cuda ? DeviceKind::cuda : DeviceKind::cpu;
  context_.thread_count = is_cuda ? 1 : get_torch_thread_count();
  context_.allocate = allocate_scratch;
  context_.allocator = this;
  context_.violation_flags = reports_violations ? backend.violation_flags_ : nullptr;
  context_.disabled_fast_paths = backend.disabled_fast_paths;
  if (backend.device_index_) {
    context_.device_index = to_int64(backend.device_index_);
    context_.stream = to_pointer(call_function(backend.get_current_stream_, backend.device_index_));
    py::object previous = call_function(backend.exchange_device_, backend.device_index_);
    if (to_int64(previous) != context_.device_index) previous_device_ = std::move(previous);
  }
}

Launch::~Launch() {
  if (!previous_device_) return;
  try {
    call_function(backend_.restore_device_, previous_device_);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("restoring the current CUDA device");
  }
}

void* Launch::allocate_scratch(void* launch, int64_t bytes) {
  Launch& self = *static_cast<Launch*>(launch);
  if (bytes >= self.pool_free_bytes_) {
    return self.allocate_from_torch(bytes, self.scratch_owners_.emplace_back());
  }
  if (self.pool_ == nullptr) {
    self.pool_ = self.allocate_from_torch(self.pool_bytes_, self.pool_owner_);
  }
  self.pool_free_bytes_ -= (bytes | 63) + 1;  // Keeps every allocation 64-byte aligned.
  return self.pool_ + self.pool_free_bytes_;
}

char* Launch::allocate_from_torch(int64_t bytes, Tensor& owner) const {
  const py::gil_scoped_acquire acquire_gil;
  Allocation allocation = backend_.allocate(bytes / 8 + 1, Dtype::int64);
  owner = std::move(allocation.tensor);
  return static_cast<char*>(allocation.data);
}

BackendClass bind_backend(py::module_& module) {
  py::enum_<Target>(module, "Target", py::module_local())
      .value("baseline", Target::baseline)
      .value("avx2", Target::avx2)
      .value("avx512", Target::avx512)
      .value("cuda", Target::cuda);
  module.def("get_cpu_targets", get_cpu_targets);

  BackendClass backend(module, "Backend", py::module_local());
  backend
      .def(py::init<Target, TorchDevice, std::optional<CudaRuntime>>(), py::arg("target"),
           py::arg("device"), py::arg("cuda_runtime") = py::none())
      .def_readonly("target", &Backend::target)
      .def_readwrite("disabled_fast_paths", &Backend::disabled_fast_paths)
      .def(
          "allocate",
          [](const Backend& self, int64_t size, const TorchDtype& dtype) {
            return self.allocate(size, get_dtype(dtype)).tensor;
          },
          py::arg("size"), py::arg("dtype"))
      .def("set_violation_flags", &Backend::set_violation_flags, py::arg("flags"))
      .def("take_violations", &Backend::take_violations);
  return backend;
}

}  // namespace survext::binding
