"""Registers operators with torch.library, so that tracers, transforms and subclasses see them."""

import zlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, get_type_hints

import torch
from torch import Tensor

from survext._backend.tensors import PLAIN_TYPES, materialize_tensor
from survext._common.torch_internals import is_eager
from survext._validation.violations import InvalidValueError

Operator = Callable[..., Any]
# Takes vmap's `in_dims` and then the arguments. Returns the results and their `out_dims`, or None.
MapAtOnce = Callable[..., tuple[Any, Any] | None]

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", str: "str"}
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library = torch.library.Library("survext", "DEF")


def format_schema_arguments(named_tuple: type) -> str:
    """Returns the fields of a NamedTuple as the arguments of a schema."""
    fields = get_type_hints(named_tuple).items()
    return ", ".join(f"{_SCHEMA_TYPES[annotation]} {name}" for name, annotation in fields)


def _make_vmap_rule(operator: Operator, map_at_once: MapAtOnce | None) -> Callable[..., Any]:
    """Where `map_at_once` does not apply, the rule calls `operator` for each mapped element."""

    def map_operator(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        if info.batch_size == 0:
            raise ValueError("vmap over a survext operator requires a batch size of at least 1")
        if map_at_once is not None and (mapped := map_at_once(in_dims, *args)) is not None:
            return mapped
        pairs = list(zip(args, in_dims, strict=True))
        results = [
            operator(*(arg if dim is None else arg.select(dim, index) for arg, dim in pairs))
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacked = tuple(torch.stack(outputs) for outputs in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return map_operator


def define_operator(
    schema: str,
    kernel: Callable[..., Any],
    fake_kernel: Callable[..., Any],
    layout: object = None,
    synchronizes: bool = False,
    map_at_once: MapAtOnce | None = None,
) -> Operator:
    """Registers `survext::<schema>` for every device.

    Args:
        schema: The name, arguments and results, as for `torch.library.define`.
        kernel: Receives plain, materialized tensors.
        fake_kernel: Allocates results of the same shapes and dtypes, for tracing.
        layout: Whatever determines the sizes of opaque results. torch.compile caches graphs on
            disk with those sizes, so a hash of its repr names the overload, and a graph of another
            build is not reused.
        synchronizes: Whether `kernel` reads a device's memory, which a CUDA graph cannot capture.
        map_at_once: Handles vmap in one call, for the arguments for which it can.
    """
    name, _, signature = schema.partition("(")
    overload = "default" if layout is None else f"layout_{zlib.crc32(repr(layout).encode()):08x}"
    full_name = name if layout is None else f"{name}.{overload}"
    tags = (*_TAGS, torch.Tag.cudagraph_unsafe) if synchronizes else _TAGS
    _library.define(f"{full_name}({signature}", tags=tags)
    operator: Operator = attrgetter(f"{name}.{overload}")(torch.ops.survext)

    def call_kernel(*args: Any) -> Any:
        return kernel(
            *[
                materialize_tensor(f"each tensor passed to {name}", arg)
                if isinstance(arg, Tensor) and type(arg) not in PLAIN_TYPES
                else arg
                for arg in args
            ]
        )

    _library.impl(full_name, call_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake_kernel, lib=_library)  # type: ignore[arg-type]
    vmap_rule = _make_vmap_rule(operator, map_at_once)
    torch.library.register_vmap(operator, vmap_rule, lib=_library)  # type: ignore[arg-type]
    return operator


def add_direct_path(operator: Operator, kernel: Callable[..., Any]) -> Operator:
    """Returns a function that calls `kernel` without the dispatcher, where that is equivalent.

    The dispatcher takes as long as a kernel on hundreds of rows. `operator` must have no gradient,
    and `kernel` must raise TypeError or ValueError for a tensor that it cannot read, as the binding
    does.
    """

    def call(*args: Any) -> Any:
        if is_eager():
            try:
                return kernel(*args)
            except InvalidValueError:
                raise
            except (TypeError, ValueError):  # The dispatcher converts the tensor, or raises again.
                pass
        return operator(*args)

    return call


def register_autograd(
    operator: Operator, setup_context: Callable[..., None], backward: Callable[..., Any]
) -> None:
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)  # type: ignore[arg-type]


def define_for_torchscript(name: str, function: Callable[..., Tensor]) -> None:
    """Lets a script call `function` as one operator, so that it need not be TorchScript itself."""
    _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name), tags=_TAGS)
    _library.impl(name, function, "CompositeImplicitAutograd")
