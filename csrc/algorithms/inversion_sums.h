// For each item of a sequence, sums the weights of the earlier items that have a greater key. This
// is weighted dominance counting in two dimensions, with one scan for each bit of the keys.
//
// The bits are taken from the highest down. Before each level, the items whose keys agree in all
// higher bits are consecutive and in their original order: a segment. Within a segment, an item
// whose bit is 0 has a smaller key than each item whose bit is 1, so it adds a segmented prefix sum
// of their weights. The same scan partitions the items stably by the bit, as in a wavelet matrix,
// which forms the segments of the next level. Nothing is subtracted, and there are no atomics.
#pragma once

#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

class InversionSums {
 public:
  SURVEXT_HOST_DEVICE InversionSums(Arena& arena, int64_t capacity)
      : capacity_(capacity),
        items_(arena.allocate<Item>(2 * capacity)),
        sums_(arena.allocate<double>(2 * capacity)) {}

  // Returns 2 * capacity words that set_item does not write, and that `compute` overwrites.
  SURVEXT_INLINE uint64_t* get_scratch() const {
    return reinterpret_cast<uint64_t*>(items_ + capacity_);
  }

  SURVEXT_INLINE void set_item(uint32_t index, uint32_t key, double weight) const {
    items_[index] = {key, index, weight};
    sums_[index] = 0;
  }

  // Returns the sums, indexed as in set_item. The keys must be less than 2^bit_count.
  template <class Executor>
  SURVEXT_INLINE const double* compute(Executor& executor, uint32_t count, int bit_count) const {
    Level level{items_, sums_, count, count};
    for (int bit = bit_count - 1; bit >= 0; --bit) {
      Level next = get_other_buffers(level);
      const LevelSum total = executor.template scan<LevelSum>(
          count,
          [=](int64_t i) {
            const Item item = level.items[level.get_offset(i)];
            const uint32_t previous_key = level.items[level.get_offset(i - (i > 0))].key;
            const bool is_one = item.key >> bit & 1;
            return LevelSum{is_one ? item.weight : 0, !is_one,
                            (item.key ^ previous_key) >> bit > 1};
          },
          [=](int64_t i, const LevelSum& prefix, const LevelSum& value) {
            const uint32_t source = level.get_offset(i);
            const Item item = level.items[source];
            const double sum = level.sums[source];
            const bool is_zero = value.zero_count;
            const uint32_t one_count = i - prefix.zero_count;
            const uint32_t destination = is_zero ? prefix.zero_count : count - 1 - one_count;
            next.items[destination] = item;
            next.sums[destination] = sum + (is_zero && !value.restart ? prefix.one_weight : 0);
          });
      next.zero_count = total.zero_count;
      level = next;
    }
    double* const results = get_other_buffers(level).sums;
    executor.parallel_for(count, [=](int64_t i) { results[level.items[i].index] = level.sums[i]; });
    return results;
  }

 private:
  struct alignas(16) Item {
    uint32_t key, index;
    double weight;
  };

  // A scan learns the number of zeros only when it ends. So it stores the items whose bit is 0 from
  // the front of the buffers, and the others from the back, in reverse.
  struct Level {
    Item* items;
    double* sums;
    uint32_t count, zero_count;

    SURVEXT_INLINE uint32_t get_offset(uint32_t i) const {
      return i < zero_count ? i : count - 1 - (i - zero_count);
    }
  };

  // `one_weight` restarts at each segment, and `zero_count` does not.
  struct LevelSum {
    double one_weight = 0;
    uint32_t zero_count = 0, restart = 0;

    SURVEXT_INLINE LevelSum operator+(const LevelSum& later) const {
      return {later.restart ? later.one_weight : one_weight + later.one_weight,
              zero_count + later.zero_count, restart | later.restart};
    }
  };

  SURVEXT_INLINE Level get_other_buffers(const Level& level) const {
    const int64_t offset = level.items == items_ ? capacity_ : 0;
    return {items_ + offset, sums_ + offset, level.count, 0};
  }

  int64_t capacity_;
  Item* items_;   // (2, capacity)
  double* sums_;  // (2, capacity)
};

}  // namespace survext::SURVEXT_TARGET
