// The Device of core/executor.h, for CUDA. It enqueues kernels on the caller's stream, and neither
// synchronizes nor allocates by itself. A failed launch throws std::runtime_error.
#pragma once

#include <stdexcept>
#include <string>

#include "backends/cuda/executor.cuh"
#include "backends/cuda/green_context.cuh"

namespace survext::SURVEXT_TARGET {

// The maximum block size of a matrix kernel.
constexpr int kBlockThreads = 256, kBlockWarps = kBlockThreads / kWarpSize;

// The second argument of __launch_bounds__. Two blocks per SM allow 128 registers per thread.
constexpr int get_min_blocks_per_sm(bool needs_many_registers) {
  return needs_many_registers ? 2 : tuning::kMinBlocksPerSm;
}

inline void throw_on_error(cudaError_t error) {
  if (error == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  std::string message = std::string("survext: CUDA error: ") + cudaGetErrorString(error);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorNoKernelImageForDevice) {
    message +=
        ". Reinstall survext with an nvcc that this driver supports, and with this GPU in "
        "SURVEXT_CUDA_ARCHITECTURES. survext.build_info() shows the present build";
  }
  throw std::runtime_error(message);
}

// Before CUDA 12.6 the launch functions take only an untyped pointer. The emulator needs the type.
template <class Argument>
auto to_launch_pointer(void (*kernel)(Argument)) {
#ifdef __CUDACC__
  return reinterpret_cast<const void*>(kernel);
#else
  return kernel;
#endif
}

template <class Stage>
struct StageLaunch {
  Stage stage;
  BlockExchange exchange;
  int32_t* violation_flags;
};

template <class Stage>
__global__ void __launch_bounds__(kStageThreads, 1)
    stage_kernel(const __grid_constant__ StageLaunch<Stage> launch) {
  Executor executor(CooperativeBlocks{blockIdx.x, gridDim.x}, launch.exchange,
                    launch.violation_flags);
  launch.stage(executor);
}

template <class Batch>
struct BatchLaunch {
  Batch batch;
  uint32_t problem_count, worker_count;
  BlockExchange exchange;
  int32_t* violation_flags;
};

template <class Stage>
struct BatchSharedMemory {
  StageSharedMemory executor;
  Stage stage;
};

// With one worker, all the blocks form one thread group. Otherwise each block is a worker.
//
// The stage is built in shared memory. A stage kernel reads its views from the constant bank, and
// has too few registers to hold them instead.
template <class Batch>
__global__ void __launch_bounds__(kStageThreads, 1)
    block_batch_kernel(const __grid_constant__ BatchLaunch<Batch> launch) {
  using Stage = typename Batch::Stage;
  Stage& stage = get_shared_memory<BatchSharedMemory<Stage>>().stage;
  const bool has_one_worker = launch.worker_count == 1;
  const uint32_t worker = has_one_worker ? 0 : blockIdx.x;
  const CooperativeBlocks threads{blockIdx.x - worker, has_one_worker ? gridDim.x : 1};
  Executor executor(threads, launch.exchange, launch.violation_flags);
  for (uint32_t problem = worker; problem < launch.problem_count; problem += launch.worker_count) {
    if (threadIdx.x == 0) stage = launch.batch.get_stage(problem, worker);
    __syncthreads();
    stage(executor);
    __syncthreads();
  }
}

constexpr int kWarpWorkersPerBlock = 4, kWarpWorkersPerSm = 16;

// Each warp is a worker. With blocks this small, a thread may use 255 registers.
template <class Batch>
__global__ void __launch_bounds__(kWarpWorkersPerBlock* kWarpSize, 1)
    warp_batch_kernel(const __grid_constant__ BatchLaunch<Batch> launch) {
  const uint32_t worker = blockIdx.x * kWarpWorkersPerBlock + get_warp_index();
  if (worker >= launch.worker_count) return;
  Executor executor(SingleWarp{}, launch.exchange, launch.violation_flags);
  for (uint32_t problem = worker; problem < launch.problem_count; problem += launch.worker_count) {
    launch.batch.get_stage(problem, worker)(executor);
  }
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, Kernel::kMinBlocksPerSm)
    matrix_kernel(const __grid_constant__ Kernel kernel) {
  kernel();
}

class Device : public PoisonScope {
 public:
  explicit Device(const LaunchContext& context) : context_(context) {
    throw_on_error(
        cudaDeviceGetAttribute(&sm_count_, cudaDevAttrMultiProcessorCount, context.device_index));
  }

  int get_sm_count() const { return sm_count_; }
  void* allocate(int64_t bytes) const { return context_.allocate(context_.allocator, bytes); }
  void advise_huge_pages(void*, int64_t) const {}

  // Neighboring workers read the same sectors of a row-major matrix, which the L2 cache serves.
  MatrixView allocate_columns(const MatrixView& matrix) const { return matrix; }
  void copy_columns(const MatrixView&, const MatrixView&) const {}

  template <class Stage>
  void run_stage(int64_t size, const Stage& stage) const {
    launch_cooperative_blocks(stage_kernel<Stage>, {stage, {}, context_.violation_flags}, size,
                              sizeof(StageSharedMemory));
  }

  // A few large problems would leave SMs idle, so they run one after another on the whole device.
  int get_worker_count(int64_t size, int64_t problem_count) const {
    if (size <= tuning::kMaxSingleWarpSize) {
      return min<int64_t>(problem_count, kWarpWorkersPerSm * sm_count_);
    }
    if (problem_count >= sm_count_) return sm_count_;
    return size > tuning::kMaxSingleBlockSize * problem_count ? 1 : problem_count;
  }

  template <class Batch>
  void run_batch(int64_t size, int64_t problem_count, const Batch& batch) const {
    constexpr size_t kSharedBytes = sizeof(BatchSharedMemory<typename Batch::Stage>);
    const uint32_t worker_count = get_worker_count(size, problem_count);
    const BatchLaunch<Batch> argument{
        batch, static_cast<uint32_t>(problem_count), worker_count, {}, context_.violation_flags};
    if (size <= tuning::kMaxSingleWarpSize) {
      launch_blocks(warp_batch_kernel<Batch>, argument,
                    ceil_div(worker_count, kWarpWorkersPerBlock), kWarpWorkersPerBlock * kWarpSize,
                    0);
    } else if (worker_count > 1) {
      launch_blocks(block_batch_kernel<Batch>, argument, worker_count, kStageThreads, kSharedBytes);
    } else {
      launch_cooperative_blocks(block_batch_kernel<Batch>, argument, size, kSharedBytes);
    }
  }

  // Runs a matrix kernel: calls `kernel()` on every thread of `block_count` blocks.
  template <class Kernel>
  void launch(int64_t block_count, size_t shared_bytes, Kernel kernel,
              int thread_count = kBlockThreads) const {
    if (block_count == 0) return;
    launch_blocks(matrix_kernel<Kernel>, kernel, block_count, thread_count, shared_bytes);
  }

 private:
  cudaStream_t get_stream() const { return static_cast<cudaStream_t>(context_.stream); }

  template <class Argument>
  void launch_blocks(void (*kernel)(Argument), Argument argument, unsigned block_count,
                     int thread_count, size_t shared_bytes) const {
    void* arguments[] = {&argument};
    throw_on_error(cudaLaunchKernel(to_launch_pointer(kernel), block_count, thread_count, arguments,
                                    shared_bytes, get_stream()));
  }

  // Launches the blocks of one thread group, for loops of about `size` items.
  //
  // A cooperative launch needs all its blocks resident, and __launch_bounds__ guarantees one per
  // SM. If the context has fewer SMs than it reports, as under an execution affinity limit, the
  // driver rejects the launch, and it is repeated with half as many blocks.
  template <class Argument>
  void launch_cooperative_blocks(void (*kernel)(Argument), Argument argument, int64_t size,
                                 size_t shared_bytes) const {
    void* arguments[] = {&argument};
    int block_count = 1;
    if (size > tuning::kMaxSingleBlockSize) {
      block_count =
          min<int64_t>(ceil_div(size, kStageThreads), get_stream_sm_count(get_stream(), sm_count_));
      argument.exchange = allocate_workspace<BlockExchange>(*this, block_count);
    }
    for (; block_count > 1; block_count /= 2) {
      const cudaError_t error =
          cudaLaunchCooperativeKernel(to_launch_pointer(kernel), block_count, kStageThreads,
                                      arguments, shared_bytes, get_stream());
      if (error != cudaErrorCooperativeLaunchTooLarge) return throw_on_error(error);
      static_cast<void>(cudaGetLastError());
    }
    launch_blocks(kernel, argument, 1, kStageThreads, shared_bytes);
  }

  LaunchContext context_;
  int sm_count_ = 0;
};

}  // namespace survext::SURVEXT_TARGET
