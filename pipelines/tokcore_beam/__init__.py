"""tokcore's jobs as functions, and its Beam transforms for pipelines of your own.

>>> result = tokcore_beam.run(input="corpus", output="out", tokenizer="gpt2", eos=True)
>>> tokcore_beam.export(datasets=["out"], output="packed", pack=2048)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokcore_beam.api import build, export, preview, run, train_tokenizer
    from tokcore_beam.jobs.results import ExportResult, RunResult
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
    "api": ("build", "export", "preview", "run", "train_tokenizer"),
    "jobs.results": ("ExportResult", "RunResult"),
    "recipes.results": ("BuildResult",),
    "transforms": ("FilterByWords", "ReadBlocks", "Tokenize", "WriteShards"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tokcore_beam.{home}"), name)
    raise AttributeError(f"module 'tokcore_beam' has no attribute {name!r}")
