"""Imports the optional dependencies, which pyproject.toml groups into extras."""

import importlib
from typing import Any

_EXTRA_NAMES = {"matplotlib": "plot", "pandas": "pandas", "torchmetrics": "torchmetrics"}


def import_optional(module_name: str) -> Any:
    """Returns the module. If its package is not installed, raises an error that names the extra."""
    package_name = module_name.partition(".")[0]
    try:
        importlib.import_module(package_name)
    except ModuleNotFoundError as error:
        if error.name != package_name:
            raise
        extra = f"survext[{_EXTRA_NAMES[package_name]}]"
        raise ModuleNotFoundError(
            f"this needs {package_name}, which the extra {extra} installs. "
            f"Run: pip install {package_name}",
            name=package_name,
        ) from None
    return importlib.import_module(module_name)
