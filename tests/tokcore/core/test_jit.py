"""numba's cache is stamped with the files of a kernel's own folder, so a kernel may depend on no others."""

import ast

from tests.support import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tokcore").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in SOURCES.items()}
JIT = "tokcore.core.jit"


def names_in(*nodes):
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def origins(module, name, seen):
    """The modules of tokcore that a global name's value comes from, through imports, assignments and calls."""
    if (module, name) in seen or module == JIT:
        return
    seen.add((module, name))
    for node in TREES[module].body:
        if isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            for each in node.names:
                if (each.asname or each.name) == name:
                    yield inner if (inner := f"{node.module}.{each.name}") in SOURCES else node.module
                    yield from origins(node.module, each.name, seen)
        elif name in names_bound_by(node):
            for used in names_in(*node.body) if isinstance(node, ast.FunctionDef) else names_in(node.value):
                yield from origins(module, used, seen)


def names_bound_by(node):
    if isinstance(node, ast.FunctionDef):
        return {node.name}
    if isinstance(node, ast.Assign):
        return names_in(*node.targets)
    return names_in(node.target) if isinstance(node, ast.AnnAssign) else set()


def test_a_kernel_takes_functions_and_constants_only_from_its_own_folder():
    used = [
        (module, node.name, origin)
        for module, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and "kernel" in names_in(*node.decorator_list)
        for origin in set(origins(module, node.name, set())) - {JIT}
    ]
    assert used
    assert [each for each in used if SOURCES[each[0]].parent != SOURCES[each[2]].parent] == []
