"""What this installation was built with."""

from typing import TypedDict

from survext import _core
from survext._backend import launch

__version__ = "0.3.0"


class BuildInfo(TypedDict):
    version: str
    cpu: str
    cuda: str | None
    cuda_architectures: list[str]


def build_info() -> BuildInfo:
    """Describes this installation.

    Returns:
        A dict: the `version` of survext, the `cpu` instruction set in use, the version of the
        `cuda` toolkit (None in a build without CUDA), and the compiled `cuda_architectures`.

    Example:
        >>> sorted(build_info())
        ['cpu', 'cuda', 'cuda_architectures', 'version']
    """
    return {
        "version": __version__,
        "cpu": launch.cpu_backend.target.name,
        "cuda": _core.CUDA_VERSION or None,
        "cuda_architectures": _core.CUDA_ARCHITECTURES.split(),
    }
