"""Imports run one way, and a format's name means nothing outside its own module."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.support import ROOT
from tokcore import shards
from tokcore.sources import formats

# From the top. A module may import from its own line and from those below.
LAYERS = [
    "tokcore_beam.__main__ tokcore_beam.cli",
    "tokcore_beam.api",
    "tokcore_beam.recipes",
    "tokcore_beam.jobs",
    "tokcore_beam.transforms tokcore_beam.runners",
    "tokcore_beam.graph",
    "tokcore_beam.work tokcore_beam.process",
    "tokcore.tools tokcore.export",
    "tokcore.run",
    "tokcore.chat",
    "tokcore.steps tokcore.dataset tokcore.sources",
    "tokcore.encoders tokcore.shards",
    "tokcore.storage",
    "tokcore.core",
]
DEPTHS = {package: depth for depth, line in enumerate(LAYERS) for package in line.split()}
MODULES = {
    ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for home, package in ((ROOT, "tokcore"), (ROOT / "pipelines", "tokcore_beam"))
    for path in (home / package).rglob("*.py")
}


def imports_of(module):
    """Those inside functions and for type checkers count too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def package_of(module):
    return ".".join(module.split(".")[:2])


# The two packages' own __init__ only name what is public, and import it on first use.
GRAPH = {
    module: {each for each in imports_of(module) if each in MODULES and "." in each}
    for module in MODULES
    if "." in module
}


def test_no_module_imports_a_layer_above_it():
    pairs = [(module, each) for module, imported in GRAPH.items() for each in imported]
    assert len(pairs) > len(GRAPH)
    assert [(a, b) for a, b in pairs if DEPTHS[package_of(a)] > DEPTHS[package_of(b)]] == []


@pytest.mark.parametrize("node_of", [str, package_of])
def test_no_modules_and_no_packages_form_a_cycle(node_of):
    order = graphlib.TopologicalSorter()
    for module, imported in GRAPH.items():
        order.add(node_of(module), *({*map(node_of, imported)} - {node_of(module)}))
    assert set(order.static_order()) == set(map(node_of, GRAPH))  # It raises at a cycle, and names it.


def test_the_library_imports_neither_beam_nor_a_trainer():
    library = [module for module in MODULES if module.partition(".")[0] == "tokcore"]
    packages = {each.partition(".")[0] for module in library for each in imports_of(module)}
    assert "pyarrow" in packages
    assert not packages & {"apache_beam", "tokcore_beam", "torch", "transformers"}


def test_the_library_works_without_beam():
    code = (
        "import sys, tokcore; [getattr(tokcore, n) for n in tokcore.__all__]; assert 'apache_beam' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_no_code_outside_a_formats_module_compares_with_its_name():
    homes = {name: home.partition(":")[0] for name, home in formats.FORMATS.items()}
    homes |= {name: home.partition(":")[0] for name, home in shards.FORMATS.items() if name not in homes}
    found = [
        (module, test.lineno)
        for module, tree in MODULES.items()
        for test in ast.walk(tree)
        if isinstance(test, ast.Compare | ast.MatchValue | ast.Subscript)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and node.value in homes and not module.startswith(homes[node.value])
        if node.value != "text" or "format" in ast.unparse(test)  # That is also a field's name, and a record's key.
    ]
    assert found == []
