// Weights at the indices 0 to n - 1, with point updates and prefix sums in O(log n) and without
// branches: a Fenwick tree with 16 children for each node.
//
// Each level is one base-16 digit of the index. A node stores, for each child, the sum of the
// children before it. So a prefix sum reads one number at each level, and an update writes one
// node.
#pragma once

#include "backends/cpu/simd.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

class PrefixTree {
 public:
  PrefixTree(Arena& arena, int64_t size)
      : size_(size), level_count_(ceil_div(bit_width(size), kDigitBits)) {
    for (int level = 0; level < level_count_; ++level) {
      const int64_t level_size = ((size >> kDigitBits * level) | (kChildCount - 1)) + 1;
      level_offsets_[level + 1] = level_offsets_[level] + level_size;
    }
    sums_ = arena.allocate<double>(level_offsets_[level_count_]);
  }

  void clear() { memset(sums_, 0, level_offsets_[level_count_] * sizeof(double)); }

  // Clears only the nodes that `add` writes for `index`.
  void clear_path(int32_t index) {
    for (int level = 0; level < level_count_; ++level, index >>= kDigitBits) {
      memset(get_node(level, index), 0, kChildCount * sizeof(double));
    }
  }

  void add(int32_t index, double weight) {
    for (int level = 0; level < level_count_; ++level, index >>= kDigitBits) {
      double* node = get_node(level, index);
      const double* is_later_child = kStepFunction + (kChildCount - 1) - index % kChildCount;
      SURVEXT_UNROLL
      for (int i = 0; i < kChildCount; i += kLanes<double>) {
        store(node + i, load(node + i) + load(is_later_child + i) * weight);
      }
    }
  }

  // The sum of the weights at the indices below `index`, which is at most n.
  double sum_before(int32_t index) const {
    double sum = 0;
    for (int level = 0; level < level_count_; ++level, index >>= kDigitBits) {
      sum += sums_[level_offsets_[level] + index];
    }
    return sum;
  }

  double sum_all() const { return sum_before(size_); }

  void prefetch_leaf(int32_t index) const {
    prefetch(get_node(0, index));
    prefetch(get_node(0, index) + kChildCount / 2);
  }

 private:
  static constexpr int kDigitBits = 4, kChildCount = 1 << kDigitBits;
  static constexpr double kStepFunction[2 * kChildCount] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                                                            0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1,
                                                            1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  double* get_node(int level, int32_t index) const {
    return sums_ + level_offsets_[level] + (index & -kChildCount);
  }

  int32_t size_;
  int level_count_;
  int64_t level_offsets_[32 / kDigitBits + 1] = {};
  double* sums_;
};

}  // namespace survext::SURVEXT_TARGET
