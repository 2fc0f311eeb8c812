// Sorts rows by a risk score of any dtype, for the concordance and the ROC curves.
//
// A radix sort orders the scores rounded to float32, and a comparison sort then orders those that
// rounded to the same value. A rank is an index into the sorted rows, so equal scores have
// consecutive ranks. Rows whose score is NaN have no rank.
#pragma once

#include <algorithm>

#include "backends/cpu/radix_sort.h"
#include "core/views.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

class ScoreOrder {
 public:
  ScoreOrder(Arena& arena, int64_t row_count)
      : keys_(arena.allocate<uint64_t>(row_count)),
        alternate_buffer_(arena.allocate<uint64_t>(row_count)) {}

  // Sorts in ascending order, and returns the number of ranks. Returns -1 instead if a row with
  // is_used(row) has a NaN score.
  template <class IsUsed>
  int64_t sort(const VectorView& scores, int64_t row_count, int thread_count, IsUsed is_used) {
    int64_t count = 0;
    bool are_keys_exact = true;
    for (int64_t row = 0; row < row_count; ++row) {
      prefetch(scores, min(row + 2 * kPrefetchDistance, row_count - 1));
      const double score = read(scores, row);
      const float rounded = score;
      if (score != score) {
        if (is_used(row)) return -1;
        continue;
      }
      are_keys_exact &= rounded == score;
      keys_[count++] = uint64_t{encode_score(rounded)} << 32 | row;
    }
    if (radix_sort(keys_, alternate_buffer_, count, 32, 32, thread_count) != keys_) {
      std::swap(keys_, alternate_buffer_);
    }
    scores_ = scores;
    are_keys_exact_ = are_keys_exact;
    if (!are_keys_exact) sort_equal_keys(count);
    return count;
  }

  int32_t get_row(int64_t rank) const { return static_cast<uint32_t>(keys_[rank]); }

  // Whether the two scores differ by more than `tolerance`. Equal infinities do not.
  bool exceeds_tolerance(int64_t lower_rank, int64_t higher_rank, double tolerance) const {
    return get_score(higher_rank) - get_score(lower_rank) > tolerance;
  }

 private:
  // An unsigned integer with the order of the floats.
  static uint32_t encode_score(float score) {
    const uint32_t bits = bit_cast<uint32_t>(score);
    return bits ^ (bits >> 31 ? ~0u : 1u << 31);
  }

  double get_score(int64_t rank) const {
    if (!are_keys_exact_) return read(scores_, get_row(rank));
    const uint32_t code = keys_[rank] >> 32;
    return bit_cast<float>(code ^ (code >> 31 ? 1u << 31 : ~0u));
  }

  void sort_equal_keys(int64_t count) {
    const auto has_lower_score = [this](uint64_t a, uint64_t b) {
      return read(scores_, static_cast<uint32_t>(a)) < read(scores_, static_cast<uint32_t>(b));
    };
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && (keys_[begin] ^ keys_[end]) >> 32 == 0) ++end;
      if (end - begin > 1) std::sort(keys_ + begin, keys_ + end, has_lower_score);
    }
  }

  uint64_t *keys_, *alternate_buffer_;  // A key is an encoded score above a row.
  VectorView scores_{};
  bool are_keys_exact_ = true;
};

}  // namespace survext::SURVEXT_TARGET
