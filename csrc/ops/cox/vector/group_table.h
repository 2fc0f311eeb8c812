// The fast path kGroupTable: the vector form when there are many rows for each event group, as with
// times in whole days or rare events. CPU only, and only with PlainValue hazards.
//
// Rows with the same exit slot (see risk_sets/risk_sets.h) leave the risk set together. So their
// hazards are added into a small table that is indexed by slot, reading the rows in their own order
// instead of gathering them in time order. The formulas are those of ops/cox/group_loss.h.
#pragma once

#include "ops/cox/hazard_gradient.h"
#include "ops/cox/risk_set_sums.h"
#include "ops/cox/vector/added_sums.h"

namespace survext::SURVEXT_TARGET {

// Sums over some of the rows. They are one array of doubles, so that tables add element by element.
class SlotTable {
 public:
  SURVEXT_INLINE SlotTable(double* data, int64_t group_count, bool has_start)
      : data_(data), group_count_(group_count), has_start_(has_start) {}

  // The sums of weight * hazard, and of weight, over the rows with an exit slot. Slot 0 collects
  // the rows that are in no risk set, and may be NaN.
  SURVEXT_INLINE double& get_hazard_sum(int64_t exit_slot) const { return data_[2 * exit_slot]; }
  SURVEXT_INLINE double& get_weight_sum(int64_t exit_slot) const {
    return data_[2 * exit_slot + 1];
  }

  // Only with `start`: each row's weight * hazard, added to the range of groups that it outlives.
  SURVEXT_INLINE RangeTable<double> get_surviving_hazards() const {
    return {data_ + get_slot_sums_size(), group_count_};
  }

  // The number of doubles.
  SURVEXT_INLINE int64_t get_size() const {
    const int64_t cell_count = RangeTable<double>(nullptr, group_count_).get_cell_count();
    return get_slot_sums_size() + (has_start_ ? cell_count : 0);
  }

 private:
  SURVEXT_INLINE int64_t get_slot_sums_size() const { return 2 * (2 * group_count_ + 1); }

  double* data_;
  int64_t group_count_;
  bool has_start_;
};

// A larger table would not stay in the cache or, for float64, would make a chunk too long to sum
// accurately. With four rows for each double of a table, the tables of all chunks fit the scratch.
SURVEXT_INLINE bool has_few_groups(const CoxVectorArgs& args, const RiskSets& risk_sets) {
  const int64_t max_size = args.log_hz.dtype == Dtype::float64 ? 1 << 10 : 1 << 18;
  const SlotTable table(nullptr, risk_sets.header->group_count, is_present(args.outcomes.start));
  return table.get_size() <= min(args.outcomes.row_count / 4, max_size);
}

// Returns the table of all the rows, which lies in `table_scratch`. Both scratch arrays have one
// element for each row.
template <class DtypeTag, bool kHasStart, class Executor>
SURVEXT_INLINE SlotTable sum_by_exit_slot(Executor& executor, const CoxVectorArgs& args,
                                          const RiskSets& risk_sets, double* hazards,
                                          Span<double> table_scratch) {
  const int64_t row_count = args.outcomes.row_count, group_count = risk_sets.header->group_count;
  const int64_t table_size = SlotTable(nullptr, group_count, kHasStart).get_size();
  // Each chunk of rows has its own table, which bounds the rounding error of the sums.
  const int64_t chunk_count = ceil_div(row_count, max<int64_t>(2 * table_size, 2048));
  double* const tables = table_scratch.reuse_as<double>(chunk_count * table_size);
  executor.parallel_for_exp(
      row_count,
      [log_hz = args.log_hz](int64_t row) { return read(DtypeTag::specialize(log_hz), row); },
      [=](int64_t row, double hazard) { hazards[row] = hazard; });
  const auto sum_chunk = [=, spans = risk_sets.spans,
                          weights = args.outcomes.weight](int64_t chunk) {
    memset(tables + chunk * table_size, 0, table_size * sizeof(double));
    const SlotTable table(tables + chunk * table_size, group_count, kHasStart);
    const RangeTable<double> surviving_hazards = table.get_surviving_hazards();
    const Range range = get_partition_range(row_count, chunk, chunk_count);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const RiskSpan span = spans[row];
      const double weight = has_weights<DtypeTag>(weights) ? read(weights, row) : 1;
      const double hazard = weight * hazards[row];
      const int32_t slot = span.exit_slot * !span.is_empty();
      table.get_hazard_sum(slot) += hazard;
      table.get_weight_sum(slot) += weight;
      if (kHasStart) surviving_hazards.add(span.entry_slot >> 1, span.exit_slot >> 1, hazard);
    }
  };
  executor.parallel_for(chunk_count, row_count / chunk_count, sum_chunk);
  executor.parallel_for(table_size, chunk_count, [=](int64_t i) {
    double sum = 0;
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) sum += tables[chunk * table_size + i];
    tables[i] = sum;
  });
  return {tables, group_count, kHasStart};
}

// Calls store_group_sums for every group.
template <class Executor>
SURVEXT_INLINE void store_sums_from_table(Executor& executor, const Outcomes& outcomes,
                                          const RiskSets& risk_sets, const CoxState& state,
                                          const SlotTable& table) {
  if (is_present(outcomes.start)) {
    table.get_surviving_hazards().propagate_updates(
        executor, [=](int64_t group_index, double non_event_sum) {
          const double event_sum = table.get_hazard_sum(2 * group_index + 1);
          store_group_sums(state, group_index, {non_event_sum + event_sum}, {non_event_sum});
        });
    return;
  }
  // Suffix sums within each stratum. Slot 2g + 1 has group g's events, and slot 2g + 2 the rows
  // that are censored before the next group.
  const int64_t group_count = risk_sets.header->group_count;
  segmented_exclusive_scan<double>(
      executor, group_count,
      [=, has_strata = is_present(outcomes.strata)](int64_t i) {
        const int64_t group_index = group_count - 1 - i;
        return Segmented<double>{
            table.get_hazard_sum(2 * group_index + 1) + table.get_hazard_sum(2 * group_index + 2),
            has_strata && i > 0 && risk_sets.is_first_in_stratum(group_index + 1)};
      },
      [=](int64_t i, double later_sum, double value) {
        const int64_t group_index = group_count - 1 - i;
        const double censored_sum = table.get_hazard_sum(2 * group_index + 2);
        store_group_sums(state, group_index, {later_sum + value}, {later_sum + censored_sum});
      });
}

// Returns the means of log D_r, 1 / D_r and (1 - f_r) / D_r over one group. It takes one logarithm
// of the product of 32 ratios D_r / D_0, which cannot underflow because each is >= 1 / group_size.
SURVEXT_INLINE DenominatorSums compute_group_means(GroupSums sums, int32_t group_size, bool efron) {
  const GroupSums ratios{1, sums.non_event_sum / sums.risk_set_sum};
  const int32_t distinct_count = efron ? group_size : 1;
  const double inverse_count = 1.0 / distinct_count;
  DenominatorSums total;
  for (int32_t begin = 0; begin < distinct_count; begin += 32) {
    DenominatorSums partial_sums;
    double product = 1;
    for (int32_t r = begin; r < min(begin + 32, distinct_count); ++r) {
      const double ratio = ratios.get_denominator(r * inverse_count), inverse = 1 / ratio;
      product *= ratio;
      partial_sums.inverse += inverse;
      partial_sums.efron_inverse += (1 - r * inverse_count) * inverse;
    }
    partial_sums.log = distinct_count > 1 ? log(product) : 0;
    total = total + partial_sums;
  }
  return {log(sums.risk_set_sum) + total.log * inverse_count,
          total.inverse * inverse_count / sums.risk_set_sum,
          total.efron_inverse * inverse_count / sums.risk_set_sum};
}

// The whole forward pass.
template <class DtypeTag, class Executor>
SURVEXT_INLINE void compute_loss_with_group_table(Executor& executor, const CoxVectorArgs& args,
                                                  const RiskSets& risk_sets,
                                                  const CoxOutputs& outputs,
                                                  const RiskSetSumScratch& scratch) {
  const CoxState state = outputs.state;
  const int64_t row_count = args.outcomes.row_count, group_count = risk_sets.header->group_count;
  const Span<double> doubles = scratch.hazards.reuse_as<double>(2 * row_count);
  const Span<double> hazards = doubles.subspan(0, row_count);
  const Span<double> tables = doubles.subspan(row_count, row_count);
  const SlotTable table =
      is_present(args.outcomes.start)
          ? sum_by_exit_slot<DtypeTag, true>(executor, args, risk_sets, hazards, tables)
          : sum_by_exit_slot<DtypeTag, false>(executor, args, risk_sets, hazards, tables);
  store_sums_from_table(executor, args.outcomes, risk_sets, state, table);
  add_to_group_sums(executor, args, risk_sets, state);

  // L for each group. A row that is censored after the last group reads, and discards, one more.
  double* const mean_logs = hazards.reuse_as<double>(group_count + 1);
  const int64_t group_cost = 16 + risk_sets.header->event_count / max<int64_t>(group_count, 1);
  executor.parallel_for(group_count, group_cost, [=, efron = args.efron](int64_t group_index) {
    const DenominatorSums means = compute_group_means(load_group_sums(state, group_index),
                                                      risk_sets.get_group_size(group_index), efron);
    state.mean_inverses[group_index] = means.inverse;
    state.mean_efron_inverses[group_index] = means.efron_inverse;
    state.group_weights[group_index] = table.get_weight_sum(2 * group_index + 1);
    mean_logs[group_index] = means.log;
  });
  const LossSums sums = executor.template reduce<LossSums>(
      row_count, [=, weights = args.outcomes.weight, log_hz = args.log_hz, loss = outputs.loss,
                  writes_terms = args.reduction == Reduction::none](int64_t row) {
        const RiskSpan span = risk_sets.spans[row];
        const double weight = select_or_zero(
            span.is_event(), has_weights<DtypeTag>(weights) ? read(weights, row) : 1);
        const double unweighted_term =
            mean_logs[span.exit_slot >> 1] - read(DtypeTag::specialize(log_hz), row);
        const double term = select_or_zero(span.is_event(), weight * unweighted_term);
        if (writes_terms) write(loss, row, term);
        return LossSums{term, weight, 0};
      });
  finalize_cox_loss(executor, args, risk_sets, outputs, sums);
}

// Returns a replacement for the `sum_span` of dispatch_span_sums, for rows with `start`. Without
// `start`, the general prefix sums already fit in the cache.
template <class Executor>
SURVEXT_INLINE auto build_span_sum_table(Executor& executor, const CoxArgs& args,
                                         const RiskSets& risk_sets, const CoxState& state,
                                         const TermGradient& term_gradient,
                                         const SpanSumScratch& scratch) {
  const HazardGradient<PlainValue> gradient(executor, args, risk_sets, state, term_gradient,
                                            scratch.per_group);
  const int64_t group_count = risk_sets.header->group_count, slot_count = 2 * group_count + 1;
  const int64_t cell_count = RangeTable<PlainValue>(nullptr, group_count).get_cell_count();
  const Span<PlainValue> values =
      scratch.partial_sums.reuse_as<PlainValue>(slot_count + cell_count);
  PlainValue* const event_contributions = values.subspan(0, slot_count);  // Indexed by exit slot.
  const RangeTable<PlainValue> non_event_sums(values.subspan(slot_count, cell_count), group_count);
  non_event_sums.build(
      executor, [=](int64_t group_index) { return gradient.get_for_non_event(group_index); });
  executor.parallel_for(slot_count, [=](int64_t slot) {
    event_contributions[slot] = slot & 1 ? gradient.get_for_event(slot >> 1) : PlainValue{};
  });
  return [=](RiskSpan span) {
    return non_event_sums.sum(span.entry_slot >> 1, span.exit_slot >> 1) +
           event_contributions[span.exit_slot];
  };
}

}  // namespace survext::SURVEXT_TARGET
