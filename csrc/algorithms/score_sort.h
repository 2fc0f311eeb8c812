// Sorts rows by a risk score of any dtype on an executor, and finds the ranges of tied scores.
//
// A rank is an index into the sorted rows. The sort is stable and ascending, and NaN scores come
// last. A sort key holds 32 bits of the score above the row, so a score that float32 cannot hold is
// sorted in two rounds: by the low half of its float64 bits, and then by the high half.
#pragma once

#include "core/views.h"

namespace survext::SURVEXT_TARGET {

struct SortedScores {
  uint64_t* keys;         // Indexed by rank. The low 32 bits are the row.
  uint64_t* free_buffer;  // The sort's other buffer.
  int32_t count;          // The number of scores that are not NaN.

  SURVEXT_INLINE int32_t get_row(int64_t rank) const { return static_cast<uint32_t>(keys[rank]); }
};

// An unsigned integer with the order of the scores. With `is_narrow`, only its high half is set.
SURVEXT_INLINE uint64_t encode_score(double score, bool is_narrow) {
  if (score != score) return ~uint64_t{0};
  const uint64_t bits = is_narrow ? uint64_t{bit_cast<uint32_t>(static_cast<float>(score))} << 32
                                  : bit_cast<uint64_t>(score);
  return bits ^ (bits >> 63 ? ~uint64_t{0} : uint64_t{1} << 63);
}

// `keys` and `alternate_buffer` each have `row_count` elements.
template <class Executor>
SURVEXT_INLINE SortedScores sort_by_score(Executor& executor, const VectorView scores,
                                          int64_t row_count, uint64_t* keys,
                                          uint64_t* alternate_buffer) {
  const bool is_narrow = get_element_size(scores.dtype) < 4 || scores.dtype == Dtype::float32;
  const int first_shift = is_narrow ? 32 : 0;
  int32_t count = 0;
  for (int shift = first_shift; shift < 64; shift += 32) {
    count = executor.template reduce<int32_t>(row_count, [=](int64_t rank) {
      const uint32_t row = shift == first_shift ? rank : keys[rank];
      const double score = read(scores, row);
      keys[rank] = encode_score(score, is_narrow) >> shift << 32 | row;
      return int32_t{score == score};
    });
    uint64_t* const sorted_keys = executor.sort(keys, alternate_buffer, row_count, 32, 32);
    if (sorted_keys != keys) alternate_buffer = keys;
    keys = sorted_keys;
  }
  return {keys, alternate_buffer, count};
}

// Returns the length of the longest prefix of [0, limit) on which `predicate` is true, in a time
// that is logarithmic in that length. `predicate` must be false for every later index.
template <class Predicate>
SURVEXT_INLINE int32_t count_leading_matches(int32_t limit, Predicate predicate) {
  int64_t count = 0, step = 1;
  for (; count + step <= limit && predicate(count + step - 1); step *= 2) count += step;
  for (step /= 2; step > 0; step /= 2) {
    if (count + step <= limit && predicate(count + step - 1)) count += step;
  }
  return count;
}

// Equal infinities do not differ.
SURVEXT_INLINE bool exceeds_tolerance(double lower_score, double higher_score, double tolerance) {
  return higher_score - lower_score > tolerance;
}

struct TiedRanks {
  int32_t begin, end;
};

// Returns the ranks whose scores differ from that of `rank` by at most `tolerance`.
SURVEXT_INLINE TiedRanks find_tied_ranks(const double* sorted_scores, int32_t count, int32_t rank,
                                         double tolerance) {
  const double score = sorted_scores[rank];
  const int32_t lower_count = count_leading_matches(rank, [=](int64_t i) {
    return !exceeds_tolerance(sorted_scores[rank - 1 - i], score, tolerance);
  });
  const int32_t higher_count = count_leading_matches(count - 1 - rank, [=](int64_t i) {
    return !exceeds_tolerance(score, sorted_scores[rank + 1 + i], tolerance);
  });
  return {rank - lower_count, rank + 1 + higher_count};
}

}  // namespace survext::SURVEXT_TARGET
