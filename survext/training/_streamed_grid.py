"""The grid form of the Cox loss on a matrix that a model computes one chunk of rows at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from survext._backend.launch import get_kernel_device
from survext._common.categories import hash_local_codes, hash_strings
from survext._common.dtypes import NUMERIC_DTYPES
from survext._common.event_groups import build_event_groups
from survext._validation.arguments import (
    validate_choice,
    validate_model_output,
    validate_no_grad_tensor,
)
from survext._validation.cox import check_cox_log_hz, validate_cox_log_hz, validate_cox_options
from survext._validation.policy import should_raise_on_invalid
from survext._validation.violations import find_grid_violations, raise_if_invalid
from survext.distributed._collectives import (
    Sharding,
    is_distributed,
    run_on_all_ranks,
    validate_group,
)
from survext.distributed._grid_loss import all_reduce_summary
from survext.distributed.cox import exchange_labels
from survext.ops import cox
from survext.ops.cox_grid import GridPlan
from survext.risk_sets import RiskSets
from survext.training._chunked_model import ChunkedModel, check_passes_match, validate_output_type
from survext.training._row_buffer import RowBuffer

_SCALAR_REDUCTIONS = ("mean", "event_mean", "sum")

# The two passes are compared at this many elements of each chunk.
_SAMPLE_SIZE = 512


@functools.lru_cache(maxsize=16)
def _draw_sample_indices(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the rows and the columns of random elements. They depend only on `shape`."""
    generator, size = torch.Generator().manual_seed(0), min(_SAMPLE_SIZE, 4 * shape.numel())
    return tuple(
        torch.randint(max(length, 1), (size,), generator=generator, device="cpu").to(device)
        for length in shape
    )


def _sample_elements(chunk: Tensor) -> Tensor:
    return chunk[_draw_sample_indices(chunk.shape, chunk.device)]


class _ChunkRecord(NamedTuple):
    """What the first pass keeps of one output."""

    rows: slice  # Of this rank's `risk_sets`.
    requires_grad: bool


class StreamedGrid:
    """One evaluation of the loss: `run_forward`, and then `run_backward` or `compute_log_jumps`.

    Under a process group, the constructor and both passes are collectives, and an invalid argument
    or output on one rank raises on all of them.

    Attributes, which `run_forward` sets:
        template: A (0, K) tensor with the dtype and the device of the model's outputs.
        outcomes: The labels of the global batch, on that device.
    """

    def __init__(
        self,
        model: nn.Module,
        chunks: Iterable[Any],
        risk_sets: RiskSets,
        eval_time: Tensor,
        ties_method: str,
        reduction: str,
        checks: bool | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self._group, self._is_distributed = group, is_distributed()
        if self._is_distributed:
            validate_group(group)
        # The device of the outputs is unknown until the model has run, so use its parameters'.
        parameters = model.parameters() if isinstance(model, nn.Module) else iter(())
        self._device = next((each.device for each in parameters), torch.device("cpu"))
        self._risk_sets, self._ties_method = risk_sets, ties_method
        self._sharding: Sharding | None = None
        self._records: list[_ChunkRecord] = []
        self._first_samples = RowBuffer()
        self._row_count = 0  # In the recorded chunks.

        def validate_arguments() -> None:
            _validate_chunk_order(chunks)
            self._chunked_model = ChunkedModel(model, chunks)
            _validate_risk_sets(risk_sets)
            self._reduction = validate_choice("reduction", reduction, _SCALAR_REDUCTIONS)
            self._efron, _ = validate_cox_options(ties_method, reduction)
            self._check = should_raise_on_invalid(checks, on_cpu=True)
            self._eval_time = _validate_eval_time(eval_time)

        self._run_on_all_ranks(validate_arguments)

    def run_forward(self) -> Tensor:
        """Runs the first pass and returns the loss. A second pass requires grad mode here."""
        self._run_first_pass(self._accumulate, self._validate_totals)
        if self._sharding is not None:
            all_reduce_summary(self._plan, self._sharding, self._device)
        loss, is_invalid = self._plan.finalize(self._check)
        if is_invalid:
            self._raise_for_invalid_value()
        return loss.to(self._device)

    def gather_stratum_names(self) -> dict[int, str]:
        """Returns the strings of all the ranks' strata, by code."""
        local_names = self._risk_sets._stratum_names
        if not self._is_distributed:
            return local_names
        by_rank = run_on_all_ranks(lambda: local_names, self._group, self._device)
        names = [name for rank_names in by_rank for name in rank_names.values()]
        return dict(zip(hash_strings(names), names, strict=True))

    def run_backward(self, grad_output: Tensor) -> None:
        """Runs the second pass. `grad_output` is the scalar gradient of the loss."""
        if self._sharding is not None:  # DistributedDataParallel divides by the world size.
            grad_output = grad_output * len(self._sharding.row_counts)
        local_rows = slice(self._first_row, self._first_row + self._row_count)
        self._plan.prepare_backward(local_rows, grad_output.to(self._kernel_device))
        samples = RowBuffer()

        def compute_grad_output(index: int, output: Tensor) -> Tensor | None:
            rows, requires_grad = self._records[index]
            shape, dtype = (rows.stop - rows.start, self.template.shape[1]), self.template.dtype
            if output.shape != shape or output.dtype != dtype:
                raise RuntimeError(
                    f"the output of chunk {index} differs between the two passes: it was {shape} "
                    f"{dtype}, and then {tuple(output.shape)} {output.dtype}"
                )
            samples.append(_sample_elements(output))
            if not requires_grad:
                return None
            chunk, first_row = output.to(self._kernel_device), self._first_row + rows.start
            return self._plan.compute_gradient(chunk, first_row).to(self._device)

        has_gradient = [record.requires_grad for record in self._records]
        self._chunked_model.run_second_pass(has_gradient, compute_grad_output)
        check_passes_match(self._first_samples.get_rows(), samples.get_rows())

    def compute_log_jumps(self) -> Tensor:
        """Returns the log of the baseline hazard's jump at each event of `outcomes`, or -inf."""
        return self._plan.compute_log_jumps().to(self._device)

    def _run_on_all_ranks(self, function: Callable[[], None]) -> None:
        if self._is_distributed:
            run_on_all_ranks(function, self._group, self._device)
        else:
            function()

    def _run_first_pass(
        self,
        consume_output: Callable[[int, Any], None],
        validate_totals: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises on all ranks the first TypeError or ValueError of the two callbacks.

        A rank that has an error still runs its other chunks, as their forward passes may be
        collectives.
        """
        errors: list[Exception] = []

        def consume_or_defer_error(index: int, output: Any) -> None:
            if index == 0 and not self._records:  # A repeated pass has a plan already.
                self._build_plan(output)
            if errors:
                return
            try:
                consume_output(index, output)
            except (TypeError, ValueError) as error:
                if not self._is_distributed:
                    raise
                errors.append(error)

        def raise_deferred_error() -> None:
            if errors:
                raise errors[0]
            validate_totals()

        self._chunked_model.run_first_pass(consume_or_defer_error)
        self._run_on_all_ranks(raise_deferred_error)

    def _build_plan(self, first_output: Any) -> None:
        """The first output gives the dtype and the device. All ranks get here at the same point."""

        def create_template() -> None:
            output = self._validate_output(0, first_output)
            self.template = output.new_empty(0, output.shape[1])

        self._run_on_all_ranks(create_template)
        self._device, self._kernel_device = self.template.device, get_kernel_device(self.template)
        row_count, column_count = len(self._risk_sets), len(self._eval_time)
        # Validation needs an (n, K) matrix. This one is expanded from a single element.
        placeholder = self.template.new_empty(()).expand(row_count, column_count)
        outcomes, sorted_outcomes = self._risk_sets._outcomes, self._risk_sets._sorted
        if self._is_distributed:
            if outcomes.strata is not None:
                strata = hash_local_codes(outcomes.strata, self._risk_sets._stratum_names)
                outcomes = outcomes._replace(strata=strata)
            options = self._ties_method, self._reduction, self._check, self._group
            batch = exchange_labels(placeholder, self._eval_time, outcomes._asdict(), *options)
            outcomes, self._sharding = batch.outcomes, batch.sharding
            sorted_outcomes = None  # The plan sorts the global batch.
        else:
            validate_cox_log_hz(placeholder, self._eval_time, row_count)
        self.outcomes = outcomes.to(self._device)
        self._first_row = 0 if self._sharding is None else self._sharding.local_slice.start
        inputs = cox.pack_inputs(
            self.template.to(self._kernel_device),
            self._eval_time.to(self._kernel_device),
            outcomes.to(self._kernel_device),
            self._efron,
            self._reduction,
            None if sorted_outcomes is None else sorted_outcomes.to(self._kernel_device),
        )
        self._plan = GridPlan(inputs)

    def _validate_output(self, index: int, output: Any) -> Tensor:
        tensor = validate_model_output(f"the output of chunk {index}", validate_output_type(output))
        if tensor.ndim != 2 or tensor.shape[1] != len(self._eval_time):
            raise ValueError(
                f"model must return shape (rows, K), with a column for each of the K = "
                f"{len(self._eval_time)} times of eval_time; got {tuple(output.shape)} for chunk "
                f"{index}"
            )
        return tensor

    def _accumulate(self, index: int, output: Any) -> None:
        chunk, template = self._validate_output(index, output).detach(), self.template
        if chunk.dtype != template.dtype or chunk.device != template.device:
            raise ValueError(
                f"model must return one dtype on one device; got {template.dtype} on "
                f"{template.device} for chunk 0, and {chunk.dtype} on {chunk.device} for chunk "
                f"{index}"
            )
        rows = slice(self._row_count, self._row_count + len(chunk))
        if rows.stop > len(self._risk_sets):
            raise ValueError(
                f"the outputs of model must have {len(self._risk_sets)} rows in all, as risk_sets "
                f"has; got {rows.stop} rows up to chunk {index}"
            )
        self._plan.accumulate(chunk.to(self._kernel_device), self._first_row + rows.start)
        if torch.is_grad_enabled():  # A second pass follows.
            self._first_samples.append(_sample_elements(chunk))
        self._records.append(_ChunkRecord(rows, output.requires_grad))
        self._row_count = rows.stop

    def _validate_totals(self) -> None:
        if self._row_count != len(self._risk_sets):
            raise ValueError(
                f"the outputs of model must have {len(self._risk_sets)} rows in all, as risk_sets "
                f"has; got {self._row_count} rows"
            )
        if torch.is_grad_enabled() and not any(record.requires_grad for record in self._records):
            raise ValueError(
                "no output of model requires a gradient. Its parameters may be frozen, or "
                "torch.inference_mode may be enabled"
            )

    def _raise_for_invalid_value(self) -> None:
        """Repeats the first pass to find a NaN in a risk set. A NaN loss from +inf is no error."""
        eval_time = self._eval_time.to(self._device)
        raise_if_invalid(find_grid_violations(eval_time))
        groups = build_event_groups(self.outcomes)

        def check_output(index: int, output: Tensor) -> None:
            first_row = self._first_row + self._records[index].rows.start
            name = f"the output of chunk {index}"
            check_cox_log_hz(output.detach(), eval_time, self.outcomes, first_row, name, groups)

        self._run_first_pass(check_output)


def _validate_chunk_order(chunks: Iterable[Any]) -> None:
    """A shuffled row would get the labels of another row, which no later check could detect."""
    if isinstance(chunks, DataLoader) and isinstance(chunks.sampler, RandomSampler):
        raise ValueError(
            "chunks must be in the order of the rows of risk_sets; got a DataLoader with "
            "shuffle=True. Every step uses all the rows, so pass shuffle=False"
        )


def _validate_risk_sets(risk_sets: RiskSets) -> None:
    if not isinstance(risk_sets, RiskSets):
        raise TypeError(f"risk_sets must be a survext.RiskSets; got {type(risk_sets).__name__}")
    if (event := risk_sets._outcomes.event).ndim != 1:
        raise ValueError(
            "risk_sets must have one outcome, as the columns of the model's output are the times "
            f"of eval_time; got an event of shape {tuple(event.shape)}"
        )


def _validate_eval_time(eval_time: Tensor) -> Tensor:
    """Returns shape (K,), from (K,) or (K, 1)."""
    eval_time = validate_no_grad_tensor("eval_time", eval_time, NUMERIC_DTYPES)
    if eval_time.ndim == 0 or eval_time.shape[1:] not in ((), (1,)) or len(eval_time) == 0:
        raise ValueError(
            f"eval_time must have shape (K,), with K >= 1; got {tuple(eval_time.shape)}"
        )
    return eval_time.flatten()
