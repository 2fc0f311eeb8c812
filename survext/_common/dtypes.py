"""The dtypes that the kernels read, and the dtype of their results."""

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
NUMERIC_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.uint8)
NUMERIC_OR_BOOL_DTYPES = (torch.bool, *NUMERIC_DTYPES)


def get_result_dtype(model_output: Tensor) -> torch.dtype:
    """Returns float64 for a float64 tensor, and float32 for any other."""
    return torch.float64 if model_output.dtype == torch.float64 else torch.float32


def get_working_dtype(model_output: Tensor) -> torch.dtype:
    """Returns the dtype for plain-PyTorch formulas: float64, except on MPS, which lacks it."""
    return torch.float32 if model_output.is_mps else torch.float64
