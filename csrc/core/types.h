// The types that the bindings and the backends share. Each operator's api.h builds on them.
//
// Plain data only: each backend is compiled for its own instruction set, so a function defined here
// could be linked into a caller whose processor cannot run it.
#pragma once

#include <cstdint>

namespace survext {

// `none` marks an optional argument that was omitted. A bool tensor is viewed as uint8.
enum class Dtype : int32_t { none, float32, float64, bfloat16, float16, int64, int32, uint8 };

// `mean` divides by the loss's own count (see its api.h), and `event_mean` by the events' weight.
enum class Reduction : int32_t { none, sum, mean, event_mean };

// Views do not own their memory. Strides count elements, and may be 0.
struct VectorView {
  void* data;
  int64_t stride;
  Dtype dtype;
};

struct MatrixView {
  void* data;
  int64_t row_count, column_count, row_stride, column_stride;
  Dtype dtype;
};

// The labels. Each view has shape (row_count,), in the caller's row order, and any dtype. A row is
// at risk in (start, time]. A row of weight 0 is masked: its other values are ignored, and may be
// NaN.
struct Outcomes {
  int64_t row_count;
  VectorView event;   // 1 for an event at `time`, 0 for censoring
  VectorView time;    // finite and not negative
  VectorView start;   // optional
  VectorView strata;  // optional; integer values
  VectorView weight;  // optional
};

// The labels of several outcomes of the same rows, with one column for each outcome. A matrix that
// all the outcomes share has column_count = 1 and column_stride = 0.
struct OutcomeColumns {
  int64_t row_count, column_count;
  MatrixView event, time, start, weight;
  VectorView strata;
  // If true, `event` is shared and holds codes from 0 to column_count. The events of column c are
  // the rows with the code c + 1.
  bool has_cause_codes;
};

// Equally spaced blocks of opaque memory, aligned to 8 bytes. A stride of 0 repeats one block.
struct BlockArray {
  void* data;
  int64_t stride_bytes;
};

// Bits of a status: the first int64 of the risk sets and of every forward pass's state. Each bit
// after kInvalid stands for one validity rule that at least one value violates.
enum Status : int64_t {
  kInvalid = 1 << 0,           // Set with any bit below. The loss and its gradient are NaN.
  kLateGrid = 1 << 1,          // Flexible loss: `eval_time` begins long after 0, without `start`.
  kInvalidWeight = 1 << 2,     // `weight` is negative or not finite.
  kInvalidEvent = 1 << 3,      // `event` is neither 0 nor 1.
  kInvalidTime = 1 << 4,       // `time` is negative or not finite.
  kNonFiniteStart = 1 << 5,    // `start` is not finite.
  kStartAfterTime = 1 << 6,    // start > time
  kEventAtStart = 1 << 7,      // start == time in a row with an event
  kInvalidStrata = 1 << 8,     // A floating-point stratum is not the value of an int64.
  kWeightOutOfRange = 1 << 9,  // Risk sets: a positive weight is outside [1e-20, 1e10].
  kInexactTime = 1 << 10,      // Risk sets: an integer time >= 2^53 is compared with a float.
  kNonFiniteGrid = 1 << 11,    // `eval_time` is not finite.
  kUnsortedGrid = 1 << 12,     // `eval_time` is not strictly increasing.
  kNegativeGrid = 1 << 13,     // Flexible loss: `eval_time` is negative.
  kNanTerm = 1 << 14,          // The labels are valid, and a term is NaN because of `log_hz`.
  kEventAtZero = 1 << 15,      // Weibull loss with a shape parameter: an event has time 0.

  kInvalidTimeUpper = 1 << 16,      // `time_upper` is NaN or before `time` in a row with an event.
  kInvalidCuts = 1 << 17,           // `cuts` is not finite, positive and strictly increasing.
  kInvalidInterval = 1 << 18,       // Discrete loss: `interval` is out of range.
  kInvalidFirstInterval = 1 << 19,  // Discrete loss: `first_interval` is out of range.
  kInvalidCause = 1 << 20,          // Competing risks: `event` is not an integer from 0 to C.
};

constexpr int kStatusBitCount = 21;

// Optional algorithms. Each is selected only for inputs that it suits, and gives the result of the
// general algorithm up to rounding. Tests disable them to check that. CUDA has only kUntiedEvents.
enum FastPath : uint32_t {
  kCountingSort = 1 << 0,         // Risk sets with few distinct sort keys.
  kStaticOutcomeDtypes = 1 << 1,  // Reading outcomes in a loop compiled for their dtypes.
  kPlainValues = 1 << 2,          // Vector form: sums without a log scale.
  kStaticDtypes = 1 << 3,         // Vector form: loops compiled for the dtype of `log_hz`.
  kGroupTable = 1 << 4,           // Vector form with few event groups.
  kUntiedEvents = 1 << 5,         // Every Cox form, with one event in each event group.
  kShortColumns = 1 << 6,         // Vector form with many outcomes and few rows.
};

enum class DeviceKind : int32_t { cpu, cuda };

// Where and how one call runs. On CUDA a call only enqueues work, and never synchronizes.
struct LaunchContext {
  DeviceKind device_kind;
  int thread_count;  // CPU only; at least 1.
  int device_index;  // CUDA only; must be the current device.
  void* stream;      // CUDA only; a cudaStream_t.

  // Returns scratch memory on the device, aligned to 16 bytes, which the caller releases after the
  // entry point has returned.
  void* (*allocate)(void* allocator, int64_t bytes);
  void* allocator;

  // Optional: kStatusBitCount flags that the device can write and the host can read. For each bit b
  // of its status other than kInvalid and kNanTerm, a forward pass stores 1 in element b. It never
  // stores 0, so the host can poll for invalid labels without synchronizing.
  int32_t* violation_flags = nullptr;

  uint32_t disabled_fast_paths = 0;  // FastPath bits, for tests and benchmarks; CPU only.
};

// Each operator's api.h declares a struct of function pointers, and its cpu.cpp and cuda.cu
// specialize get_entry_points for that struct, in the namespace of the backend being compiled.
// clang-format off
namespace baseline { template <class EntryPoints> const EntryPoints& get_entry_points(); }
namespace avx2 { template <class EntryPoints> const EntryPoints& get_entry_points(); }
namespace avx512 { template <class EntryPoints> const EntryPoints& get_entry_points(); }
namespace cuda { template <class EntryPoints> const EntryPoints& get_entry_points(); }
// The CUDA backend with the other candidates of backends/cuda/tuning.cuh.
namespace cuda_1 { template <class EntryPoints> const EntryPoints& get_entry_points(); }
namespace cuda_2 { template <class EntryPoints> const EntryPoints& get_entry_points(); }
namespace cuda_3 { template <class EntryPoints> const EntryPoints& get_entry_points(); }
// clang-format on

}  // namespace survext
