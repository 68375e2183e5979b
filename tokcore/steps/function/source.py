"""The source of a step that is given as FILE.py:function or package.module:function.

This finds it together with the user's modules that it imports, runs it, and lists the files that its strings name.
"""

import ast
import builtins
import contextlib
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from importlib import import_module
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tokcore.core.errors import UsageError, cause_of, suggestion
from tokcore.core.options import json_digest
from tokcore.core.runtime import PerProcess
from tokcore.shards.folder import PRIVATE
from tokcore.steps.user_code import Code, blamed, is_library

_NEVER_THE_USERS = {*sys.stdlib_module_names, "tokcore", "tokcore_beam"}
# A library that is given a model's folder picks these out of it.
_MODELS = (".bin", ".ftz", ".gguf", ".model", ".onnx", ".pt", ".safetensors")
_DEEPEST = 6


class Module(NamedTuple):
    path: str
    root: str  # The folder that its name starts from.
    text: str

    def parsed(self) -> ast.Module:
        """Empty if it is not Python, since running it will say so."""
        try:
            return ast.parse(self.text)
        except (SyntaxError, ValueError):
            return ast.Module([], [])


class _TextLoader(SourceLoader):
    """Also gives tracebacks their lines, where the file is not there."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def get_filename(self, fullname: str) -> str:
        return self._module.path

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def get_source(self, fullname: str) -> str:
        return self._module.text

    def get_code(self, fullname: str) -> Any:
        return compile(self._module.text, self._module.path, "exec", dont_inherit=True)


class _PrivateImporter:
    """Runs a user's modules from their text, under names of their own.

    So a job runs exactly the code that it hashed, on a worker that lacks the files, and it neither uses nor disturbs a
    module of the same name that the calling program has imported.
    """

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules, self._prefix = modules, f"tokcore_step_{uuid.uuid4().hex[:8]}"
        self._loading = threading.RLock()
        sys.modules[self._prefix] = module_from_spec(ModuleSpec(self._prefix, None, is_package=True))

    def load(self, name: str) -> ModuleType:
        full_name, (package, _, last) = f"{self._prefix}.{name}", name.rpartition(".")
        with self._loading:
            parent = self.load(package) if package else sys.modules[self._prefix]
            if full_name not in sys.modules:
                source = self._modules[name]
                spec = spec_from_file_location(full_name, source.path, loader=_TextLoader(source))
                assert spec and spec.loader
                module = sys.modules[full_name] = module_from_spec(spec)
                vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
                try:
                    spec.loader.exec_module(module)
                except BaseException:
                    del sys.modules[full_name]
                    raise
                setattr(parent, last, module)
            return sys.modules[full_name]

    def forget(self) -> None:
        for name in list(sys.modules):
            if name.partition(".")[0] == self._prefix:
                del sys.modules[name]

    def _import(
        self, name: str, scope: Any = None, local: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        """What an `import` statement in one of these modules calls."""
        if level:
            name = resolve_name("." * level + name, scope["__package__"]).partition(".")[2]
        package = name.partition(".")[0]
        if not level and package not in self._modules:
            return builtins.__import__(name, scope, local, fromlist or (), 0)
        for each in (package, name, *(f"{name}.{item}".lstrip(".") for item in fromlist or ())):
            if each in self._modules:
                self.load(each)
        found = builtins.__import__(f"{self._prefix}.{name}".rstrip("."), scope, local, fromlist or (), 0)
        return found if fromlist else self.load(package)


class Loaded:
    """A step's module. When the job lets go of this, Python forgets the modules too."""

    def __init__(self, modules: dict[str, Module], entry: str, place: str) -> None:
        importer = _PrivateImporter(modules)
        weakref.finalize(self, importer.forget).atexit = False
        try:
            self.module = importer.load(entry) if entry in modules else import_module(entry)
        except (Exception, SystemExit) as error:
            missing = isinstance(error, ModuleNotFoundError)
            cure = "Install that package wherever the job runs." if missing else "Mend it, and run again."
            raise blamed(UsageError, f"Loading {place}", error, cure) from error


def source_code(use: str, folder: str, loaded: dict[str, PerProcess[Loaded]]) -> Code:
    """The modules beside the step's own travel with it. The user's other modules count in its hash, but stay.

    `loaded` is for one job, whose steps share a module if they name the same one.
    """
    place, _, function = use.rpartition(":")
    if place.lower().endswith(".py"):
        path = Path(folder, os.path.expanduser(place)).absolute()
        if not path.is_file():
            raise UsageError(f"The step {use} names no file: there is no {path}. Check the path.")
        home, entry, place = path.parent, path.stem.replace(".", "_"), path.name
        modules = with_imports({entry: _read(path, home)}, home)
    else:
        entry, home = place, Path(folder).absolute()
        home = home if _path_in(home, entry) else _root_of(entry) or home
        if not all(part.isidentifier() for part in entry.split(".")) or not _path_in(home, entry):
            raise UsageError(
                f"The step {use} names no module: there is no {entry} in {Path(folder).absolute()} or among the "
                "installed packages. Install it, or give its file as FILE.py:FUNCTION."
            )
        modules = with_imports(dict(_along(entry, home)), home)
    travelling = {name: each for name, each in modules.items() if each.root == str(home) and not is_library(each.path)}
    module = loaded.setdefault(
        f"{modules[entry].path} {hash_of(modules)}", PerProcess(partial(Loaded, travelling, entry, place))
    )
    load = partial(_function_in, module, place, function)
    beside = home / entry.partition(".")[0] if is_library(modules[entry].path) else home
    paths = frozenset(each.path for each in modules.values())
    strings = {string for each in modules.values() for string in _strings_in(each)}
    use, unload = f"{place}:{function}", module.forget if entry in travelling else None
    return Code(use, function.rpartition(".")[2], hash_of(modules), load, str(beside), paths, strings, unload)


def hash_of(modules: dict[str, Module]) -> str:
    return json_digest({name: module.text for name, module in modules.items()})


def with_imports(modules: dict[str, Module], home: Path | None, names: Iterable[str] = ()) -> dict[str, Module]:
    """Adds what `modules` import, and `names`, as far as those are the user's own or in the same package."""
    own_packages = {name.partition(".")[0] for name in modules}
    pending = {*names, *(each for name, module in modules.items() for each in _imported_by(name, module))}
    tried: set[str] = set()
    while pending := pending - tried:
        tried.add(name := pending.pop())
        package = name.partition(".")[0]
        if package in _NEVER_THE_USERS:
            continue
        root = home if home and (_path_in(home, package) or _path_in(home, name)) else _root_of(package)
        if root and (package in own_packages or not is_library(str(root / package))):
            for found, module in _along(name, root):
                pending.update(_imported_by(found, module) if found not in modules else ())
                modules.setdefault(found, module)
    return modules


def _path_in(root: Path, name: str) -> Path | None:
    base = root.joinpath(*name.split("."))
    return next((path for path in (base / "__init__.py", Path(f"{base}.py")) if path.is_file()), None)


def _root_of(name: str) -> Path | None:
    """The folder from which Python would import `name`. Nothing is imported to find out."""
    with contextlib.suppress(ImportError, ValueError):
        spec = find_spec(name.partition(".")[0])
        if spec and (place := next(iter(spec.submodule_search_locations or ()), spec.has_location and spec.origin)):
            return Path(place).absolute().parent
    return None


def _along(name: str, root: Path) -> Iterator[tuple[str, Module]]:
    """The module and the packages above it. A folder with no __init__.py counts only if the module is in it."""
    parts = name.split(".")
    for each in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
        if path := _path_in(root, each):
            yield each, _read(path, root)
        elif _path_in(root, name):
            yield each, Module(str(root.joinpath(*each.split("."), "__init__.py")), str(root), "")


def _read(path: Path, root: Path) -> Module:
    try:
        return Module(str(path), str(root), decode_source(path.read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as Python: {cause_of(error)}. Save it as UTF-8.") from None


def _imported_by(name: str, module: Module) -> Iterator[str]:
    """A module's imports, wherever they stand. `from a import b` gives a.b, which may or may not be a module."""
    is_package = os.path.basename(module.path) == "__init__.py"
    package = name.split(".") if is_package else name.split(".")[:-1]
    for node in ast.walk(module.parsed()):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, each.name]) for each in node.names)
            if base:
                yield ".".join(base)


def _function_in(loaded: PerProcess[Loaded], place: str, function: str) -> Callable[..., Any]:
    module = loaded.get().module
    with contextlib.suppress(AttributeError):
        found: Any = reduce(getattr, function.split("."), module)
        if callable(found):
            return found
    offered = [name for name, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
    hint = suggestion(function, offered) or f" It has {', '.join(offered) or 'none'}."
    raise UsageError(f"{place} has no function {function!r}.{hint}")


def _strings_in(module: Module) -> Iterator[str]:
    """Its string constants, without those under `if __name__ == "__main__"`, which name a job's files."""
    for statement in module.parsed().body:
        if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
            constants = (each.value for each in ast.walk(statement) if isinstance(each, ast.Constant))
            yield from (each for each in constants if isinstance(each, str))


def named_files(strings: Iterable[str], folders: Iterable[str]) -> list[str]:
    """The files that a step's strings name. It may open them with a native library, which nothing else would show.

    A path may be put together from several strings, and start from any of the `folders`. The results are absolute.
    """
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
