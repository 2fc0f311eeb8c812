#include "binding/block_cache.h"

#include <pybind11/critical_section.h>

#include <list>

namespace survext::binding {
namespace {

constexpr int64_t kMaxCachedBytes = int64_t{1} << 28;
constexpr int64_t kMaxOversize = 4;  // A block serves requests down to this fraction of its size.

struct Block {
  Allocation allocation;  // From torch, so that its profiler counts the memory.
  int64_t bytes;
};

using BlockList = std::list<Block>;

// Without a GIL, a critical section on this object protects the cached blocks. Python suspends the
// section wherever it would release the GIL, which includes a fork.
py::handle cache_lock;

// The unused blocks, oldest first. The GIL protects the list, so no lock is held across a fork.
// Destroying a tensor can release the GIL, so blocks are moved to a local list to be destroyed.
BlockList& get_cached_blocks() {
  static auto* const blocks = new BlockList;  // Never destroyed: that would outlive Python.
  return *blocks;
}

int64_t get_cached_bytes() {
  const py::scoped_critical_section lock(cache_lock);
  int64_t bytes = 0;
  for (const Block& block : get_cached_blocks()) bytes += block.bytes;
  return bytes;
}

// Returns a list of one block of at least `bytes`.
BlockList acquire_block(py::handle device, int64_t bytes) {
  const py::scoped_critical_section lock(cache_lock);
  BlockList &cached = get_cached_blocks(), acquired, evicted;
  auto best = cached.end();
  for (auto block = cached.begin(); block != cached.end(); ++block) {
    const bool fits = bytes <= block->bytes && block->bytes <= kMaxOversize * bytes;
    if (fits && (best == cached.end() || block->bytes < best->bytes)) best = block;
  }
  if (best != cached.end()) {
    acquired.splice(acquired.end(), cached, best);
    return acquired;
  }
  // The new block can serve the requests of slightly smaller ones, which are freed first.
  for (auto next = cached.begin(); next != cached.end();) {
    const auto block = next++;
    if (block->bytes < bytes && bytes <= kMaxOversize * block->bytes) {
      evicted.splice(evicted.end(), cached, block);
    }
  }
  evicted.clear();
  // The margin lets batches of slightly different sizes share a block. Untouched pages are free.
  const int64_t int64_count = (bytes + bytes / 64) / 8;
  acquired.push_back({allocate_tensor(device, int64_count, Dtype::int64), 8 * int64_count});
  return acquired;
}

// The use of a block by one tensor, whose storage holds the only reference to this object.
class BlockLease {
 public:
  BlockLease(BlockList block, int64_t bytes) : block_(std::move(block)), bytes_(bytes) {}
  BlockLease(BlockLease&&) = default;

  ~BlockLease() {
    const py::scoped_critical_section lock(cache_lock);
    BlockList &cached = get_cached_blocks(), evicted;
    cached.splice(cached.end(), block_);
    while (get_cached_bytes() > kMaxCachedBytes) {
      evicted.splice(evicted.end(), cached, cached.begin());
    }
  }

  uint8_t* data() const { return static_cast<uint8_t*>(block_.front().allocation.data); }
  py::buffer_info get_buffer() const { return py::buffer_info(data(), bytes_); }

 private:
  BlockList block_;
  int64_t bytes_;
};

}  // namespace

Allocation allocate_cpu_tensor(py::handle device, int64_t size, Dtype dtype) {
  const int64_t bytes = size * get_item_bytes(dtype);
  if (bytes < kMinBlockBytes || bytes + bytes / 8 > kMaxCachedBytes) {
    return allocate_tensor(device, size, dtype);
  }
  BlockLease lease(acquire_block(device, bytes), bytes);
  void* const data = lease.data();
  const py::object from_buffer = py::module_::import("torch").attr("frombuffer");
  return {from_buffer(py::cast(std::move(lease)), py::arg("dtype") = get_torch_dtype(dtype)), data};
}

void bind_block_cache(py::module_& module) {
  cache_lock = py::list().release();
  py::class_<BlockLease>(module, "_BlockLease", py::buffer_protocol(), py::module_local())
      .def_buffer(&BlockLease::get_buffer);
  module.attr("MIN_CACHED_BLOCK_BYTES") = kMinBlockBytes;
  module.attr("MAX_CACHED_BYTES") = kMaxCachedBytes;
  module.def("get_cached_bytes", get_cached_bytes);
  module.def("release_cached_blocks", [] {
    const py::scoped_critical_section lock(cache_lock);
    BlockList().swap(get_cached_blocks());
  });
}

}  // namespace survext::binding
