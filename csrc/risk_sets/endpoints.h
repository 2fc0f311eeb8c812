// Validates the rows and encodes their endpoints for sorting.
//
// Each row has an exit at `time` and, if `start` is present, an entry at `start`. The sort order is
// stratum, then time, then events before censorings and entries, then entries before exits, then
// row. A row is therefore at risk for exactly the events between its entry and its exit, and for
// those tied with its own event.
//
// A row is masked if its weight is 0, if start == time, or if it is invalid. Its endpoints sort as
// non-events at time 0 of the first stratum, and its other values are ignored.
#pragma once

#include "core/loss_reduction.h"
#include "core/outcomes.h"
#include "core/workspace.h"

namespace survext::SURVEXT_TARGET {

// An endpoint is the uint32 row * 4 + kind.
enum EndpointKind : uint32_t { kEvent, kCensored, kEntry, kMasked };

SURVEXT_INLINE int64_t get_endpoint_row(uint32_t endpoint) { return endpoint >> 2; }
SURVEXT_INLINE uint32_t get_endpoint_kind(uint32_t endpoint) { return endpoint & 3; }

SURVEXT_HOST_DEVICE int64_t get_endpoint_count(int64_t row_count, bool has_start) {
  return has_start ? 2 * row_count : row_count;
}

// Each array has one element for each endpoint: all the entries in row order, then all the exits.
struct SortScratch {
  Span<uint64_t> time_codes;  // 2 * encode_time(time), plus 1 unless the endpoint is an event
  Span<uint64_t> keys;        // The endpoint. A sort adds its key in the bits above.
  Span<uint64_t> alternate_buffer;

  SURVEXT_HOST_DEVICE SortScratch(Arena& arena, int64_t endpoint_count)
      : time_codes(arena.allocate<uint64_t>(endpoint_count)),
        keys(arena.allocate<uint64_t>(endpoint_count)),
        alternate_buffer(arena.allocate<uint64_t>(endpoint_count)) {}
};

// An integer with the order of the positive times. Times <= 0 have the code 0.
SURVEXT_INLINE uint64_t encode_time(ExactTime time, bool has_integer_times) {
  if (!has_integer_times) return max<int64_t>(bit_cast<int64_t>(time.high), 0);
  return max<int64_t>(static_cast<int64_t>(time.high) + static_cast<int64_t>(time.low), 0);
}

SURVEXT_INLINE bool is_int64_value(double x) { return fabs(x) < 0x1p63 && x == rint(x); }

// An unsigned integer with the order of the strata.
SURVEXT_INLINE uint64_t encode_stratum(const VectorView& strata, int64_t row) {
  constexpr uint64_t kSignBit = uint64_t{1} << 63;
  if (is_integer(strata.dtype)) return read_integer(strata, row) ^ kSignBit;
  const double stratum = read(strata, row);
  return (is_int64_value(stratum) ? static_cast<int64_t>(stratum) : 0) ^ kSignBit;
}

// The range of the codes, which tells the sort which bits are constant, and the rows' Status bits.
struct CodeRange {
  uint64_t min_time_minus_one = ~uint64_t{0};  // A code of 0 wraps around, and so is ignored.
  uint64_t max_time = 0;
  uint64_t time_bits_union = 0;  // The bitwise OR of the codes.
  uint64_t min_stratum = ~uint64_t{0}, max_stratum = 0;
  int64_t status = 0;
};

SURVEXT_INLINE CodeRange operator+(const CodeRange& a, const CodeRange& b) {
  return {min(a.min_time_minus_one, b.min_time_minus_one),
          max(a.max_time, b.max_time),
          a.time_bits_union | b.time_bits_union,
          min(a.min_stratum, b.min_stratum),
          max(a.max_stratum, b.max_stratum),
          a.status | b.status};
}

// The matrix kernels flush a hazard below exp(-86) of its column's maximum to zero before they
// weight it. Within these limits, such a hazard is negligible after weighting too.
constexpr double kMinWeight = 1e-20, kMaxWeight = 1e10;

// Returns the row's Status bits, after the rules that only the risk sets need.
SURVEXT_INLINE int32_t check_risk_set_row(const Outcomes& outcomes, const Outcome& outcome,
                                          int64_t row) {
  const bool is_weight_in_range = (outcome.weight >= kMinWeight) & (outcome.weight <= kMaxWeight);
  int32_t status =
      outcome.status | flag_if(!is_weight_in_range & (outcome.weight > 0), kWeightOutOfRange);
  if (is_present(outcomes.strata) && !is_integer(outcomes.strata.dtype)) {
    status |= flag_if(!is_int64_value(read(outcomes.strata, row)), kInvalidStrata);
  }
  // If only one of `start` and `time` has an integer dtype, both are sorted as doubles.
  const bool has_integer_time = is_integer(outcomes.time.dtype);
  if (is_present(outcomes.start) && has_integer_time != is_integer(outcomes.start.dtype)) {
    const double integer_value = has_integer_time ? outcome.time.high : outcome.start.high;
    status |= flag_if(fabs(integer_value) >= 0x1p53, kInexactTime);
  }
  return status * (outcome.weight != 0);
}

// Writes one row's elements of `time_codes` and `keys`.
SURVEXT_INLINE CodeRange encode_row(const Outcomes& outcomes, const SortScratch& scratch,
                                    int64_t row) {
  const bool has_start = is_present(outcomes.start);
  const bool has_integer_times =
      is_integer(outcomes.time.dtype) && (!has_start || is_integer(outcomes.start.dtype));
  const Outcome outcome = read_outcome(outcomes, row);
  const int32_t status = check_risk_set_row(outcomes, outcome, row);
  const bool is_masked =
      (status != 0) | (outcome.weight == 0) | (has_start & (outcome.time - outcome.start == 0));
  const uint64_t unless_masked = uint64_t{is_masked} - 1;

  CodeRange range;
  range.status = status;
  const auto encode = [&](int64_t index, ExactTime time, uint32_t kind, bool follows_events) {
    const uint64_t code = encode_time(time, has_integer_times) & unless_masked;
    scratch.time_codes[index] = code << 1 | follows_events;
    scratch.keys[index] = row << 2 | kind | is_masked * kMasked;
    range.min_time_minus_one = min(range.min_time_minus_one, code - 1);
    range.max_time = max(range.max_time, code);
    range.time_bits_union |= code;
  };
  // An entry before time 0 gets the code of an event at 0. The stable sort keeps it before those.
  if (has_start) encode(row, outcome.start, kEntry, is_masked | (outcome.start.high >= 0));
  encode(has_start ? outcomes.row_count + row : row, outcome.time, kCensored - outcome.event,
         is_masked | !outcome.event);
  if (is_present(outcomes.strata)) {
    const uint64_t stratum = encode_stratum(outcomes.strata, row);
    range.min_stratum = stratum | ~unless_masked;
    range.max_stratum = stratum & unless_masked;
  }
  return range;
}

// Encodes every row. The returned status includes kInvalid.
template <bool kAllowsStartAndWeight, class Executor>
SURVEXT_INLINE CodeRange encode_endpoints(Executor& executor, const Outcomes& outcomes,
                                          const SortScratch& scratch) {
  CodeRange range;
  const auto encode_rows = [&](auto dtypes) {
    range = executor.template reduce<CodeRange>(outcomes.row_count, [=](int64_t row) {
      return encode_row(decltype(dtypes)::specialize(outcomes), scratch, row);
    });
    range.status = finalize_status(range.status);
  };
  if constexpr (Executor::kHasFastPaths) {
    if (executor.is_enabled(kStaticOutcomeDtypes) && has_common_dtypes(outcomes)) {
      dispatch_outcome_dtypes<kAllowsStartAndWeight>(outcomes, encode_rows);
      return range;
    }
  }
  encode_rows(DynamicOutcomeDtypes{});
  return range;
}

// Computes sort keys from the codes, without the bits that are the same in every endpoint. From the
// highest bit down, a key is the stratum field and the time field, whose lowest bit is 0 for an
// event. It can be longer than 64 bits.
class SortKey {
 public:
  SURVEXT_INLINE SortKey(const CodeRange& range, const Outcomes& outcomes,
                         const uint64_t* time_codes)
      : strata_(outcomes.strata),
        time_codes_(time_codes),
        first_exit_(is_present(outcomes.start) ? outcomes.row_count : 0),
        min_stratum_(range.min_stratum) {
    const uint64_t lowest_bit = range.time_bits_union & (0 - range.time_bits_union);
    shift_ = max(bit_width(lowest_bit) - 1, 0);
    time_origin_ = range.min_time_minus_one + 1 - lowest_bit;  // Leaves the field 0 for time 0.
    time_bit_count_ = bit_width((range.max_time - time_origin_) >> shift_) + 1;
    stratum_bit_count_ =
        range.max_stratum > min_stratum_ ? bit_width(range.max_stratum - min_stratum_) : 0;
  }

  SURVEXT_INLINE int get_bit_count() const { return time_bit_count_ + stratum_bit_count_; }
  SURVEXT_INLINE int get_time_bit_count() const { return time_bit_count_; }

  SURVEXT_INLINE uint64_t to_time_field(uint64_t time_code) const {
    return (max(time_code >> 1, time_origin_) - time_origin_) >> shift_ << 1 | (time_code & 1);
  }

  SURVEXT_INLINE uint64_t get_time_field(uint32_t endpoint) const {
    return to_time_field(*get_code_pointer(endpoint));
  }

  SURVEXT_INLINE uint64_t get_stratum_field(uint32_t endpoint) const {
    if (stratum_bit_count_ == 0 || get_endpoint_kind(endpoint) == kMasked) return 0;
    return encode_stratum(strata_, get_endpoint_row(endpoint)) - min_stratum_;
  }

  // The 64 bits of the key that begin at `low_bit`.
  SURVEXT_INLINE uint64_t get_window(uint32_t endpoint, int low_bit) const {
    const uint64_t stratum = get_stratum_field(endpoint);
    if (low_bit >= time_bit_count_) return stratum >> (low_bit - time_bit_count_);
    return get_time_field(endpoint) >> low_bit | stratum << (time_bit_count_ - low_bit - 1) << 1;
  }

  SURVEXT_INLINE void prefetch_key(uint32_t endpoint) const {
    prefetch(get_code_pointer(endpoint));
    if (stratum_bit_count_ > 0) prefetch(strata_, get_endpoint_row(endpoint));
  }

 private:
  SURVEXT_INLINE const uint64_t* get_code_pointer(uint32_t endpoint) const {
    const bool is_entry = get_endpoint_kind(endpoint) == kEntry;
    return time_codes_ + get_endpoint_row(endpoint) + (is_entry ? 0 : first_exit_);
  }

  VectorView strata_;
  const uint64_t* time_codes_;
  int64_t first_exit_;
  uint64_t min_stratum_, time_origin_;
  int shift_, time_bit_count_, stratum_bit_count_;
};

}  // namespace survext::SURVEXT_TARGET
