"""`import survext` in a source directory that has no native module, as after `pip install .`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import survext

BUILT_PACKAGE = Path(survext.__file__).parent


@pytest.fixture
def source_directory(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(BUILT_PACKAGE, tmp_path / "survext", ignore=ignored)
    return tmp_path


def test_every_module_comes_from_the_installed_package(source_directory):
    # The source may be a later version than the installed package.
    initializer = source_directory / "survext/__init__.py"
    initializer.write_text(initializer.read_text().replace("RiskSets", "LaterAddition"))
    program = (
        "from survext.loss.cox import neg_partial_log_likelihood\n"
        "import sys, survext\n"
        "assert survext.neg_partial_log_likelihood is neg_partial_log_likelihood\n"
        "for name, module in list(sys.modules.items()):\n"
        "    if name.startswith('survext'): print(module.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(BUILT_PACKAGE.parent)}
    paths = subprocess.check_output(
        [sys.executable, "-c", program], cwd=source_directory, env=environment, text=True
    ).splitlines()
    assert len(paths) > 10
    assert all(Path(path).is_relative_to(BUILT_PACKAGE) for path in paths)


def test_error_without_an_installed_package_gives_the_remedy(source_directory):
    command = [sys.executable, "-E", "-S", "-c", "import survext"]  # Without site-packages.
    result = subprocess.run(command, cwd=source_directory, capture_output=True, text=True)
    assert f"In {source_directory}, run `pip install .`" in result.stderr
