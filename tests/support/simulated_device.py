"""A device other than the CPU, simulated on the CPU, for tests of where a function's tensors live.

Its tensors report the device "meta", which the operators accept, and hold real values. As on CUDA,
an operation on tensors of two devices raises RuntimeError.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, host_values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host_values.shape,
            strides=host_values.stride(),
            storage_offset=host_values.storage_offset(),
            dtype=host_values.dtype,
            device=DEVICE,
        )
        tensor.host_values = host_values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError("a DeviceTensor may be used only under SimulatedDevice")

    def tolist(self):
        return self.cpu().tolist()

    # The inherited method would bypass the dispatch mode, and give a meta tensor without values.
    def new_tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype or self.dtype).to(DEVICE)

    # The inherited method reshapes its temporaries in place, which a wrapper does not follow.
    def nanquantile(self, levels, dim):
        return DeviceTensor(self.host_values.nanquantile(levels.host_values, dim))

    def __repr__(self):
        return f"DeviceTensor({self.host_values})"


class SimulatedDevice(TorchDispatchMode):
    """`max_host_copy_size` is the element count of the largest copy from the device to the CPU."""

    def __init__(self):
        super().__init__()
        self.max_host_copy_size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_device = any(isinstance(x, DeviceTensor) for x in tensors)
        writes_device = reads_device
        if operator is torch.ops.aten.copy_.default:
            writes_device = isinstance(args[0], DeviceTensor)
        elif reads_device and any(x.is_cpu and x.ndim > 0 for x in tensors):
            raise RuntimeError(f"{operator} got tensors on two devices")
        if kwargs.get("device") is not None:
            writes_device, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map_only(DeviceTensor, lambda x: x.host_values, (args, kwargs))
        outputs = operator(*args, **kwargs)
        if writes_device:
            return tree_map_only(torch.Tensor, DeviceTensor, outputs)
        if reads_device:
            self.max_host_copy_size = max(self.max_host_copy_size, outputs.numel())
        return outputs
