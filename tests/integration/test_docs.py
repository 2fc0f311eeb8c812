"""The examples in the docs and docstrings run, and the API reference is complete and current."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import survext
from docs import make_api

REPOSITORY_ROOT = Path(__file__).parents[2]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
PAGES_WITH_CODE = [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())]
MODULE_NAMES = [module.name for module in pkgutil.walk_packages(survext.__path__, "survext.")]
PRIVATE_MODULE = re.compile(r"\._|^survext\.ops")
API_ENTRIES = {
    f"{module_name}.{name}": exported for module_name, name, exported in make_api.list_entries()
}


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_page_examples_run(page):
    exec("".join(PYTHON_BLOCK.findall(page.read_text())), {})


def test_docstring_examples_give_their_output():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULE_NAMES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_api_reference_is_current():
    assert make_api.PAGE.read_text() == make_api.render_page(), "run python -m docs.make_api"


def test_api_reference_lists_every_export():
    public_names = [name for name in ["survext", *MODULE_NAMES] if not PRIVATE_MODULE.search(name)]
    for module in map(importlib.import_module, public_names):
        for name in getattr(module, "__all__", ()):
            exported = getattr(module, name)
            assert not callable(exported) or exported in API_ENTRIES.values(), (module, name)


@pytest.mark.parametrize("name", API_ENTRIES)
def test_docstring_gives_arguments_return_value_and_example(name):
    """A method may rely on the example of its class, and a named tuple on that of its function."""
    exported = API_ENTRIES[name]
    sections = dict(make_api.parse_sections(exported))
    is_named_tuple = hasattr(exported, "_fields")
    items = sections.get("Attributes" if is_named_tuple else "Args", "")
    documented = re.findall(r"\w+", " ".join(re.findall(r"^(\S[^:]*):", items, re.MULTILINE)))
    assert {parameter.name for parameter in make_api.get_parameters(exported)} <= set(documented)
    if inspect.isfunction(exported):
        returns_none = inspect.signature(exported).return_annotation in (None, "None")
        assert returns_none or "Returns" in sections
    if not is_named_tuple and "." not in exported.__qualname__:
        assert "Example" in sections


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
