// An exclusive prefix sum that restarts from zero at marked items, built on Executor::scan.
#pragma once

#include "core/platform.h"

namespace survext::SURVEXT_TARGET {

// An item, or the sum of consecutive items since the last restart among them. An item with
// `restart` set is the first of its segment.
template <class T>
struct Segmented {
  T sum{};
  int32_t restart = 0;
};

template <class T>
SURVEXT_INLINE Segmented<T> operator+(const Segmented<T>& a, const Segmented<T>& b) {
  return {b.restart ? b.sum : a.sum + b.sum, a.restart | b.restart};
}

// `load(i)` returns a Segmented<T>. Calls `store(i, prefix, value)` for each i < count, where
// `value` is item i and `prefix` is the sum of the earlier items in its segment.
template <class T, class Executor, class Load, class Store>
SURVEXT_INLINE void segmented_exclusive_scan(Executor& executor, int64_t count, Load load,
                                             Store store) {
  executor.template scan<Segmented<T>>(
      count, load, [=](int64_t i, const Segmented<T>& prefix, const Segmented<T>& value) {
        store(i, value.restart ? T{} : prefix.sum, value.sum);
      });
}

}  // namespace survext::SURVEXT_TARGET
