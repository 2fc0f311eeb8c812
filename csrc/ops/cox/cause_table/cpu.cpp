// The cause-specific Cox loss from a table, for rows without `start`.
//
// A row's cell is the last pooled event group at which it is at risk, and its cause, or 0 if it is
// censored. Rows of one cell are in the same risk sets of every cause. So the forward pass adds
// their hazards by cell, and the backward pass looks up one span sum for each cell and cause. The
// formulas are those of ops/cox/group_loss.h and ops/cox/hazard_gradient.h. Exponentials are
// computed in float, and sums in double.

#include "backends/cpu/device.h"
#include "ops/cox/cause_table/api.h"
#include "ops/cox/vector/group_table.h"
#include "risk_sets/causes.h"

namespace survext::SURVEXT_TARGET {
namespace {

constexpr int kCauseBits = 3, kMaxCauses = (1 << kCauseBits) - 1, kRowsPerBlock = 128;
constexpr int64_t kMaxTableSize = 1 << 18;    // In doubles. A larger table would not stay in cache.
constexpr int64_t kUsedCauseTable = 1 << 30;  // For LossHeader::fast_paths; not a FastPath bit.

// A cell has a hazard sum for each cause, a weight sum and a row count.
struct TableShape {
  int cause_count;
  int64_t group_count;

  int64_t get_cell(int64_t group_index, int cause) const {
    return group_index * (cause_count + 1) + cause;
  }
  int64_t get_unused_cell() const { return get_cell(group_count, 0); }  // Rows in no risk set.
  int get_cell_size() const { return cause_count + 2; }
  int64_t get_size() const { return (get_unused_cell() + 1) * get_cell_size(); }
};

struct CauseTableState {
  LossHeader* header;  // At the address of a CoxState's.
  TableShape* shape;
  uint32_t* row_keys;  // The row's cell, and its cause in the lowest bits.
  double* span_sums;   // [cell][cause], for a term gradient of 1.

  CauseTableState(Arena& arena, int64_t row_count)
      : header(arena.allocate<LossHeader>(1)),
        shape(arena.allocate<TableShape>(1)),
        row_keys(arena.allocate<uint32_t>(row_count)),
        span_sums(arena.allocate<double>(row_count / 4)) {}
};

// Calls `body(row, cell, cause, log hazards, hazards)` for each row. A row in no risk set gets log
// hazards of 0. Returns false, possibly early, if another is outside the unscaled range.
// `cells` is the table that `body` accesses, with `cell_size` doubles for each cell.
template <class DtypeTag, class Body>
bool visit_rows(const MatrixView& log_hz, const uint32_t* row_keys, TableShape shape, Range range,
                const double* cells, int cell_size, Body body) {
  constexpr int kCapacity = kRowsPerBlock * kMaxCauses;
  alignas(64) float values[kCapacity] = {}, hazards[kCapacity];
  const VectorView elements = DtypeTag::specialize(flatten(log_hz));
  const int cause_count = shape.cause_count;
  const uint32_t unused_key = shape.get_unused_cell() << kCauseBits;
  for (int64_t first = range.begin; first < range.end; first += kRowsPerBlock) {
    const int row_count = min<int64_t>(kRowsPerBlock, range.end - first);
    const int value_count = row_count * cause_count;
    for (int column = 0; column < cause_count; ++column) {
      for (int i = 0; i < row_count; ++i) {
        const float value = read(elements, get_flat_index(log_hz, first + i, column));
        values[i * cause_count + column] = row_keys[first + i] == unused_key ? 0 : value;
      }
    }
    int outlier_count = 0;
    for (int i = 0; i < value_count; ++i) outlier_count += !is_in_unscaled_range(values[i]);
    if (outlier_count > 0) return false;
    for (int i = 0; i < value_count; i += kLanes<float>) {
      store(hazards + i, math::exp(load(values + i)));
    }
    for (int i = 0; i < row_count; ++i) {
      const int64_t row_ahead = min(first + i + kRowsPerBlock, range.end - 1);
      const double* const cell_ahead = cells + (row_keys[row_ahead] >> kCauseBits) * cell_size;
      prefetch(cell_ahead);
      prefetch(cell_ahead + cell_size - 1);
      prefetch(elements, get_flat_index(log_hz, row_ahead, 0));
      const uint32_t key = row_keys[first + i];
      body(first + i, key >> kCauseBits, key & kMaxCauses, values + i * cause_count,
           hazards + i * cause_count);
    }
  }
  return true;
}

// Fills the zeroed `table`. Returns the events' weight and minus their weighted log hazards, or a
// status of kInvalid if visit_rows fails.
template <class DtypeTag>
LossSums sum_by_cell(const CoxColumnsArgs& args, const uint32_t* row_keys, TableShape shape,
                     Range range, double* table) {
  const Outcomes outcomes = get_column(args.outcomes, 0);
  const int cause_count = shape.cause_count, cell_size = shape.get_cell_size();
  double terms = 0, event_weight = 0;
  const bool is_complete = visit_rows<DtypeTag>(
      args.log_hz, row_keys, shape, range, table, cell_size,
      [&](int64_t row, int64_t cell, int cause, const float* values, const float* hazards) {
        const double weight = read_weight(outcomes, row);
        double* const sums = table + cell * cell_size;
        for (int column = 0; column < cause_count; ++column)
          sums[column] += weight * hazards[column];
        sums[cause_count] += weight;
        sums[cause_count + 1] += 1;
        const double weight_if_event = select_or_zero(cause > 0, weight);
        terms -= weight_if_event * values[cause - (cause > 0)];
        event_weight += weight_if_event;
      });
  return {terms, event_weight, is_complete ? 0 : int64_t{kInvalid}};
}

// Writes one cause's span sums, and returns the sum over its events of weight * L.
double compute_cause(const CoxColumnsArgs& args, const RiskSets& risk_sets, TableShape shape,
                     const double* table, int column, double* span_sums) {
  const int cause_count = shape.cause_count, cell_size = shape.get_cell_size();
  const auto starts_stratum = [&](int64_t group_index) {
    return is_present(args.outcomes.strata) && risk_sets.is_first_in_stratum(group_index);
  };
  const auto get_span_sum = [&](int64_t group_index, int cause) -> double& {
    return span_sums[shape.get_cell(group_index, cause) * cause_count + column];
  };
  double weighted_logs = 0, later_sum = 0;
  for (int64_t group_index = shape.group_count - 1; group_index >= 0; --group_index) {
    double non_event_sum = later_sum;
    for (int cause = 0; cause <= cause_count; ++cause) {
      if (cause == column + 1) continue;
      non_event_sum += table[shape.get_cell(group_index, cause) * cell_size + column];
    }
    const double* const events = table + shape.get_cell(group_index, column + 1) * cell_size;
    const GroupSums sums{non_event_sum + events[column], non_event_sum};
    const double weight = events[cause_count];
    const int32_t size = events[cause_count + 1];
    const DenominatorSums means =
        size > 0 ? compute_group_means(sums, size, args.efron) : DenominatorSums{};
    weighted_logs += weight * means.log;
    for (int cause = 0; cause <= cause_count; ++cause) {
      get_span_sum(group_index, cause) =
          weight * (cause == column + 1 ? means.efron_inverse : means.inverse);
    }
    later_sum = starts_stratum(group_index) ? 0 : sums.risk_set_sum;
  }
  for (int64_t group_index = 1; group_index < shape.group_count; ++group_index) {
    const double earlier_sum = starts_stratum(group_index) ? 0 : get_span_sum(group_index - 1, 0);
    for (int cause = 0; cause <= cause_count; ++cause)
      get_span_sum(group_index, cause) += earlier_sum;
  }
  get_span_sum(shape.group_count, 0) = 0;
  return weighted_logs;
}

void try_forward(const LaunchContext& context, const CoxColumnsArgs& args, void* pooled_causes,
                 const VectorView& loss, bool* is_done) {
  *is_done = false;
  const int64_t row_count = args.outcomes.row_count;
  if ((context.disabled_fast_paths & kGroupTable) || is_present(args.outcomes.start) ||
      args.outcomes.column_count > kMaxCauses || args.log_hz.dtype == Dtype::float64 ||
      (args.reduction != Reduction::sum && args.reduction != Reduction::event_mean)) {
    return;
  }
  const Device device(context);
  const auto pooled = view_layout<PooledCauses>(device, pooled_causes, row_count, false);
  const RiskSets& risk_sets = pooled.risk_sets;
  const TableShape shape{static_cast<int>(args.outcomes.column_count),
                         risk_sets.header->group_count};
  const int64_t table_size = shape.get_size();
  if (risk_sets.header->status || *pooled.status ||
      table_size > min(row_count / 4, kMaxTableSize)) {
    return;
  }

  const auto state = view_layout<CauseTableState>(device, args.states.data, row_count);
  const int partition_count = min<int64_t>(
      device.select_matrix_partition_count(row_count * shape.cause_count), row_count / table_size);
  Executor executor(context, partition_count > 1 ? device.get_thread_count() : 1);
  double* const tables = allocate_array<double>(device, partition_count * table_size);
  LossSums* const partial_sums = allocate_array<LossSums>(device, max(partition_count, kMaxCauses));
  run_partitions(partition_count, device.get_thread_count(), [=](int partition) {
    const Range range = get_partition_range(row_count, partition, partition_count);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const RiskSpan span = risk_sets.spans[row];
      const int cause = span.is_event() * pooled.row_causes[row];
      const int64_t cell = span.is_empty() ? shape.get_unused_cell()
                                           : shape.get_cell((span.exit_slot - 1) >> 1, cause);
      state.row_keys[row] = cell << kCauseBits | cause;
    }
    double* const table = tables + partition * table_size;
    memset(table, 0, table_size * sizeof(double));
    dispatch_static_dtype(args.log_hz.dtype, [&](auto tag) {
      partial_sums[partition] =
          sum_by_cell<decltype(tag)>(args, state.row_keys, shape, range, table);
    });
  });
  LossSums sums;
  for (int partition = 0; partition < partition_count; ++partition) {
    sums = sums + partial_sums[partition];
  }
  if (sums.status) return;

  executor.parallel_for(table_size, partition_count, [=](int64_t i) {
    for (int partition = 1; partition < partition_count; ++partition) {
      tables[i] += tables[partition * table_size + i];
    }
  });
  executor.parallel_for(shape.cause_count, row_count, [=](int64_t column) {
    partial_sums[column].terms =
        compute_cause(args, risk_sets, shape, tables, column, state.span_sums);
  });
  for (int column = 0; column < shape.cause_count; ++column)
    sums.terms += partial_sums[column].terms;
  *state.shape = shape;
  finalize_loss(executor, sums, sums.weight, args.reduction, row_count, loss, state.header,
                kUsedCauseTable);
  *is_done = true;
}

template <class DtypeTag>
void write_gradient(const CoxColumnsArgs& args, const CauseTableState& state, double term_gradient,
                    Range range, const MatrixView grad) {
  const Outcomes outcomes = get_column(args.outcomes, 0);
  const VectorView elements = DtypeTag::specialize(flatten(grad));
  const int cause_count = state.shape->cause_count;
  // A window of this array is a row's event indicators, without an unpredictable branch.
  static constexpr double kOneHot[2 * kMaxCauses] = {0, 0, 0, 0, 0, 0, 1};
  static_assert(kOneHot[kMaxCauses - 1] == 1);
  visit_rows<DtypeTag>(
      args.log_hz, state.row_keys, *state.shape, range, state.span_sums, cause_count,
      [=](int64_t row, int64_t cell, int cause, const float*, const float* hazards) {
        const double factor = term_gradient * read_weight(outcomes, row);
        const double* const is_event = kOneHot + kMaxCauses - cause;
        const double* const span_sums = state.span_sums + cell * cause_count;
        for (int column = 0; column < cause_count; ++column) {
          write(DtypeTag::specialize(elements), get_flat_index(grad, row, column),
                factor * (hazards[column] * span_sums[column] - is_event[column]));
        }
      });
}

void try_backward(const LaunchContext& context, const CoxColumnsArgs& args,
                  const VectorView& grad_output, const MatrixView& grad, bool* is_done) {
  *is_done = static_cast<const LossHeader*>(args.states.data)->fast_paths == kUsedCauseTable;
  if (!*is_done) return;
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto state = view_layout<CauseTableState>(device, args.states.data, row_count);
  const double term_gradient = TermGradient(grad_output, args.reduction, state.header)(0);
  const int partition_count = device.select_matrix_partition_count(row_count * grad.column_count);
  run_partitions(partition_count, device.get_thread_count(), [=](int partition) {
    dispatch_static_dtype(args.log_hz.dtype, [&](auto tag) {
      write_gradient<decltype(tag)>(args, state, term_gradient,
                                    get_partition_range(row_count, partition, partition_count),
                                    grad);
    });
  });
}

}  // namespace

template <>
const CauseTableEntryPoints& get_entry_points() {
  static constexpr CauseTableEntryPoints kEntryPoints{try_forward, try_backward};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
