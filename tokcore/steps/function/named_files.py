"""Finds the files that a step's strings name. It may open them with a native library, or only ask if they exist."""

import ast
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator

from tokcore.shards.folder import PRIVATE

# A library that is given a model's folder picks these out of it.
_MODELS = (".bin", ".ftz", ".gguf", ".model", ".onnx", ".pt", ".safetensors")
_DEEPEST = 6


def strings_in(source: str) -> Iterator[str]:
    """Without those under `if __name__ == "__main__"`, which name a job's input and output."""
    with contextlib.suppress(SyntaxError, ValueError):  # Running it will say so.
        for statement in ast.parse(source).body:
            if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
                constants = (each.value for each in ast.walk(statement) if isinstance(each, ast.Constant))
                yield from (each for each in constants if isinstance(each, str))


def named_files(strings: Iterable[str], folders: Iterable[str]) -> list[str]:
    """Absolute paths. A path may be put together from several strings, and start from any of the `folders`."""
    paths = {each for each in strings if each.strip("./~") and each.isprintable() and "://" not in each}
    names = {name for path in paths for name in path.split("/")}
    leaving = [os.path.expanduser(path) for path in paths if path.startswith(("/", "../", "~/"))]
    found = set[str]()
    for folder in set(folders):
        found.update(_named_in(folder, names, 0))
        for path in (os.path.abspath(os.path.join(folder, each)) for each in leaving):
            found.update([path] if os.path.isfile(path) else _named_in(path, names, 1))
    return sorted(path for path in found if not path.endswith((".py", ".log")))


def _named_in(folder: str, names: Collection[str], depth: int) -> Iterator[str]:
    try:
        entries = os.listdir(folder)
    except OSError:
        return
    if depth and PRIVATE in entries:  # A dataset, and perhaps the job's own.
        return
    for name in entries:
        stem, suffix = os.path.splitext(name)
        if name in names or (suffix and stem in names and suffix in names) or (depth and suffix in _MODELS):
            if os.path.isfile(path := os.path.join(folder, name)):
                yield path
            elif depth < _DEEPEST:
                yield from _named_in(path, names, depth + 1)
