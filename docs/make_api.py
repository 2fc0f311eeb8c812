"""Writes api.md from the docstrings: `python -m docs.make_api`. A test keeps the page current."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import survext

PAGE = Path(__file__).with_name("api.md")
# In the page's order. An object that several of them export is listed under the first.
MODULE_NAMES = [
    "survext.loss.cox",
    "survext.loss.survival",
    "survext.loss.piecewise",
    "survext.loss.discrete",
    "survext.loss.weibull",
    "survext.loss.competing_risks",
    "survext.loss.momentum",
    "survext.metrics.cindex",
    "survext.metrics.auc",
    "survext.metrics.brier_score",
    "survext.metrics.calibration",
    "survext.stats.kaplan_meier",
    "survext.stats.aalen_johansen",
    "survext.stats.ipcw",
    "survext.stats",
    "survext",
    "survext.data",
    "survext.nn",
    "survext.metrics.torchmetrics",
    "survext.training",
    "survext.distributed",
    "survext.reference",
    "survext.reference.competing_risks",
]
HOOK_SUFFIXES = ("_extra_state", "sync")  # Of methods that PyTorch and torchmetrics call.
INTRODUCTION = """# API reference

This page is generated from the docstrings by `python -m docs.make_api`. The names in `loss`,
`metrics` and `stats` are also exported from those packages and from `survext`, except the flexible
model's `survext.loss.survival.path_survival`. The examples assume `import torch`,
`from torch import nn`, and an import of the name that they describe.
"""


def _list_exports(module: ModuleType) -> list[tuple[str, Any]]:
    """Returns the module's public functions and classes, with the losses first."""
    names = getattr(module, "__all__", None) or [
        name
        for name in survext.__all__
        if getattr(getattr(survext, name), "__module__", None) == module.__name__
    ]
    names = sorted(names, key=lambda name: (not name.startswith("neg_"), name[0].isupper(), name))
    return [(name, getattr(module, name)) for name in names if callable(getattr(module, name))]


def _list_methods(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields the public methods that survext defines, other than overrides of PyTorch's hooks."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("survext")]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        method = getattr(cls, name, None)
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and inspect.isfunction(method) and not name.endswith(HOOK_SUFFIXES):
            yield name, method


def list_entries() -> Iterator[tuple[str, str, Any]]:
    """Yields (module name, qualified name, object) for each entry of the page."""
    listed = set()
    for module_name in MODULE_NAMES:
        for name, exported in _list_exports(importlib.import_module(module_name)):
            if exported in listed:
                continue
            listed.add(exported)
            yield module_name, name, exported
            if inspect.isclass(exported):
                for method_name, method in _list_methods(exported):
                    yield module_name, f"{name}.{method_name}", method


def get_parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "self"
    ]


def parse_sections(function: Any) -> list[tuple[str, str]]:
    """Splits a Google-style docstring into (heading, text). Plain paragraphs have no heading."""
    sections = []
    for block in re.split(r"\n\n(?=\S)", inspect.getdoc(function) or ""):
        first_line, _, body = block.partition("\n")
        if re.fullmatch(r"[A-Z][a-z]+:", first_line):
            sections.append((first_line[:-1], textwrap.dedent(body)))
        else:
            sections.append(("", block))
    return sections


def _format_section(heading: str, text: str) -> str:
    if heading in ("Args", "Attributes", "Raises"):
        items = re.sub(r"^(\S[^:]*):", r"- `\1`:", text, flags=re.MULTILINE)
        title = "Arguments" if heading == "Args" else heading
        return f"{title}:\n\n" + items.replace("\n    ", "\n  ")
    if heading == "Example":
        return f"Example:\n\n```pycon\n{text}\n```"
    return f"{heading}: {text}" if heading else text


def _format_entry(name: str, function: Any) -> str:
    call = f"{name}{inspect.Signature(get_parameters(function))}".replace("'", '"')
    signature = textwrap.fill(call, 100, subsequent_indent="    ")
    sections = [_format_section(*section) for section in parse_sections(function)]
    return "\n\n".join([f"### {name}", f"```\n{signature}\n```", *sections]) + "\n"


def render_page() -> str:
    blocks, previous_module_name = [INTRODUCTION], None
    for module_name, name, function in list_entries():
        if module_name != previous_module_name:
            blocks.append(f"## `{module_name}`\n")
            previous_module_name = module_name
        blocks.append(_format_entry(name, function))
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(render_page())
