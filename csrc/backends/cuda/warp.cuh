// Shuffles, scans and reductions across a warp or a block, for any trivially copyable value whose
// size is a multiple of 4 bytes. Every thread of the warp or block must make the call. The order of
// the additions is fixed, so results are bitwise repeatable.
#pragma once

#include <cuda_runtime.h>

#include "core/math.h"

extern __shared__ uint4 survext_shared_memory[];

namespace survext::SURVEXT_TARGET {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

SURVEXT_INLINE int get_lane_index() { return threadIdx.x % kWarpSize; }
SURVEXT_INLINE int get_warp_index() { return threadIdx.x / kWarpSize; }

// The block's dynamic shared memory, which the launch must have sized for T.
template <class T>
SURVEXT_INLINE T& get_shared_memory() {
  return *reinterpret_cast<T*>(survext_shared_memory);
}

// Returns the `value` of lane `source_lane` modulo kWarpSize.
template <class T>
SURVEXT_INLINE T shuffle(const T& value, int source_lane) {
  struct Storage {
    uint32_t registers[sizeof(T) / 4];
  } storage = bit_cast<Storage>(value);
  SURVEXT_UNROLL
  for (uint32_t& bits : storage.registers)
    bits = __shfl_sync(kFullMask, bits, source_lane & (kWarpSize - 1));
  return bit_cast<T>(storage);
}

template <class T>
struct ScanResult {
  T exclusive_prefix, total;
};

// Adds in lane order, so `+` need not commute.
template <class T>
SURVEXT_INLINE ScanResult<T> warp_exclusive_scan(T value) {
  const int lane = get_lane_index();
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower_sum = shuffle(value, lane - distance);
    if (lane >= distance) value = lower_sum + value;
  }
  const T exclusive_prefix = shuffle(value, lane - 1);
  return {lane == 0 ? T{} : exclusive_prefix, shuffle(value, kWarpSize - 1)};
}

// `+` must commute, so that every lane gets the same bits.
template <class T>
SURVEXT_INLINE T warp_reduce(T value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = value + shuffle(value, get_lane_index() ^ distance);
  }
  return value;
}

// Storage for one value of any type that is scanned or reduced.
struct alignas(16) ValueStorage {
  unsigned char bytes[64];

  template <class T>
  SURVEXT_INLINE T& as() {
    static_assert(sizeof(T) <= sizeof(ValueStorage));
    return *reinterpret_cast<T*>(bytes);
  }
};

// Scans one value per warp across the block. `storage` is in shared memory.
template <class T, int kWarpCount>
SURVEXT_INLINE ScanResult<T> block_exclusive_scan(const T& warp_value,
                                                  ValueStorage (&storage)[kWarpCount]) {
  if (get_lane_index() == 0) storage[get_warp_index()].template as<T>() = warp_value;
  __syncthreads();
  const T value = get_lane_index() < kWarpCount ? storage[get_lane_index()].template as<T>() : T{};
  __syncthreads();
  const ScanResult<T> scan = warp_exclusive_scan(value);
  return {shuffle(scan.exclusive_prefix, get_warp_index()), scan.total};
}

}  // namespace survext::SURVEXT_TARGET
