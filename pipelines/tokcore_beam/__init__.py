"""tokcore's jobs as functions, and its Beam transforms for pipelines of your own.

>>> result = tokcore_beam.run(input="corpus", output="out", tokenizer="gpt2", eos=True)
>>> tokcore_beam.export(datasets=["out"], output="packed", pack=2048)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokcore_beam.api import build, export, preview, run, train_tokenizer
    from tokcore_beam.jobs.call import ExportResult, RunResult
    from tokcore_beam.recipes.results import BuildResult
    from tokcore_beam.transforms import FilterByWords, ReadBlocks, Tokenize, WriteShards

__all__ = [
    "BuildResult",
    "ExportResult",
    "FilterByWords",
    "ReadBlocks",
    "RunResult",
    "Tokenize",
    "WriteShards",
    "build",
    "export",
    "preview",
    "run",
    "train_tokenizer",
]

# Imported on first use: the command line lives in this package, and often has no need of Beam.
_HOMES = {
    "build": "api",
    "preview": "api",
    "BuildResult": "recipes.results",
    "run": "api",
    "export": "api",
    "train_tokenizer": "api",
    "RunResult": "jobs.call",
    "ExportResult": "jobs.call",
    "FilterByWords": "transforms",
    "ReadBlocks": "transforms",
    "Tokenize": "transforms",
    "WriteShards": "transforms",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokcore_beam' has no attribute {name!r}")
    return getattr(import_module(f"tokcore_beam.{_HOMES[name]}"), name)
