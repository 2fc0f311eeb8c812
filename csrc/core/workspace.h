// Divides caller-owned memory into typed arrays. Kernels never allocate device memory themselves.
//
// A layout is a struct whose constructor allocates its arrays from an Arena. The same constructor
// computes the layout's size and, given memory, its pointers, so each size is written once.
//
// Under AddressSanitizer the gaps between the arrays are poisoned until the entry point returns, so
// an overrun is reported although all the arrays share one allocation.
#pragma once

#ifdef SURVEXT_SANITIZED
#include <sanitizer/asan_interface.h>

#include <vector>
#endif

#include "core/math.h"

namespace survext::SURVEXT_TARGET {

SURVEXT_HOST_DEVICE void poison_memory([[maybe_unused]] const void* address,
                                       [[maybe_unused]] int64_t bytes) {
#ifdef SURVEXT_SANITIZED
  ASAN_POISON_MEMORY_REGION(address, bytes);
#endif
}

SURVEXT_HOST_DEVICE void unpoison_memory([[maybe_unused]] const void* address,
                                         [[maybe_unused]] int64_t bytes) {
#ifdef SURVEXT_SANITIZED
  ASAN_UNPOISON_MEMORY_REGION(address, bytes);
#endif
}

// Ends the process, or the CUDA kernel, in every build. Only a bug can make `condition` false.
SURVEXT_HOST_DEVICE void trap_unless(bool condition) {
#ifdef __CUDA_ARCH__
  if (!condition) __trap();
#else
  if (!condition) __builtin_trap();
#endif
}

// An array and its length. It converts to T*, through which it is indexed.
template <class T>
struct Span {
  T* data;
  int64_t size;

  SURVEXT_HOST_DEVICE operator T*() const { return data; }

  SURVEXT_HOST_DEVICE Span subspan(int64_t offset, int64_t count) const {
    trap_unless(offset >= 0 && count >= 0 && offset + count <= size);
    return {data + offset, count};
  }

  // Views the memory as `count` elements of type U, and traps if they do not fit. The bytes after
  // them are poisoned, so earlier views of this span must no longer be used.
  template <class U>
  SURVEXT_HOST_DEVICE Span<U> reuse_as(int64_t count) const {
    static_assert(alignof(U) <= alignof(T));
    const int64_t capacity = size * sizeof(T), bytes = count * sizeof(U);
    trap_unless(count >= 0 && bytes <= capacity);
    unpoison_memory(data, bytes);
    poison_memory(reinterpret_cast<const char*>(data) + bytes, capacity - bytes);
    return {reinterpret_cast<U*>(data), count};
  }
};

// A bump allocator. With a null base it only counts bytes.
class Arena {
 public:
  SURVEXT_HOST_DEVICE explicit Arena(void* base = nullptr)
      : base_(reinterpret_cast<uintptr_t>(base)) {}

  // Every array is charged the maximum padding, which keeps a layout's size linear in its counts.
  // Offsets do not depend on the base, so a layout can be copied to any 8-byte boundary.
  template <class T>
  SURVEXT_HOST_DEVICE Span<T> allocate(int64_t count) {
    T* const data = reinterpret_cast<T*>(base_ + ceil_div(bytes_, kAlignment) * kAlignment);
    bytes_ += count * sizeof(T) + kAlignment;
    if (base_ != 0) unpoison_memory(data, count * sizeof(T));
    return {data, count};
  }

  int64_t get_bytes() const { return bytes_; }

 private:
  static constexpr int64_t kAlignment = 64;
  uintptr_t base_;
  int64_t bytes_ = 0;
};

// `shape` is the arguments of Layout's constructor after the Arena.
template <class Layout, class... Shape>
int64_t get_workspace_bytes(Shape... shape) {
  Arena arena;
  static_cast<void>(Layout(arena, shape...));
  return arena.get_bytes();
}

// The base of each Device. It unpoisons the memory of its layouts when the entry point returns.
class PoisonScope {
#ifdef SURVEXT_SANITIZED
 public:
  PoisonScope() = default;
  PoisonScope(const PoisonScope&) = delete;

  ~PoisonScope() {
    for (const Span<char>& region : regions_) unpoison_memory(region.data, region.size);
  }

  void poison_until_exit(void* memory, int64_t bytes) const {
    regions_.push_back({static_cast<char*>(memory), bytes});
    poison_memory(memory, bytes);
  }

 private:
  mutable std::vector<Span<char>> regions_;
#else
 public:
  void poison_until_exit(void*, int64_t) const {}
#endif
};

// Places a layout on `memory`, which has get_workspace_bytes<Layout>(shape...) bytes.
template <class Layout, class... Shape>
Layout view_layout(const PoisonScope& device, void* memory, Shape... shape) {
  device.poison_until_exit(memory, get_workspace_bytes<Layout>(shape...));
  Arena arena(memory);
  return Layout(arena, shape...);
}

// These two return uninitialized scratch memory, which is valid until the entry point returns.
template <class Layout, class Device, class... Shape>
Layout allocate_workspace(const Device& device, Shape... shape) {
  void* const memory = device.allocate(get_workspace_bytes<Layout>(shape...));
  return view_layout<Layout>(device, memory, shape...);
}

template <class T, class Device>
Span<T> allocate_array(const Device& device, int64_t count) {
  struct Layout : Span<T> {
    Layout(Arena& arena, int64_t length) : Span<T>(arena.allocate<T>(length)) {}
  };
  return allocate_workspace<Layout>(device, count);
}

}  // namespace survext::SURVEXT_TARGET
