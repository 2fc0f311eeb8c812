"""The PEP 517 backend: setuptools, with nvcc as a build requirement where the build needs it."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  The hooks that are not overridden below.

from build_support.cuda import plan_cuda_build


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    requirements = build_meta.get_requires_for_build_wheel(config_settings)
    return [*requirements, *plan_cuda_build().requirements]


get_requires_for_build_editable = get_requires_for_build_wheel
