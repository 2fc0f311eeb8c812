#!/usr/bin/env bash
# Installs nvcc 12.9 and the static CUDA runtime in a manylinux_2_28 container, for cibuildwheel.
set -euo pipefail

# NVIDIA names its repository for Arm servers "sbsa".
platform=$(uname -m | sed s/aarch64/sbsa/)
curl --fail --location --output /etc/yum.repos.d/cuda.repo \
  "https://developer.download.nvidia.com/compute/cuda/repos/rhel8/$platform/cuda-rhel8.repo"
dnf install --assumeyes cuda-nvcc-12-9 cuda-cudart-devel-12-9 cuda-cccl-12-9
