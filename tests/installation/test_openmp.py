"""The CPU kernels run on the threads of torch's OpenMP runtime, and load no other."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, threadpoolctl, torch

def list_runtimes():
    return [pool["filepath"] for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "openmp"]

def count_threads():
    return len(os.listdir("/proc/self/task")) if os.path.exists("/proc/self/task") else None

torch.set_num_threads(1)
log_hz, event, time = torch.randn(10**6), torch.ones(10**6), torch.rand(10**6)
report = {"torch_runtimes": list_runtimes()}
import survext

torch.set_num_threads(3)
report["initial_threads"] = count_threads()
survext.neg_partial_log_likelihood(log_hz, event, time)
report["threads_after_survext"] = count_threads()
log_hz.exp()
print(json.dumps(report | {"threads_after_torch": count_threads(), "runtimes": list_runtimes()}))
"""


@pytest.fixture(scope="module")
def report():
    pytest.importorskip("threadpoolctl")
    environment = os.environ | {"OMP_DYNAMIC": "false", "MKL_DYNAMIC": "false"}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))


def test_no_second_runtime_is_loaded(report):
    assert report["torch_runtimes"]
    assert report["runtimes"] == report["torch_runtimes"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_and_torch_share_one_thread_pool(report):
    assert report["threads_after_survext"] == report["initial_threads"] + 2
    assert report["threads_after_torch"] == report["threads_after_survext"]
