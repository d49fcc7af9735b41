"""Imports run one way, and no folder outgrows a glance. Imports inside functions count too."""

import ast
import collections

import networkx as nx
import pytest

from processes import ROOT, run_python

# Each may import those on earlier lines alone.
LAYERS = """
    atomic errors lru registry text
    limits
    expression
    language
    spec compiler
    layout
    schedule codegen tracing
    kernels runtime estimator
    backends
    ops inspection
    generation
    nn hf diffusers compat distributed
    importers
    __init__
    bench
    cli
    __main__
"""
RANKS = {name: rank for rank, line in enumerate(LAYERS.splitlines()) for name in line.split()}
# What plans and estimates runs without torch and Triton, which take seconds to import.
LIGHT = ("expression", "language", "spec", "compiler", "layout", "schedule", "estimator", "importers")
EXPORTS_TO_TORCH = {"layoutc.layout.flex"}
MOST_FILES = 20


def sources(folder, package):
    for path in (ROOT / folder).rglob("*.py"):
        yield ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]), path


MODULES = dict([*sources("layoutc", "layoutc"), *sources("kernels", "layoutc.kernels")])


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
                parent = name.rpartition(".")[0]
                candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
                yield from [each for each in candidates if each in MODULES][:1]


def goes_upwards(importer, imported):
    own, other = importer.split(".")[1], imported.split(".")[1]
    return own != other and RANKS[other] >= RANKS[own]


@pytest.fixture(scope="module")
def imports():
    return nx.DiGraph({name: list(imported_by(path.read_bytes())) for name, path in MODULES.items()})


def test_every_form_of_import_is_seen():
    source = "import layoutc as lc\nfrom layoutc.ops import checks\ndef f():\n from layoutc.nn import Anything"
    found = list(imported_by(source))
    assert found == ["layoutc.__init__", "layoutc.ops.checks", "layoutc.nn"]
    assert all(goes_upwards("layoutc.kernels.work", name) for name in found)


def test_packages_import_only_those_below_them(imports):
    assert [edge for edge in imports.edges if goes_upwards(*edge)] == []


def test_no_modules_import_each_other_in_a_circle(imports):
    assert [circle for circle in nx.strongly_connected_components(imports) if len(circle) > 1] == []


def test_planning_needs_neither_torch_nor_triton():
    names = sorted(name for name in MODULES.keys() - EXPORTS_TO_TORCH if name.split(".")[1] in LIGHT)
    source = f"""
        import importlib, json, sys
        for name in {names}:
            importlib.import_module(name.removesuffix(".__init__"))
        print(json.dumps(sorted(sys.modules.keys() & {{"torch", "triton"}})))
    """
    assert run_python(source) == []


def test_no_folder_has_more_than_twenty_files():
    files = (path for top in ("layoutc", "kernels", "benchmarks", "tests") for path in (ROOT / top).rglob("*.py"))
    counts = collections.Counter(path.parent for path in files)
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
