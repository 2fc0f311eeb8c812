// Function attributes and memory hints, which differ between host and device code.
//
// All kernel code is compiled once for each backend, inside the namespace SURVEXT_TARGET (baseline,
// avx2, avx512 or cuda). The linker therefore cannot substitute one instruction set's copy of an
// inline function for another's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/types.h"

// SURVEXT_INLINE        code that runs on the backend's device; always inlined
// SURVEXT_COLD          the same, but rarely executed, so a CPU does not inline it
// SURVEXT_HOST_DEVICE   code that CUDA's host side calls as well
#ifdef __CUDACC__
#define SURVEXT_INLINE __device__ __forceinline__
#define SURVEXT_COLD __device__ __forceinline__
#define SURVEXT_HOST_DEVICE __host__ __device__ __forceinline__
#define SURVEXT_UNROLL _Pragma("unroll")
#elif defined(SURVEXT_SANITIZED)  // Instrumenting fully inlined code would take minutes.
#define SURVEXT_INLINE inline
#define SURVEXT_COLD inline
#define SURVEXT_HOST_DEVICE inline
#define SURVEXT_UNROLL
#else
#define SURVEXT_INLINE inline __attribute__((always_inline))
#define SURVEXT_COLD inline __attribute__((noinline, cold))
#define SURVEXT_HOST_DEVICE SURVEXT_INLINE
#define SURVEXT_UNROLL _Pragma("GCC unroll 16")
#endif

#define SURVEXT_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)

namespace survext::SURVEXT_TARGET {

template <class To, class From>
SURVEXT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// A loop with random accesses prefetches the address that it will need this many iterations later,
// because a CPU overlaps too few cache misses by itself. On CUDA, prefetching does nothing.
constexpr int kPrefetchDistance = 128;

SURVEXT_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifndef __CUDACC__
  __builtin_prefetch(address);
  asm volatile("");  // GCC deletes calls of a function that does nothing but prefetch.
#endif
}

// Requests the cache line in exclusive state, for lines that other threads also write.
SURVEXT_INLINE void prefetch_to_write([[maybe_unused]] void* address) {
#ifndef __CUDACC__
  __builtin_prefetch(address, 1);
  asm volatile("");
#endif
}

// `if (condition) *address = value`, without a branch that a CPU would mispredict.
template <class T>
SURVEXT_INLINE void store_if(bool condition, T* address, const T& value) {
#ifdef __CUDACC__
  if (condition) *address = value;
#else
  T discarded;
  asm("" : "+r"(address));  // Otherwise the compiler puts the address arithmetic behind a branch.
  address = __builtin_expect_with_probability(condition, true, 0.5) ? address : &discarded;
  asm("" : "+r"(address));
  *address = value;
#endif
}

}  // namespace survext::SURVEXT_TARGET
