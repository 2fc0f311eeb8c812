"""Process groups for the distributed tests. Each fixture is `run(function, *args)`."""

import pytest
import torch

import survext
from tests.support.process_groups import start_process_group


@pytest.fixture(scope="package")
def run_on_ranks(tmp_path_factory):
    """Three gloo ranks with CPU tensors."""
    with start_process_group("gloo", ["cpu"] * 3, tmp_path_factory.mktemp("group")) as run:
        yield run


@pytest.fixture(scope="module", params=["nccl-1-rank", "gloo-2-ranks", "nccl-2-gpus"])
def run_on_gpu_ranks(request, tmp_path_factory):
    """Ranks with CUDA tensors. NCCL needs a GPU for each rank, whereas gloo ranks can share one."""
    backend, gpu_indices = {
        "nccl-1-rank": ("nccl", [0]),
        "gloo-2-ranks": ("gloo", [0, 0]),
        "nccl-2-gpus": ("nccl", [0, 1]),
    }[request.param]
    if torch.cuda.device_count() <= max(gpu_indices) or survext.build_info()["cuda"] is None:
        pytest.skip(f"needs {max(gpu_indices) + 1} GPUs and a CUDA build")
    devices = [f"cuda:{index}" for index in gpu_indices]
    with start_process_group(backend, devices, tmp_path_factory.mktemp("group")) as run:
        yield run
