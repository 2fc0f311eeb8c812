// The views of one problem of a batch (see Device::run_batch): its column of the labels, and its
// element of an array of layouts.
#pragma once

#include "core/views.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

SURVEXT_HOST_DEVICE bool is_present(const MatrixView& matrix) {
  return matrix.dtype != Dtype::none;
}

// For a field of OutcomeColumns. An omitted field is shared.
SURVEXT_HOST_DEVICE bool is_shared(const MatrixView& matrix) { return matrix.column_count == 1; }

SURVEXT_HOST_DEVICE Outcomes get_column(const OutcomeColumns& outcomes, int64_t column) {
  return {outcomes.row_count,
          get_column(outcomes.event, column),
          get_column(outcomes.time, column),
          get_column(outcomes.start, column),
          outcomes.strata,
          get_column(outcomes.weight, column)};
}

// Returns `matrix`, or a copy whose columns the device reads faster.
template <class Device>
MatrixView gather_columns(const Device& device, const MatrixView& matrix) {
  const MatrixView columns = device.allocate_columns(matrix);
  device.copy_columns(matrix, columns);
  return columns;
}

template <class Layout, class... Shape>
SURVEXT_HOST_DEVICE Layout view_layout_at(const BlockArray& blocks, int64_t index, Shape... shape) {
  Arena arena(static_cast<char*>(blocks.data) + index * blocks.stride_bytes);
  return Layout(arena, shape...);
}

// The arrays of a small block are too short for a CPU's own prefetcher, so the stage of one problem
// requests the block of the next.
SURVEXT_INLINE void prefetch_next_block(const BlockArray& blocks, int64_t index, int64_t count) {
  if (blocks.stride_bytes > (16 << 10) || index + 1 == count) return;
  const char* const block = static_cast<char*>(blocks.data) + (index + 1) * blocks.stride_bytes;
  for (int64_t offset = 0; offset < blocks.stride_bytes; offset += 64) prefetch(block + offset);
}

// Precedes the use of caller-owned `blocks` as `count` layouts.
template <class Layout, class Device, class... Shape>
void prepare_layouts(const Device& device, const BlockArray& blocks, int64_t count,
                     Shape... shape) {
  const int64_t bytes = (count - 1) * blocks.stride_bytes + get_workspace_bytes<Layout>(shape...);
  device.advise_huge_pages(blocks.data, bytes);
  device.poison_until_exit(blocks.data, bytes);
}

// Returns uninitialized scratch for `count` layouts, which share no cache line.
template <class Layout, class Device, class... Shape>
BlockArray allocate_layouts(const Device& device, int64_t count, Shape... shape) {
  const int64_t stride_bytes = (ceil_div(get_workspace_bytes<Layout>(shape...), 128) + 1) * 128;
  void* const data = device.allocate(count * stride_bytes);
  device.poison_until_exit(data, count * stride_bytes);
  return {data, stride_bytes};
}

}  // namespace survext::SURVEXT_TARGET
