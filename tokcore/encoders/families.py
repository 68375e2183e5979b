"""The tokenizer families: the files that each is made from, and the library that decides its ids."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from tokcore.encoders.engine import Engine, EngineSource


class Family(NamedTuple):
    loader: str  # module:function, imported only when used.
    engine: str
    engine_version: Callable[[], str]  # As much of the version as can change ids.
    files: tuple[str, ...] = ()  # A name, or *.suffix. None for a built-in tokenizer.
    optional_files: tuple[str, ...] = ()
    takes_prefix_space: bool = False

    def load(self, source: EngineSource) -> Engine:
        module, function = self.loader.split(":")
        return getattr(import_module(f"tokcore.encoders.{module}"), function)(source)


def _tokenizers_version() -> str:
    return ".".join(import_module("tokenizers").__version__.split(".")[:2])


def _first_version() -> str:
    return "1"


# In order of preference, where a folder holds the files of several.
FAMILIES = {
    "bytes": Family("utf8:load", "tokcore", _first_version),
    "tokenizer.json": Family("hf:load", "tokenizers", _tokenizers_version, ("tokenizer.json",), (), True),
}
