"""Lets a program that runs in the source directory import the installed survext.

Python puts the script's directory, or the current one, first on `sys.path`. After `pip install .`
the source, which has no native module, therefore comes before the installed package.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder


def _has_native_module(package_path: Sequence[str]) -> bool:
    return PathFinder.find_spec("survext._core", list(package_path)) is not None


def redirect_if_unbuilt(package_path: Sequence[str]) -> bool:
    """Replaces a survext without a native module by the first one on `sys.path` that has one.

    The whole package is replaced, so Python code never runs with another version's native module.

    Args:
        package_path: The `__path__` of the package that is being imported.

    Returns:
        Whether `sys.modules["survext"]` was replaced. The import statement then returns that.
    """
    if _has_native_module(package_path):
        return False
    for entry in sys.path:
        spec = PathFinder.find_spec("survext", [entry])
        if spec and spec.loader and _has_native_module(spec.submodule_search_locations or []):
            del sys.modules[__name__]
            sys.modules["survext"] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
            return True
    raise ImportError(
        f"{package_path[0]} has no native module for this Python, and {sys.executable} has no "
        f"other survext installed. In {os.path.dirname(package_path[0])}, run `pip install .`"
    )
