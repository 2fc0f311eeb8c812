"""Larger risk sets for small batches, from a queue of a moving-average network's outputs."""

import copy
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from survext._common.conversion import ArrayLike, to_tensor
from survext._validation.arguments import validate_model_output, validate_positive_int
from survext._validation.outcomes import validate_outcome_columns

_SHARED_GRID_KEY = "shared_eval_time"
# The size of a serialized queue. torch.distributed.checkpoint loads a tensor only into one of the
# same shape, and a new module does not know the width of its rows, so it reserves this much.
_RESERVED_BYTES, _RESERVED_BYTES_PER_ROW = 2**20, 256
_MAX_METADATA_BYTES = 2**13  # What torch.save adds to the bytes of a queue's tensors.
_LENGTH_BYTES = 8


class Row(NamedTuple):
    estimate: Tensor
    event: Tensor
    time: Tensor


def _get_last_rows(values: Tensor, row_count: int | None) -> Tensor:
    return values if row_count is None else values[max(0, len(values) - row_count) :]


def _get_row_shapes(columns: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(column.shape[1:]) for name, column in columns.items()}


class Queue:
    """The latest `maxlen` rows, oldest first. It is read like a deque, and stored by column."""

    # The grid of the queued estimates, if all rows share one.
    shared_eval_time: Tensor | None = None

    def __init__(self, maxlen: int | None) -> None:
        self.maxlen = maxlen
        self.columns: dict[str, Tensor] = {}

    def check_batch_matches(
        self, batch: dict[str, Tensor], shared_eval_time: Tensor | None
    ) -> None:
        """Raises unless the batch's columns have the same meaning as the queued ones."""
        if not len(self):
            return
        batch_shapes, queued_shapes = _get_row_shapes(batch), _get_row_shapes(self.columns)
        if batch_shapes != queued_shapes:
            raise ValueError(
                f"a row of this batch has shapes {batch_shapes}, but a queued row has "
                f"{queued_shapes}. Pass the same arguments at each step, or call memory_k.clear()"
            )
        queued_grid = self.shared_eval_time
        if queued_grid is not None and (
            shared_eval_time is None
            or shared_eval_time.flatten().tolist() != queued_grid.flatten().tolist()
        ):
            raise ValueError(
                f"eval_time is {shared_eval_time}, but the queued estimates were evaluated at "
                f"{queued_grid}. Pass the same eval_time at each step, or call memory_k.clear()"
            )

    def prepend_to(self, batch: dict[str, Tensor], row_count: int) -> dict[str, Tensor]:
        """Returns the latest `row_count` queued rows, followed by the batch."""
        if not len(self):
            return dict(batch)
        return {
            name: torch.cat(
                [_get_last_rows(self.columns[name], row_count).to(column.device), column]
            )
            for name, column in batch.items()
        }

    def extend(self, batch: dict[str, Tensor], shared_eval_time: Tensor | None = None) -> None:
        self.columns = {
            name: _get_last_rows(column, self.maxlen).detach().clone()
            for name, column in self.prepend_to(batch, len(self)).items()
        }
        self.shared_eval_time = None if shared_eval_time is None else shared_eval_time.clone()

    def clear(self) -> None:
        self.columns, self.shared_eval_time = {}, None

    def __len__(self) -> int:
        return len(self.columns.get("time", ()))

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        return Row(*(self.columns[name][index] for name in Row._fields))

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


def _serialize_queue(tensors: dict[str, Tensor], row_capacity: int) -> Tensor:
    """Returns uint8 on the CPU: a length, that many bytes of `torch.save(tensors)`, and zeros.

    The size does not depend on the number of queued rows. It depends on their width only if a full
    queue would exceed the reserved size.
    """
    file = io.BytesIO()
    torch.save({name: tensor.cpu() for name, tensor in tensors.items()}, file)
    payload = file.getvalue()
    full_bytes = _MAX_METADATA_BYTES + sum(
        tensor.nbytes if name == _SHARED_GRID_KEY else row_capacity * tensor[:1].nbytes
        for name, tensor in tensors.items()
    )
    size = max(_RESERVED_BYTES + _RESERVED_BYTES_PER_ROW * row_capacity, full_bytes)
    data = (len(payload).to_bytes(_LENGTH_BYTES, "little") + payload).ljust(size, b"\0")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _deserialize_queue(state: Tensor) -> dict[str, Tensor]:
    """`state` may have been cast with the weights, since every floating dtype holds 0 to 255."""
    data = state.to("cpu", torch.uint8).numpy().tobytes()
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    file = io.BytesIO(data[_LENGTH_BYTES : _LENGTH_BYTES + length])
    tensors: dict[str, Tensor] = torch.load(file, weights_only=True)
    return tensors


class Momentum(nn.Module):
    """Computes a loss on each batch together with the rows of the last few batches.

    `online` is trained. `target` is its exponential moving average, whose outputs fill the queue.
    Queued rows count in the risk sets and get no gradient. Both networks are copies of `backbone`,
    which is never modified. In eval mode a call modifies neither `target` nor the queues.

    The queue is the module's extra state in `state_dict()`: one uint8 tensor. A checkpoint holds
    one rank's queue, as it holds one rank's buffers.

    Args:
        backbone: The network.
        loss: Called as `loss(estimate, event, time)`, such as `neg_partial_log_likelihood`.
        batchsize: The usual number of rows in a batch. Any number works, and all of them count.
        steps: The loss gets `batchsize * steps` rows, this batch included, or more if the batch is
            longer than `batchsize`.
        rate: At each training step, `target = rate * target + (1 - rate) * online`.

    Attributes:
        online: The network that is trained.
        target: The moving average of `online`.
        memory_k: The queue, as rows of (estimate, event, time). `clear()` empties it.
        memory_q: The same for the last training batch, with the outputs of `online`.

    Example:
        >>> from survext import neg_partial_log_likelihood
        >>> model = Momentum(nn.Linear(3, 1), neg_partial_log_likelihood, batchsize=4, steps=2)
        >>> for _ in range(3):
        ...     model(torch.randn(4, 3), torch.ones(4), torch.rand(4)).backward()
        >>> len(model.memory_k)
        8
    """

    survtuple = Row

    def __init__(
        self,
        backbone: nn.Module,
        loss: Callable[..., Tensor],
        batchsize: int = 16,
        steps: int = 10,
        rate: float = 0.999,
    ) -> None:
        super().__init__()
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be from 0 to 1; got {rate}")
        self.online = copy.deepcopy(backbone)
        self.target = copy.deepcopy(backbone).requires_grad_(False)
        self.loss, self.rate = loss, rate
        self._batchsize = validate_positive_int("batchsize", batchsize)
        self._steps = validate_positive_int("steps", steps)
        self._master_weights: dict[str, Tensor] = {}
        self.memory_q = Queue(None)
        self.memory_k = Queue(self._batchsize * self._steps)

    def forward(
        self,
        inputs: Any,
        event: ArrayLike,
        time: ArrayLike,
        start: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        eval_time: ArrayLike | None = None,
    ) -> Tensor:
        """Computes the loss of the queued rows and this batch.

        In training mode it then updates `target` and appends the batch to the queue. A batch whose
        loss is NaN is not queued, and that test synchronizes with the device.

        Args:
            inputs: The backbone's argument, for n rows.
            event: (n,). 1 for an event and 0 for censoring. (n, T) means T outcomes, and `time`,
                `start` and `weight` may then be (n, T) too.
            time: (n,). The time of the event or of censoring.
            start: (n,). Passed to `loss` by name, if given.
            strata: (n,). Passed to `loss` by name, if given. A string becomes an int64 code, which
                is the same in every batch.
            weight: (n,). Passed to `loss` by name, if given.
            eval_time: Passed to `loss` by name, if given. A grid for each row is queued with its
                row. A grid for all rows must be the same at each step, or ValueError is raised.

        Returns:
            The result of `loss`, whose gradient reaches `online` through this batch alone.

        Example:
            >>> from survext import neg_log_likelihood
            >>> model = Momentum(nn.Linear(3, 2), neg_log_likelihood)
            >>> event, time, eval_time = torch.ones(4), torch.rand(4), torch.tensor([0.0, 1.0])
            >>> model(torch.randn(4, 3), event, time, eval_time=eval_time).shape
            torch.Size([])
        """
        outcomes = validate_outcome_columns(event, time, start, strata, weight)
        row_count = len(outcomes.time)
        estimate = self._compute_estimate(self.online, inputs, row_count, eval_time)
        # Tensors stay on their device. Other labels move, because `loss` may be any function.
        labels = {
            name: column if isinstance(argument, Tensor) else column.to(estimate.device)
            for (name, column), argument in zip(
                outcomes._asdict().items(), (event, time, start, strata, weight), strict=True
            )
            if column is not None
        }
        if eval_time is not None and not isinstance(eval_time, Tensor):
            eval_time = to_tensor("eval_time", eval_time).to(estimate.device)
        shared_eval_time = eval_time
        if eval_time is not None and eval_time.ndim == 2 and eval_time.shape == estimate.shape:
            labels["eval_time"], shared_eval_time = eval_time, None

        batch = {"estimate": estimate, **labels}
        self.memory_k.check_batch_matches(batch, shared_eval_time)
        queued_row_count = self._batchsize * self._steps - min(row_count, self._batchsize)
        arguments = self.memory_k.prepend_to(batch, queued_row_count)
        if shared_eval_time is not None:
            arguments["eval_time"] = shared_eval_time
        positional_arguments = [arguments.pop(name) for name in Row._fields]
        loss = self.loss(*positional_arguments, **arguments)
        if not self.training:
            return loss

        with torch.no_grad():
            self._update_target()
            target_estimate = self._compute_estimate(self.target, inputs, row_count, eval_time)
            has_overflowed = (estimate.isfinite() & ~target_estimate.isfinite()).any()
            has_non_finite = loss.isnan().any() | has_overflowed
        if not has_non_finite:
            self.memory_k.extend({"estimate": target_estimate, **labels}, shared_eval_time)
        self.memory_q.clear()
        self.memory_q.extend(batch)
        return loss

    @torch.no_grad()
    def infer(self, inputs: Any) -> Tensor:
        """Evaluates `target` in eval mode, in which it stays until the next training step.

        Args:
            inputs: The backbone's argument.

        Returns:
            The output of `target`, without a gradient.

        Example:
            >>> from survext import neg_partial_log_likelihood
            >>> Momentum(nn.Linear(3, 1), neg_partial_log_likelihood).infer(torch.randn(4, 3)).shape
            torch.Size([4, 1])
        """
        outputs: Tensor = self.target.eval()(inputs)
        return outputs

    def _update_target(self) -> None:
        """Takes one step of the moving average, and copies each submodule's training flag."""
        for (name, target_parameter), online_parameter in zip(
            self.target.named_parameters(), self.online.parameters(), strict=True
        ):
            if not target_parameter.is_floating_point():
                continue
            if target_parameter.dtype.itemsize > 2:
                target_parameter.lerp_(online_parameter, 1 - self.rate)
                continue
            # A 16-bit dtype would round each small update away, so a float32 master copy takes it.
            master = self._master_weights.get(name, target_parameter)
            master = master.to(target_parameter.device, torch.float32)
            # The copy is stale wherever the parameter has been overwritten since the last step.
            is_current = master.to(target_parameter.dtype) == target_parameter
            master = torch.where(is_current, master, target_parameter)
            self._master_weights[name] = master.lerp_(online_parameter.float(), 1 - self.rate)
            target_parameter.copy_(master)
        for target_module, online_module in zip(
            self.target.modules(), self.online.modules(), strict=True
        ):
            target_module.training = online_module.training

    @staticmethod
    def _compute_estimate(
        network: nn.Module, inputs: Any, row_count: int, eval_time: Tensor | None
    ) -> Tensor:
        output = validate_model_output("the backbone's output", network(inputs), row_count)
        if output.ndim == 1 or (output.ndim == 2 and eval_time is not None):
            return output
        return output.squeeze(tuple(range(1, output.ndim)))

    # The queue is not held in buffers: its size changes, and DistributedDataParallel would replace
    # each rank's queue with that of rank 0.
    def get_extra_state(self) -> Tensor:
        tensors = dict(self.memory_k.columns)
        if self.memory_k.shared_eval_time is not None:
            tensors[_SHARED_GRID_KEY] = self.memory_k.shared_eval_time
        state = _serialize_queue(tensors, self._batchsize * self._steps)
        # set_model_state_dict requires one device for all entries when it broadcasts them.
        return state.to(next(self.parameters(), state).device)

    def set_extra_state(self, state: Tensor) -> None:
        columns = _deserialize_queue(state)
        shared_eval_time = columns.pop(_SHARED_GRID_KEY, None)
        self.memory_k.clear()
        self.memory_k.extend(
            {name: column.to(state.device) for name, column in columns.items()}, shared_eval_time
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Also loads checkpoints with one `memory_k.<column>` key per column, or with no queue."""
        queue_prefix, state_key = f"{prefix}memory_k.", f"{prefix}_extra_state"
        keys = [key for key in state_dict if key.startswith(queue_prefix)]
        columns = {key.removeprefix(queue_prefix): state_dict.pop(key) for key in keys}
        if state_key not in state_dict:
            state_dict[state_key] = _serialize_queue(columns, self._batchsize * self._steps)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens modules that were pickled with the master weights named `_exact`."""
        state.setdefault("_master_weights", state.pop("_exact", {}))
        super().__setstate__(state)
